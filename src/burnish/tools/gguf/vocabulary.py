"""Writes a tokenizer, its chat template and its stop tokens as a file's metadata."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.data.chat import stop_token_ids
from burnish.data.sequence import common_prefix
from burnish.data.tokenization import adds_bos
from burnish.tools.gguf import probes
from burnish.tools.gguf.probes import Probe
from burnish.tools.gguf.splitting import SPACE, Splitter, TokenizerError, recognize
from burnish.tools.gguf.templates import convert_templates
from burnish.utils import InputError, plural

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # GGUF's token types
_START_TOKENS, _MAX_PROBED_WORDS = 3, 50
_STOP_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # llama.cpp stops at the token of each.
# If a file's name has "phi3" in it, llama.cpp drops whitespace after added tokens, and fails without these four.
_PHI3_KEEPS_SPACE = {"<unk>", "<s>", "<|endoftext|>"}
_PHI3_NEEDS = {*_PHI3_KEEPS_SPACE, "</s>"}


@dataclass
class Vocabulary:
    """A tokenizer as a GGUF file holds it, with what the checks and the Modelfile need to know."""

    metadata: dict[str, Any]
    stop_tokens: dict[int, str]
    bos: str  # what llama.cpp puts before every prompt
    lead: str  # what the file's template writes before the trained one
    unusual: dict[str, Probe]  # other texts that should get the trained ids
    notes: list[str]


def convert_vocabulary(tokenizer: Tokenizer, rows: int, stop_ids: Sequence[int], name: str) -> Vocabulary:
    """Return a tokenizer with its chat template and its stop tokens in llama.cpp's terms.

    `rows` is the size of the embeddings. The model's `name` is here because it changes how llama.cpp tokenizes.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TokenizerError(f"{type(tokenizer).__name__} has no tokenizer.json")
    spec, prompts = json.loads(tokenizer.backend_tokenizer.to_str()), probes.prompts(tokenizer)
    if beyond := [token for probe in prompts for token in probes.trained_ids(tokenizer, probe) if token >= rows]:
        token = tokenizer.convert_ids_to_tokens(beyond[0])
        raise InputError(f"Prompts need the token {token!r}, but the embeddings have no row for it. Resize them first.")
    texts = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [texts.get(index, f"[PAD{index}]") for index in range(rows)]
    splitter = recognize(spec, tokens)
    types = [_NORMAL if index in texts else _UNUSED for index in range(rows)]
    _mark_special(types, tokens, spec, splitter)
    added = {tokens[index]: index for index, kind in enumerate(types) if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
    adds_space, strips, lead = _choose_spacing(tokenizer, splitter, added, prompts)

    is_chat = prompts[0].chat is not None
    starts_with_bos = adds_bos(tokenizer) and (not is_chat or prompts[0].text.startswith(tokenizer.bos_token))
    start = [tokenizer.bos_token_id] if starts_with_bos else []
    unusual, notes = _predict(tokenizer, lambda text: start + splitter.encode(text, added, adds_space, strips), is_chat)
    if lost := sum(index >= rows for index in texts):
        notes.append(f"The file leaves out {plural(lost, 'token')} for which the embeddings have no row.")

    stops = [tokenizer.eos_token_id, *stop_token_ids(tokenizer), *stop_ids]
    stops = list(dict.fromkeys(token for token in stops if token is not None and 0 <= token < rows))
    special = _special_ids(tokenizer, stops, rows)
    metadata = splitter.metadata | {"tokens": tokens, "token_type": types, "eos_token_ids": stops}  # Ollama reads all.
    metadata |= {"add_bos_token": starts_with_bos, "add_eos_token": False, "add_space_prefix": adds_space}
    metadata |= {f"{key}_token_id": token for key, token in special.items()}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    templates, template_notes = convert_templates(tokenizer, lead)
    metadata, notes = metadata | templates, notes + template_notes
    name = re.sub(r"(?i)(phi|modern)-?(3|bert)", r"\1 \2", name.encode(errors="replace").decode())
    metadata["general.name"] = f"{name} (phi3)" if strips else name
    bos, stop_tokens = tokenizer.bos_token if starts_with_bos else "", {token: tokens[token] for token in stops}
    return Vocabulary(metadata, stop_tokens, bos, lead, unusual, splitter.notes + notes)


def _mark_special(types: list[int], tokens: list[str], spec: dict[str, Any], splitter: Splitter) -> None:
    for token in (token for token in spec["added_tokens"] if token["id"] < len(tokens)):
        if token["special"]:
            types[token["id"]] = _UNKNOWN if token["content"] == spec["model"].get("unk_token") else _CONTROL
        elif not (splitter.is_sentencepiece and SPACE in token["content"]):  # Only a normal token prints it as a space.
            types[token["id"]] = _USER_DEFINED
    for index, text in enumerate(tokens if splitter.is_sentencepiece else ()):
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            types[index] = _BYTE


def _choose_spacing(
    tokenizer: Tokenizer, splitter: Splitter, added: dict[str, int], prompts: list[Probe]
) -> tuple[bool, set[str], str]:
    """Return how llama.cpp must treat the spaces around added tokens to give the prompts their trained ids.

    It puts a space after every added token or after none. If a tokenizer has one only at the very start of a text,
    the template writes that one.
    """
    spacings = [(False, "")]
    if splitter.is_sentencepiece:
        spacings = [(True, ""), (False, "")] + ([] if prompts[0].chat is None else [(False, " ")])
    strippings: list[set[str]] = [set()]
    if (
        any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
        and tokenizer.get_vocab().keys() >= _PHI3_NEEDS
    ):
        strippings.append(added.keys() - _PHI3_KEEPS_SPACE)
    expected = [tokenizer.encode(probe.text, add_special_tokens=False) for probe in prompts]
    differences = []
    for strips in strippings:
        for adds_space, lead in spacings:
            found = [splitter.encode(lead + probe.text, added, adds_space, strips) for probe in prompts]
            if found == expected:
                return adds_space, strips, lead
            differences += [pair for pair in zip(found, expected, strict=True) if pair[0] != pair[1]][:1]
    closest = max(differences, key=lambda pair: common_prefix(*pair))
    causes = "Its normalizer, add_prefix_space, ignore_merges, lstrip or rstrip may be why"
    raise TokenizerError(f"{token_difference(tokenizer, *closest)}. {causes}")


def token_difference(tokenizer: Tokenizer, found: list[int], expected: list[int]) -> str:
    """Describe where llama.cpp's ids first differ from the trained ones."""
    start = common_prefix(found, expected)
    theirs, ours = (tokenizer.convert_ids_to_tokens(ids[max(start - 1, 0) : start + 3]) for ids in (found, expected))
    return f"llama.cpp makes {theirs} where training made {ours}"


def _predict(
    tokenizer: Tokenizer, encode: Callable[[str], list[int]], is_chat: bool
) -> tuple[dict[str, Probe], list[str]]:
    """Return the unusual texts that should get the trained ids, and notes on those that cannot."""
    texts, notes = dict(probes.UNUSUAL_TEXTS), []
    added = tokenizer.added_tokens_decoder.values()
    words = [token.content for token in added if token.lstrip or token.rstrip or token.single_word or not token.special]
    samples = {word: f"1, 2 or a {word} b{word}c" for word in words}
    tails = ((word, encode(text), probes.trained_ids(tokenizer, Probe(text))) for word, text in samples.items())
    wrong = [word for word, found, expected in tails if not _ends_alike(found, expected)]
    if right := [text for word, text in samples.items() if word not in wrong]:
        texts["added tokens inside a text"] = " ".join(right[:_MAX_PROBED_WORDS])
    if is_chat and encode("A") != (expected := probes.trained_ids(tokenizer, Probe("A"))):
        difference = token_difference(tokenizer, encode("A"), expected)
        notes.append(f"Chats get the trained ids, but plain text starts differently: {difference}.")
    matching, differing = {}, []
    for label, text in texts.items():
        found, expected = encode(text), probes.trained_ids(tokenizer, Probe(text))
        if found == expected:
            matching[label] = Probe(text)
        elif not (notes and _ends_alike(found, expected)):  # With a note, the start is known to differ.
            differing.append(label)
    if wrong:
        differing.append(f"added tokens inside a text, such as {', '.join(map(repr, wrong[:5]))}")
    if differing:
        notes.append(f"llama.cpp tokenizes some text differently: {'; '.join(differing)}.")
    return matching, notes


def _ends_alike(found: list[int], expected: list[int]) -> bool:
    return found[_START_TOKENS - len(expected) :] == expected[_START_TOKENS:] or len(expected) <= _START_TOKENS


def _special_ids(tokenizer: Tokenizer, stops: list[int], rows: int) -> dict[str, int]:
    if not stops:
        raise InputError("The model has no stop token, so it would never end an answer. Give its tokenizer an EOS.")
    if len(stops) > len(_STOP_KEYS):
        limit = f"a file can name {len(_STOP_KEYS)}. Shorten eos_token_id in generation_config.json"
        raise InputError(f"The model has {len(stops)} stop tokens, but {limit}.")
    named = {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    named = {key: token for key, token in named.items() if token is not None and token < rows}
    return {"bos": stops[0]} | named | dict(zip(_STOP_KEYS, stops, strict=False))  # Its default BOS may be any token.
