"""Rendering a chat, without letting the template leave any of it out."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from jinja2 import TemplateError

from burnish.data.rows import BadRowError, Row, kind_of
from burnish.utils.errors import first_line

Chat = list[dict[str, Any]]
IMAGE = {"type": "image"}
MARK = "\ue000"  # a private-use character, which no template writes itself
_REFUSALS = (TemplateError, TypeError, ValueError, KeyError, AttributeError)


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None, placeholder: str | None) -> None:
        self._tokenizer, self._options, self._placeholder = tokenizer, options or {}, placeholder
        self._source, self._shows = str(tokenizer.chat_template), cache(self._probe)

    def render(self, chat: Chat, row: Row, **options: Any) -> Any:
        if self._tokenizer.chat_template is None:
            raise BadRowError("it is a chat, but the tokenizer has no chat template. Set chat_template_path")
        if not chat:
            raise BadRowError("it has a chat with no messages")
        tools, own = template_arguments(row)
        chat = list(map(self._adapted, chat))
        try:
            found = self._tokenizer.apply_chat_template(
                chat, tools=tools, **{"tokenize": False, **self._options, **own, **options}
            )
        except _REFUSALS as error:
            raise BadRowError(f"the chat template refuses it: {first_line(error)}") from None
        images = sum(each["content"].count(IMAGE) for each in chat if isinstance(each["content"], list))
        if images and isinstance(found, str) and found.count(self._placeholder or "") < images:
            raise BadRowError("the chat template leaves out its images")
        return found

    def _adapted(self, message: dict[str, Any]) -> dict[str, Any]:
        """In the form that this template reads."""
        role, wants_parts = message["role"], not self._shows("user", False) and self._shows("user", True)
        if role == "developer" and "developer" not in self._source:
            message = message | {"role": "system"}
        elif role not in ("system", "user", "assistant") and self._shows(role, bool(wants_parts)) is False:
            raise BadRowError(f"the chat template leaves out a message whose role is {role!r}")
        if wants_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if calls := message.get("tool_calls"):
            if "tool_calls" not in self._source:
                raise BadRowError(
                    "the chat template leaves out its tool_calls. Set chat_template_path to one that has them"
                )
            if isinstance(calls, list) and "tojson" in self._source:  # OpenAI's arguments are JSON already
                message = message | {"tool_calls": list(map(_with_parsed_arguments, calls))}
        return message

    def _probe(self, role: str, in_parts: bool) -> bool | None:
        """Whether such a message's text is rendered; None if the template objects."""
        turns = [*([("user", "a"), ("assistant", "b")] * (role != "user")), (role, MARK)]
        chat = [{"role": who, "content": [{"type": "text", "text": text}] if in_parts else text} for who, text in turns]
        with suppress(*_REFUSALS):
            return MARK in self._tokenizer.apply_chat_template(chat, tokenize=False, **self._options)
        return None


def template_arguments(row: Row) -> tuple[Any, dict[str, Any]]:
    """A row's own tools and options."""
    return _json_column(row, "tools", list), _json_column(row, "chat_template_kwargs", dict) or {}


def _with_parsed_arguments(call: Any) -> Any:
    with suppress(TypeError, KeyError, ValueError):
        if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
            return call | {"function": call["function"] | {"arguments": arguments}}
    return call


def _json_column(row: Row, column: str, kind: type) -> Any:
    value = row.get(column)
    if isinstance(value, str) and value:
        try:
            value = json.loads(value)
        except ValueError:
            raise BadRowError(f"{column!r} is text that is not valid JSON") from None
    if value and not isinstance(value, kind):
        raise BadRowError(f"{column!r} must be {kind_of(kind())}, not {kind_of(value)}")
    return value or None
