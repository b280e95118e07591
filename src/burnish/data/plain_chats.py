"""Renders chats that hold only roles and texts, without the conversions that `apply_chat_template` makes for others."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils

from burnish.data.messages import Chat, is_plain

_CHECKED_CHATS = 32


class PlainRenderer:
    """A faster way to render a chat of plain messages.

    Its first chats are compared with `apply_chat_template`, and a difference ends its use.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._source, self._checked = tokenizer, tokenizer.chat_template, 0
        self._render: Callable[[dict[str, Any]], str] | None = None
        if type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template:
            with suppress(Exception):  # The function is private, and `apply_chat_template` reports a bad template.
                template = chat_template_utils._compile_jinja_template(self._source)
                variables = {**template.globals, "tools": None, "documents": None, "add_generation_prompt": False}
                variables |= tokenizer.special_tokens_map
                # With `shared`, Jinja does not copy its globals for each chat.
                self._render = lambda own: "".join(
                    template.root_render_func(template.new_context(variables | own, True))
                )

    def apply(self, chat: Chat, options: Mapping[str, object]) -> Any:
        """Return what `apply_chat_template` does without tools, by default a string."""
        tokenizer, text = self._tokenizer, None
        is_usual = options.keys() <= {"add_generation_prompt"} and tokenizer.chat_template is self._source
        if self._render is not None and is_usual and chat and all(map(is_plain, chat)):
            with suppress(Exception):  # The slow way raises it again, with the template's line.
                text = self._render({"messages": chat, **options})
            if text is not None and self._checked >= _CHECKED_CHATS:
                return text
        expected = tokenizer.apply_chat_template(chat, **{"tokenize": False, **options})
        if text is not None:
            self._checked, self._render = self._checked + 1, self._render if text == expected else None
        return expected
