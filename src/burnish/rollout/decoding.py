"""The text of a completion, as reward functions and logs get it."""

import re

from transformers import PreTrainedTokenizerBase

from burnish.data.prompts import Prompt

_REASONING_TAG = r"<(/?)[\w:]*(?:think|thought|reason)\w*>"
_TAIL_TOKENS = 32  # They hold such a tag even at one token a byte.


class CompletionDecoder:
    """Leaves out special tokens, but keeps the tags around reasoning, which rewards look for."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._skipped = {index for index, text in special.items() if not re.fullmatch(_REASONING_TAG, text)}
        self._has_special_tags = len(self._skipped) < len(special)

    def decode(self, ids: list[int]) -> str:
        """Return the text of sampled tokens."""
        if self._has_special_tags:
            return self._tokenizer.decode([token for token in ids if token not in self._skipped])
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def prefill(self, prompt: Prompt) -> str:
        """Return the `<think>` with which the chat template has begun the assistant's message, if it has."""
        if isinstance(prompt.text, str) or prompt.text[-1]["role"] == "assistant":
            return ""  # The user wrote the prompt's end, and rewards find it in `prompts`.
        tag = re.search(rf"{_REASONING_TAG}\s*\Z", self._tokenizer.decode(prompt.ids[-_TAIL_TOKENS:].tolist()))
        return tag[0] if tag and not tag[1] else ""
