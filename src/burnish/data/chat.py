"""Checks the messages of a chat, and renders them without letting the chat template leave any out."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from burnish.data.rows import BadRowError, Row, json_type_name
from burnish.utils import first_line

Message = dict[str, Any]
Chat = list[Message]
IMAGE_PART = {"type": "image"}
SENTINEL = "\ue000"  # a private-use character, which no template writes itself
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, KeyError, AttributeError)


def get_text(row: Row, column: str) -> str | Chat:
    """Return a column that must hold a string or a chat. A message's content is one string unless it has images."""
    value = row[column]
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise BadRowError(f"{column!r} must be text or a list of messages, not {json_type_name(value)}")
    for number, message in enumerate(value, start=1):
        where = f"message {number} of {column!r}"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise BadRowError(f"{where} must be an object with a 'role' and a 'content'")
        content = message.get("content")
        if not isinstance(content, str | list) and not (content is None and message.get("tool_calls")):
            raise BadRowError(f"the 'content' of {where} must be text, not {json_type_name(content)}")
    return [{**message, "content": _join_parts(message.get("content") or "")} for message in value]


def _join_parts(content: str | list[Any]) -> str | list[object]:
    if isinstance(content, str):
        return content
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in content if part != IMAGE_PART]
    if not all(isinstance(text, str) for text in texts):
        raise BadRowError("a message has a part that is neither text nor an image")
    if IMAGE_PART not in content:
        return "".join(map(str, texts))
    return [part if part == IMAGE_PART else {"type": "text", "text": part["text"]} for part in content]


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, object], image_token: str) -> None:
        self._tokenizer, self._options, self._image_token = tokenizer, options, image_token
        self._source = str(tokenizer.chat_template)
        self._renders = cache(self._probe)

    def render(self, chat: Chat, row: Row, **options: object) -> Any:
        """Return what `apply_chat_template` does, by default a string, with the row's own tools and options."""
        if self._tokenizer.chat_template is None:
            raise BadRowError("it is a chat, but the tokenizer has no chat template. Set chat_template_path")
        if not chat:
            raise BadRowError("it has a chat with no messages")
        tools, row_options = template_arguments(row)
        options = {"tokenize": False, **self._options, **row_options, **options}
        chat = list(map(self._adapt, chat))
        try:
            rendered = self._tokenizer.apply_chat_template(chat, tools=tools, **options)
        except _TEMPLATE_ERRORS as error:
            raise BadRowError(f"the chat template refuses it: {first_line(error)}") from None
        num_images = sum(turn["content"].count(IMAGE_PART) for turn in chat if isinstance(turn["content"], list))
        if num_images and isinstance(rendered, str) and rendered.count(self._image_token) < num_images:
            raise BadRowError("the chat template leaves out its images")
        return rendered

    def _adapt(self, message: Message) -> Message:
        """Return a message in the form that this template reads."""
        role = message["role"]
        needs_parts = bool(not self._renders("user", False) and self._renders("user", True))
        if role == "developer" and "developer" not in self._source:
            message = message | {"role": "system"}
        elif role not in ("system", "user", "assistant") and self._renders(role, needs_parts) is False:
            raise BadRowError(f"the chat template leaves out a message whose role is {role!r}")
        if needs_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        calls = message.get("tool_calls")
        if calls and "tool_calls" not in self._source:
            raise BadRowError("the chat template leaves out its tool_calls. Set chat_template_path to one with them")
        if isinstance(calls, list) and "tojson" in self._source:  # OpenAI's arguments are JSON already
            message = message | {"tool_calls": list(map(_parse_arguments, calls))}
        return message

    def _probe(self, role: str, as_parts: bool) -> bool | None:
        """Return whether the template renders the text of such a message, or None if it raises."""
        turns = [(role, SENTINEL)] if role == "user" else [("user", "a"), ("assistant", "b"), (role, SENTINEL)]
        chat = [{"role": who, "content": [{"type": "text", "text": text}] if as_parts else text} for who, text in turns]
        with suppress(*_TEMPLATE_ERRORS):
            return SENTINEL in self._tokenizer.apply_chat_template(chat, tokenize=False, **self._options)
        return None


def template_arguments(row: Row) -> tuple[list[object] | None, dict[str, object]]:
    """Return a row's `tools` and `chat_template_kwargs`."""
    return _json_column(row, "tools", list), _json_column(row, "chat_template_kwargs", dict) or {}


def _parse_arguments(call: Message) -> Message:
    with suppress(TypeError, KeyError, ValueError):
        if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
            return call | {"function": call["function"] | {"arguments": arguments}}
    return call


def _json_column(row: Row, column: str, expected: type) -> Any:
    value = row.get(column)
    if isinstance(value, str) and value:
        value = parse_json(value, f"{column!r} is text that")
    if value and not isinstance(value, expected):
        raise BadRowError(f"{column!r} must be {json_type_name(expected())}, not {json_type_name(value)}")
    return value or None


def parse_json(text: str, subject: str) -> object:
    """Parse JSON that a row holds as text. `subject` begins the error message."""
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise BadRowError(f"{subject} is not valid JSON") from None
