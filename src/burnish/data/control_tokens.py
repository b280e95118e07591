"""Keeps the control tokens that stand in a tool's text from being tokenized as such."""

import re
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedTokenizerBase

from burnish.data.chat import SENTINEL, any_of

_ESCAPE = re.compile(f"{SENTINEL}([0-9a-f]+)x")  # Letters and digits pass every template unchanged.
_TAG = r"[<\[].*(?:[|\N{FULLWIDTH VERTICAL LINE}_]|think).*[>\]]"


class ControlTokens:
    """Escapes a tokenizer's control tokens in untrusted text, and encodes such text without them.

    Control tokens are the special tokens, and the added ones that the chat template has or that look like its tags.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, source = tokenizer, str(tokenizer.chat_template)
        self._texts = {
            index: text
            for index, token in tokenizer.added_tokens_decoder.items()
            if len((text := token.content).strip()) > 1
            and (token.special or text in source or re.fullmatch(_TAG, text))
        }
        self._texts.pop(tokenizer.unk_token_id if tokenizer.unk_token != tokenizer.eos_token else None, None)
        self._pattern = any_of([*self._texts.values(), SENTINEL, tokenizer.unk_token or ""])
        # A tokenizer may put a space before the first word of a text, but not after an added token.
        self._anchor = next((text for text in (tokenizer.eos_token, *self._texts.values()) if text), "")

    def escape(self, text: str) -> str:
        """Return a text that a template can render, and in which `encode` spells out the control tokens."""
        text = text.encode(errors="replace").decode()  # The tokenizer refuses half of a surrogate pair.
        text = self._pattern.sub(lambda match: f"{SENTINEL}{match[0].encode().hex()}x", text)
        if self._texts.keys().isdisjoint(self._ids(text)):
            return text
        return f"{SENTINEL}{text.encode().hex()}x"  # The tokenizer's normalizer makes a control token of other text.

    def escape_spelled(self, value: Any, sampled: Collection[int]) -> Any:
        """Escape, in all the strings of a parsed turn, the control tokens that are not among its `sampled` ones.

        A model that repeats a tool's text spells them out too.
        """
        if isinstance(value, dict):
            return {
                self.escape_spelled(key, sampled): self.escape_spelled(part, sampled) for key, part in value.items()
            }
        if isinstance(value, list):
            return [self.escape_spelled(part, sampled) for part in value]
        if not isinstance(value, str):
            return value
        real = any_of([self._texts[token] for token in self._texts.keys() & sampled])
        pieces = re.split(f"({real.pattern})", value)
        return "".join(piece if index % 2 else self.escape(piece) for index, piece in enumerate(pieces))

    def encode(self, text: str, is_start: bool = False) -> list[int]:
        """Return the ids of rendered text, which follows other tokens unless `is_start`."""
        first, *others = _ESCAPE.split(text)
        ids = self._ids(first) if is_start else self._following(first)
        for escaped, following in zip(others[::2], others[1::2], strict=True):
            characters = bytes.fromhex(escaped[: len(escaped) // 2 * 2]).decode(errors="replace")
            spelled = {character: self._following(character) for character in set(characters)}
            ids += [token for character in characters for token in spelled[character] if token not in self._texts]
            ids += self._following(following)
        return ids

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _following(self, text: str) -> list[int]:
        return self._ids(self._anchor + text)[len(self._ids(self._anchor)) :]
