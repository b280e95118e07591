"""The text of a completion, as reward functions and logs get it."""

import re

from transformers import PreTrainedTokenizerBase

from burnish.data.chat import ChatTemplate
from burnish.data.prompts import Prompt
from burnish.data.response_templates import ResponseFormat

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


def parse_hidden_reasoning(template: ChatTemplate) -> bool:
    """Have turns parsed if decoding would drop the tags around their reasoning, as for gpt-oss. Return if so."""
    if (tokenizer := template.tokenizer).chat_template is None or not (form := ResponseFormat(template)).reasoning_end:
        return False
    if CompletionDecoder(tokenizer).decode(tokenizer.encode(form.reasoning_end, add_special_tokens=False)).strip():
        return False
    tokenizer.response_template = tokenizer.response_template or form.response_template
    tokenizer.burnish_parses_responses = tokenizer.response_template is not None
    return tokenizer.burnish_parses_responses
