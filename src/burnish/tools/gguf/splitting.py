"""Recognizes from tokenizer.json how text is split, and predicts the tokens that llama.cpp will make of it."""

import re
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from burnish.utils import InputError, plural

SPACE = "▁"
Step = dict[str, Any]  # a normalizer or a pre-tokenizer in tokenizer.json
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _DIGITS, _LETTERS = r"\p{N}", r"\p{N}{1,3}", r"\p{L}+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# For the patterns that split a text in turn: llama.cpp's names for them, by the ignore_merges that each name implies.
_PRE_TOKENIZERS: dict[tuple[str, ...], dict[bool, str]] = {
    (_GPT2,): {False: "gpt-2"},
    (_DIGIT, _GPT2): {False: "smollm"},
    (rf"{_ENDINGS}|{_LEAD}{_LETTERS}|{_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}",): {True: "llama-bpe", False: "dbrx"},
    (rf"{_ENDINGS}|{_LEAD}{_LETTERS}|{_DIGIT}|{_SIGNS}[\r\n]*|{_SPACES}",): {False: "qwen2"},
    (rf"{_WORDS[0]}|{_WORDS[1]}|{_DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}",): {True: "tekken"},
    (rf"{_WORDS[0]}{_ENDINGS}?|{_WORDS[1]}{_ENDINGS}?|{_DIGITS}|{_SIGNS}[\r\n/]*|{_SPACES}",): {False: "gpt-4o"},
}


class TokenizerError(InputError):
    """A tokenizer that llama.cpp cannot reproduce. The argument says why."""

    def __str__(self) -> str:
        return f"llama.cpp cannot reproduce this model's tokenizer, so the file would misread text: {self.args[0]}."


@dataclass
class Splitter:
    """What llama.cpp does with the text between added tokens."""

    metadata: dict[str, Any]  # The keys lack the prefix "tokenizer.ggml.".
    core: Tokenizer
    notes: list[str]

    @property
    def is_sentencepiece(self) -> bool:
        """Whether llama.cpp treats the tokenizer as SentencePiece, and not as byte-level BPE."""
        return self.metadata["model"] == "llama"

    def encode(self, text: str, added: dict[str, int], adds_space: bool, strips_after: set[str]) -> list[int]:
        """Return the ids that llama.cpp will give a text.

        `adds_space` puts a space before each stretch of text. Whitespace after `strips_after` is dropped.
        """
        present = sorted((token for token in added if token in text), key=len, reverse=True)
        parts, ids = re.split(f"({'|'.join(map(re.escape, present)) or '(?!)'})", text), []
        for token, stretch in zip(["", *parts[1::2]], parts[::2], strict=True):
            ids += [added[token]] if token else []
            if stretch := stretch.lstrip(" \t\n\r\v\f") if token in strips_after else stretch:
                ids += self.core.encode(" " * adds_space + stretch).ids
        return ids


def recognize(spec: dict[str, Any], tokens: list[str]) -> Splitter:
    """Return how llama.cpp is to split text for a tokenizer, or raise if it cannot do that.

    `spec` is the content of tokenizer.json, and `tokens` has the text of each row of the embeddings.
    """
    model, steps = spec["model"], _steps(spec["pre_tokenizer"])
    if model["type"] != "BPE":
        raise TokenizerError(f"it is {model['type']}, and only BPE is exported")
    for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if model.get(key):
            raise TokenizerError(f"it sets {key}")
    ids = {token: index for token, index in model["vocab"].items() if index < len(tokens)}
    merges = [(left, right) for left, right in model["merges"] if left in ids and right in ids and left + right in ids]
    if any(step["type"] == "ByteLevel" for step in steps):
        splitter = _byte_level(steps, ids, merges, bool(model.get("ignore_merges")))
    elif model.get("byte_fallback"):
        splitter = _sentencepiece(steps, ids, merges, tokens)
    else:
        raise TokenizerError("it is BPE with neither ByteLevel nor byte_fallback")
    for step in _steps(spec["normalizer"]):
        if not (splitter.is_sentencepiece and SPACE in (step.get("prepend"), step.get("content"))):
            splitter.notes.append(f"llama.cpp has no {step['type']} normalizer, so give it text that is in that form.")
    return splitter


def _steps(step: Step | None) -> list[Step]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [inner for part in step.get("pretokenizers") or step.get("normalizers", []) for inner in _steps(part)]


def _patterns(step: Step) -> list[str]:
    if step["type"] == "ByteLevel":
        return [_GPT2] if step["use_regex"] else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return [_DIGIT]
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        pattern = step["pattern"].get("Regex") or re.escape(step["pattern"]["String"])
        return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    raise TokenizerError(f"its pre-tokenizer has a {step['type']} step that llama.cpp lacks")


def _byte_level(steps: list[Step], ids: dict[str, int], merges: list[tuple[str, str]], ignores: bool) -> Splitter:
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    if not patterns and not merges:  # Without merges it does not matter where a text is split.
        patterns = (_GPT2,)
    if (names := _PRE_TOKENIZERS.get(patterns)) is None:
        raise TokenizerError(
            f"its pre-tokenizer splits by {' and '.join(patterns) or 'no pattern'}, which burnish does not know"
        )
    ignores_there, notes = ignores if ignores in names else not ignores, []
    if ignores_there != ignores:
        merging = models.BPE(ids, merges)
        if unreached := [word for word in ids if len(merging.tokenize(word)) > 1 and not word.startswith("<")]:
            words = f"{plural(len(unreached), 'word')}, such as {unreached[0]!r}"
            notes.append(f"llama.cpp cannot set ignore_merges={ignores} here, so it tokenizes {words}, differently.")
    core = Tokenizer(models.BPE(ids, merges, ignore_merges=ignores_there))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    # A file needs a merge. This one never applies, since no byte is written as that character.
    written = [" ".join(pair) for pair in merges or [(SPACE, SPACE)]]
    return Splitter({"model": "gpt2", "pre": names[ignores_there], "merges": written}, core, notes)


def _sentencepiece(
    steps: list[Step], ids: dict[str, int], merges: list[tuple[str, str]], tokens: list[str]
) -> Splitter:
    """llama.cpp joins the two neighbors that make the token with the best score, so a score is a merge's rank."""
    for step in steps:
        if step["type"] != "Metaspace" and step.get("pattern") != {"String": " "}:
            raise TokenizerError(f"it has byte_fallback and a {step['type']} pre-tokenizer")
    for byte in range(256):
        if f"<0x{byte:02X}>" not in ids and not (byte < 128 and chr(byte) in ids):
            raise TokenizerError(f"it has byte_fallback, but no token <0x{byte:02X}>")
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    by_rank = sorted(ids, key=lambda token: ranks.get(token, len(merges)))
    cuts = ((token[:cut], token[cut:]) for token in by_rank for cut in range(1, len(token)))
    core = Tokenizer(models.BPE(ids, [pair for pair in cuts if pair[0] in ids and pair[1] in ids], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", SPACE)
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return Splitter({"model": "llama", "pre": "default", "scores": scores}, core, [])
