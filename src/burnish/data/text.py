"""From strings and chats to token ids."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from jinja2 import TemplateError

from burnish.core.errors import first_line
from burnish.core.tokens import TokenSequence, common_prefix
from burnish.data.rows import BadRow, Row, kind_of

Chat = list[dict[str, Any]]
Text = str | Chat
_Sequence = TypeVar("_Sequence", bound=Text)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_PLACEHOLDER = "\ue000"  # a private-use character, which no template writes itself


def text_in(row: Row, column: str) -> Text:
    """A column that must hold a string or a chat."""
    value = row[column]
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise BadRow(f"{column!r} must be text or a list of messages, not {kind_of(value)}")
    value = [_from_sharegpt(message) for message in value]
    for number, message in enumerate(value, start=1):
        where = f"message {number} of {column!r}"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise BadRow(f"{where} must be an object with a 'role' and a 'content'")
        content = message.get("content")
        if not isinstance(content, str | list) and not (content is None and message.get("tool_calls")):
            raise BadRow(f"the 'content' of {where} must be text, not {kind_of(content)}")
    return [{**message, "content": _joined(message.get("content"))} for message in value]


def shared_start(first: _Sequence, second: _Sequence) -> _Sequence:
    """The characters or messages with which both begin."""
    pairs = enumerate(zip(first, second, strict=False))
    length = next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
    return first[:length]  # type: ignore[return-value]


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or not isinstance(message.get("from"), str) or "role" in message:
        return message
    return {"role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message.get("value")}


def _joined(content: Any) -> str:
    if not isinstance(content, list):
        return content or ""
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise BadRow("a message has a part that is not text")
    return "".join(part["text"] for part in content)


class TextEncoder:
    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self._template_options = template_options or {}

    def ids(self, text: str, rendered: bool = False) -> list[int]:
        """A chat template writes its own special tokens; other text gets the tokenizer's, but never twice."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow("it holds half of a surrogate pair, which is not text") from None
        tokenizer = self.tokenizer
        ids = tokenizer.encode(text, add_special_tokens=not rendered, verbose=False)
        if not rendered and ids[:2] == [tokenizer.bos_token_id] * 2:
            del ids[0]
        if not rendered and ids[-2:] == [tokenizer.eos_token_id] * 2:
            del ids[-1]
        return ids

    def ended(self, text: str) -> str:
        end = self.tokenizer.eos_token or ""
        return text if text.endswith(end) else text + end

    def render(self, chat: Chat, row: Row, **options: Any) -> Any:
        if self.tokenizer.chat_template is None:
            raise BadRow("it is a chat, but the tokenizer has no chat template. Set chat_template_path")
        if not chat:
            raise BadRow("it has a chat with no messages")
        own = _json_column(row, "chat_template_kwargs", dict) or {}
        options = {"tokenize": False, **self._template_options, **own, **options}
        try:
            return self.tokenizer.apply_chat_template(chat, tools=_json_column(row, "tools", list), **options)
        except (TemplateError, TypeError, ValueError, KeyError) as error:
            raise BadRow(f"the chat template refuses it: {first_line(error)}") from None

    def prompt(self, prompt: Text, row: Row) -> list[int]:
        """The ids after which a model is to write."""
        if isinstance(prompt, str):
            ids = self.ids(prompt)
            is_added = ids[-1:] == [self.tokenizer.eos_token_id] and len(ids) > 1 and self.ended(prompt) != prompt
            return ids[:-1] if is_added else ids
        return self.ids(self._opening(prompt, row), rendered=True)

    def whole(self, text: Text, row: Row) -> TokenSequence:
        if isinstance(text, str):
            return TokenSequence.trained_from(self.ids(self.ended(text)), 0)
        return TokenSequence.trained_from(self.ids(self.render(text, row), rendered=True), 0)

    def completed(self, prompt: Text, completion: Text, row: Row) -> TokenSequence:
        return TokenSequence.trained_from(*self.joined(prompt, completion, row))

    def joined(self, prompt: Text, completion: Text, row: Row) -> tuple[list[int], int]:
        """Both tokenized together, and the place of the first token that differs from the prompt's own."""
        whole = self.concatenated(prompt, completion)
        if isinstance(whole, str):
            before, ids = self.prompt(prompt, row), self.ids(self.ended(whole))
        else:
            before, ids = (self.ids(each, rendered=True) for each in self._before_and_after(whole, len(prompt), row))
        return ids, common_prefix(before, ids)

    def concatenated(self, prompt: Text, completion: Text) -> Text:
        if isinstance(prompt, str) and isinstance(completion, str):
            return prompt + completion
        if isinstance(prompt, str) or isinstance(completion, str):
            raise BadRow("its prompt and its answer must both be text or both be lists of messages")
        if not completion:
            raise BadRow("its answer has no messages")
        return prompt + completion

    def _opening(self, prompt: Chat, row: Row) -> str:
        if prompt and prompt[-1]["role"] == "assistant":
            return self.render(prompt, row, continue_final_message=True)
        return self.render(prompt, row, add_generation_prompt=True)

    def _before_and_after(self, chat: Chat, start: int, row: Row) -> tuple[str, str]:
        """The text of a chat's prompt, and that of the prompt with the answer, which is from `start` on."""
        prompt, after = chat[:start], self.render(chat, row)
        if prompt:
            before = self.render(prompt, row, add_generation_prompt=True)
            if after.startswith(before):
                return before, after
            history = shared_start(before, self.render(prompt, row))
            if after.startswith(history):
                return before, after
        # The template rewrites the prompt once an answer follows, so find the answer by standing in for it.
        stand_in = self.render([*prompt, {"role": chat[start]["role"], "content": _PLACEHOLDER}], row)
        lead = shared_start(stand_in.rpartition(_PLACEHOLDER)[0], after)
        before = before if prompt else lead
        return before, before + after[len(lead) :]


def _json_column(row: Row, column: str, kind: type) -> Any:
    value = row.get(column)
    if isinstance(value, str) and value:
        try:
            value = json.loads(value)
        except ValueError:
            raise BadRow(f"{column!r} is text that is not valid JSON") from None
    if value and not isinstance(value, kind):
        raise BadRow(f"{column!r} must be {kind_of(kind())}, not {kind_of(value)}")
    return value or None
