// The browser of latents. Text from the data only ever goes into text nodes.
const SHOWN = 30, BEFORE = 14, AFTER = 5;
const byId = (id) => document.getElementById(id);
const profiles = JSON.parse(byId("profiles").textContent);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function parts(profile, [context, at]) {
  const tokens = profile.contexts[context];
  return [tokens.slice(Math.max(at - BEFORE, 0), at).join(""), tokens[at], tokens.slice(at + 1, at + 1 + AFTER).join("")];
}

// Latents that fire on the word itself come before those that only have it nearby.
function fit(profile, latent, query) {
  if (query.startsWith("#")) return Number(query === `#${latent}`);
  return profile.top[latent].reduce((total, place) => {
    const [before, token, after] = parts(profile, place).map((text) => text.toLowerCase());
    return total + (token.includes(query) ? 10 : Number((before + token + after).includes(query)));
  }, 0);
}

function card(profile, latent) {
  const share = element("span", "faint", `fires on ${(100 * profile.firings[latent] / profile.tokens).toPrecision(2)}%`);
  const contexts = profile.top[latent].map((place) => {
    const [before, token, after] = parts(profile, place);
    const mark = Object.assign(element("mark", "", token.replaceAll("\n", "\\n")), { title: place[2] });
    return element("div", "text context", before, mark, after);
  });
  return element("div", "card", element("h3", "", `Latent ${latent} `, share), ...contexts);
}

function draw() {
  const profile = profiles[byId("sae").selectedIndex], query = byId("search").value.trim().toLowerCase();
  const found = profile.top.map((_, latent) => [latent, fit(profile, latent, query)]).filter(([, score]) => score);
  found.sort((a, b) => b[1] - a[1]);
  byId("count").textContent = `${Math.min(found.length, SHOWN)} of ${found.length.toLocaleString("en")} latents`;
  byId("latents").replaceChildren(...found.slice(0, SHOWN).map(([latent]) => card(profile, latent)));
}

byId("sae").addEventListener("change", draw);
byId("search").addEventListener("input", draw);
draw();
