// The searchable list of latents. Text from the data only ever goes into text nodes.
const SHOWN = 30, BEFORE = 14, AFTER = 5;
const byId = (id) => document.getElementById(id);
const profiles = JSON.parse(byId("profiles").textContent);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function parts(profile, [context, at]) {
  const tokens = profile.contexts[context];
  return [tokens.slice(Math.max(at - BEFORE, 0), at).join(""), tokens[at], tokens.slice(at + 1, at + 1 + AFTER).join("")];
}

// Latents that fire on the word itself come before those that only have it nearby.
function relevance(profile, latent, query) {
  if (query.startsWith("#")) return Number(query === `#${latent}`);
  return profile.top[latent].reduce((total, hit) => {
    const [before, token, after] = parts(profile, hit).map((text) => text.toLowerCase());
    return total + (token.includes(query) ? 10 : Number((before + token + after).includes(query)));
  }, 0);
}

function card(profile, latent) {
  const share = element("span", "faint", `fires on ${(100 * profile.firings[latent] / profile.tokens).toPrecision(2)}%`);
  const contexts = profile.top[latent].map((hit) => {
    const [before, token, after] = parts(profile, hit);
    const mark = Object.assign(element("mark", "", token.replaceAll("\n", "\\n")), { title: hit[2] });
    return element("div", "text context", before, mark, after);
  });
  return element("div", "card", element("h3", "", `Latent ${latent} `, share), ...contexts);
}

function draw() {
  const profile = profiles[byId("sae").selectedIndex], query = byId("search").value.trim().toLowerCase();
  const matches = profile.top.map((_, latent) => [latent, relevance(profile, latent, query)]).filter(([, score]) => score);
  matches.sort((a, b) => b[1] - a[1]);
  byId("count").textContent = `${Math.min(matches.length, SHOWN)} of ${matches.length.toLocaleString("en")} latents`;
  byId("latents").replaceChildren(...matches.slice(0, SHOWN).map(([latent]) => card(profile, latent)));
}

byId("sae").addEventListener("change", draw);
byId("search").addEventListener("input", draw);
draw();
