"""The layouts in common use, each turned into the columns that the encoders know. A row decides for itself."""

import json
from collections.abc import Mapping
from dataclasses import replace
from math import isnan
from typing import Any

from burnish.data.rows import BadRowError, Row

_KNOWN = """
    text messages conversations prompt completion chosen rejected label margin instruction input output history
    question context response answer system solution tools chat_template_kwargs image images
    input_ids labels attention_mask completion_mask assistant_masks
"""
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"
)
_QUESTIONS = ("instruction", "context", "input", "question")  # in this order
_ANSWERS = ("output", "answer", "response")
_FORMS = (
    ("prompt", "completion"),
    ("messages",),
    ("conversations",),
    ("instruction", "output"),
    ("question", "answer"),
)


class RowFormats:
    def __init__(self, columns: Mapping[str, str] | None, text_field: str, has_template: bool) -> None:
        self._columns, self._text_field, self._has_template = columns or {}, text_field, has_template
        self._spellings = {name.lower(): name for name in (*_KNOWN.split(), text_field, *self._columns.values())}
        self._has_seen = dict.fromkeys(self._columns.values(), False)
        self.names, self.is_on = frozenset(self._spellings), True

    def __call__(self, row: Row) -> Row:
        if not self.is_on:
            return replace(row, values=self._mapped(row, dict(row.values)))
        values = self._mapped(row, self._named(row))
        if "" in (each for each in values.values() if isinstance(each, str)):
            self._drop_blank_forms(values)
        for name in ("messages", "conversations", "prompt", "completion", "chosen", "rejected"):
            if name in values:
                values[name] = _chat(values[name], name)
        if values.get("conversations") is not None and values.get("messages") is None:
            values["messages"] = values.pop("conversations")
        if values.get("prompt") is None:
            self._find_prompt(values)
        elif isinstance(values["prompt"], list):
            values["prompt"] = _with_system(values["prompt"], values)
        return replace(row, values=values)

    def _named(self, row: Row) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for written, value in row.values.items():
            name = str(written).strip()
            usual = self._spellings.get(name.lower(), name)
            name = name if usual != name and usual in row.values else usual
            if values.get(name) is not None:
                raise BadRowError(f"two of its columns are named {name!r}, apart from case and spaces")
            values[name] = None if isinstance(value, float) and isnan(value) else value  # as pandas marks a gap
            values.setdefault(written, values[name])  # for a reward function
        return values

    def _mapped(self, row: Row, values: dict[str, Any]) -> dict[str, Any]:
        for name, source in self._columns.items():
            self._has_seen[source] |= source in values
            if source not in values and (name not in values or not self._has_seen[source]):
                raise replace(row, values=values).lacks(f"the column {source!r}", source)
        return values | {name: values[source] for name, source in self._columns.items() if source in values}

    def _drop_blank_forms(self, values: dict[str, Any]) -> None:
        """In a table that mixes forms, a row has empty cells for the others."""
        forms = (*_FORMS, (self._text_field,))
        blank = [form for form in forms if all(_is_blank(values.get(name)) for name in form)]
        for name in (name for form in blank if len(blank) < len(forms) for name in form if name in values):
            values[name] = None

    def _find_prompt(self, values: dict[str, Any]) -> None:
        chosen, chat = values.get("chosen"), values.get("messages")
        has_answers = isinstance(chosen, str) or (isinstance(chosen, list) and _roles(chosen[:1]) == {"assistant"})
        if isinstance(chat, list):
            values["messages"] = chat = _with_system(chat, values)
            if has_answers and _roles(chat[-1:]) != {"assistant"}:
                values["prompt"] = values.pop("messages")
                _answer_in_chat(values, "chosen", "rejected")
        elif chat is None and (has_answers or chosen is None):
            self._join_question(values, None if has_answers else values.get(self._text_field))

    def _join_question(self, values: dict[str, Any], text: Any) -> None:
        parts = [str(values[name]) for name in _QUESTIONS if type(values.get(name)) in (str, int, float)]
        answer = next((str(values[name]) for name in _ANSWERS if type(values.get(name)) in (str, int, float)), None)
        # In Alpaca's own files, the text is the other columns put together.
        if text and answer and not self._columns and not all(each.strip() in str(text) for each in parts):
            raise BadRowError(
                f"it has a question with its answer, and another {self._text_field!r}. Choose with --columns"
            )
        if text or not parts:
            return
        chat = _with_system([*_history(values), {"role": "user", "content": "\n\n".join(filter(None, parts))}], values)
        if values.get("completion") is None:
            values["completion"] = answer
        values["prompt"] = chat if self._has_template else "".join(f"{each['content']}\n\n" for each in chat)
        if self._has_template:
            _answer_in_chat(values, "completion", "chosen", "rejected")


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _roles(chat: list[Any]) -> set[str]:
    return {str(each.get("role")) if isinstance(each, Mapping) else "" for each in chat}


def _chat(value: Any, column: str) -> Any:
    """With ShareGPT's messages as OpenAI's. In a table, a column that can only hold a chat holds it as JSON."""
    if isinstance(value, str) and column in ("messages", "conversations") and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRowError(f"{column!r} is text that is not valid JSON") from None
    value = [value] if isinstance(value, Mapping) and value.keys() & {"from", "role"} else value
    return list(map(_from_sharegpt, value)) if isinstance(value, list | tuple) else value


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or not isinstance(message.get("from"), str) or "role" in message:
        return message
    speaker, weight = (
        message["from"].lower(),
        {"weight": message["weight"]} if message.get("weight") is not None else {},
    )
    if speaker != "function_call":
        return {"role": _ROLES.get(speaker, speaker), "content": message.get("value"), **weight}
    try:
        calls = json.loads(message.get("value", ""))
    except (ValueError, TypeError, RecursionError):
        raise BadRowError("its function_call is not valid JSON") from None
    calls = [{"type": "function", "function": each} for each in (calls if isinstance(calls, list) else [calls])]
    return {"role": "assistant", "content": "", "tool_calls": calls, **weight}


def _with_system(chat: list[Any], values: Mapping[str, Any]) -> list[Any]:
    system = values.get("system")
    is_needed = isinstance(system, str) and system and _roles(chat[:1]) != {"system"}
    return [{"role": "system", "content": system}, *chat] if is_needed else chat


def _history(values: Mapping[str, Any]) -> list[dict[str, str]]:
    """Alpaca's earlier turns, as pairs of a question and an answer."""
    pairs = values.get("history") or []
    if not isinstance(pairs, list) or not all(isinstance(each, list) and len(each) == 2 for each in pairs):
        raise BadRowError("'history' must be a list of [question, answer] pairs")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _answer_in_chat(values: dict[str, Any], *names: str) -> None:
    for name in names:
        if isinstance(values.get(name), str):
            values[name] = [{"role": "assistant", "content": values[name]}]
