"""Converts the common dataset formats (ShareGPT, Alpaca, question and answer) to TRL's columns, row by row."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from math import isnan
from typing import Any

from burnish.data.checks import contains
from burnish.data.messages import Chat, from_sharegpt, looks_like_chat, parse_json, standardize, strings
from burnish.data.rows import BadRowError, Row

_KNOWN_COLUMNS = """
    text messages conversations prompt completion chosen rejected label margin instruction input output history
    question context response answer system solution tools chat_template_kwargs image images
    input_ids labels attention_mask completion_mask assistant_masks
"""
_PAIRED_COLUMNS = [("prompt", "completion"), ("instruction", "output"), ("question", "answer")]
_CHAT_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_CONTEXT_COLUMNS = frozenset(["system", "system_prompt", "instruction", "context", "input", "history", "documents"])
_REASONING_COLUMNS = frozenset(("reasoning", "reasoning_content", "thinking"))
_TOOL_NAME = re.compile(r"""["']name["']: *["']([^"']+)""")


class RowFormats:
    """Gives rows TRL's column names. With `reads_text`, the method can train on the `text_field` column."""

    def __init__(
        self, columns: Mapping[str, str] | None, text_field: str, has_template: bool, reads_text: bool = False
    ) -> None:
        self._reads_text = reads_text
        self._columns, self._text_field, self._has_template = columns or {}, text_field, has_template
        names = (*_KNOWN_COLUMNS.split(), text_field, *self._columns.values())
        self._spellings = {name.lower(): name for name in names}
        self._seen_columns: set[str] = set()
        self.names = frozenset(self._spellings)  # in lower case

    def convert(self, row: Row) -> Row:
        """Return a row with TRL's columns. Its other columns stay, for reward functions."""
        values = self._respell(row)
        if self._columns:
            values = dict(self.map_columns(replace(row, values=values)).values)
        if "" in (value for value in values.values() if isinstance(value, str)):
            self._drop_blank_formats(values)
        row = replace(row, values=values)
        _parse_chats(values, row)
        if values.get("conversations") is not None and values.get("messages") is None:
            text = values.get(self._text_field)
            if self._reads_text and text and isinstance(text, str):  # TRL's examples render the chat into it.
                row.report.is_corrected = True
            else:
                values["messages"] = values.pop("conversations")
        if values.get("functions") and not values.get("tools") and _looks_like_tools(values["functions"]):
            values["tools"], row.report.is_corrected = values["functions"], True  # OpenAI's older name
        if values.get("prompt") is None:
            self._find_prompt(values, row)
        elif isinstance(values["prompt"], list):
            values["prompt"] = _with_system(values["prompt"], row)
        _add_system_to_pair(values, row)
        self._report_unused_columns(row)
        return row

    def map_columns(self, row: Row) -> Row:
        """Apply the `columns` setting. A row may lack a mapped column that earlier rows had, if it has the target."""
        present = {name: source for name, source in self._columns.items() if source in row.values}
        self._seen_columns.update(present.values())
        for name, source in self._columns.items():
            if name not in present and (name not in row.values or source not in self._seen_columns):
                raise row.missing_column_error(f"the column {source!r}", source)
        return replace(row, values={**row.values, **{name: row.values[source] for name, source in present.items()}})

    def _respell(self, row: Row) -> dict[str, object]:
        """Return the values under their written names, and also under the standard spelling of those."""
        values: dict[str, object] = {}
        for written, value in row.values.items():
            name = str(written).strip()
            standard = self._spellings.get(name.lower(), name)
            name = name if standard in row.values else standard
            if values.get(name) is not None:
                raise BadRowError(f"two of its columns are named {name!r}, apart from case and spaces")
            values[name] = None if isinstance(value, float) and isnan(value) else value  # pandas marks a gap with NaN
            values.setdefault(written, values[name])
        return values

    def _drop_blank_formats(self, values: dict[str, object]) -> None:
        """Clear the empty cells that a row has for the other formats, in a table that mixes several."""
        formats = [*_PAIRED_COLUMNS, ("messages",), ("conversations",), (self._text_field,)]
        filled = {name for name, value in values.items() if (value if isinstance(value, str) else value is not None)}
        blank = [columns for columns in formats if filled.isdisjoint(columns)]
        if len(blank) < len(formats):
            values.update({name: None for columns in blank for name in columns if name in values})

    def _find_prompt(self, values: dict[str, object], row: Row) -> None:
        chosen, chat = values.get("chosen"), values.get("messages")
        has_completions = isinstance(chosen, str) or (isinstance(chosen, list) and _role(chosen, 0) == "assistant")
        if isinstance(chat, list):
            values["messages"] = _with_system(chat, row)
            if has_completions and _role(chat, -1) != "assistant":
                values["prompt"] = values.pop("messages")
                _wrap_as_assistant(values, "chosen", "rejected")
        elif chat is None and (has_completions or chosen is None):
            self._join_question(values, None if has_completions else values.get(self._text_field), row)

    def _join_question(self, values: dict[str, object], text: object, row: Row) -> None:
        names = [name for name in ("instruction", "context", "input", "question") if values.get(name) is not None]
        parts = [_as_text(values[name]) for name in names]
        answers = (values.get(name) for name in ("output", "answer", "response"))
        answer = next((_as_text(value) for value in answers if type(value) in (str, int, float, dict)), None)
        # In Alpaca's own files, the text is the other columns put together.
        scalars = [part for name, part in zip(names, parts, strict=True) if not isinstance(values[name], list | dict)]
        if text and answer and not self._columns and not all(part.strip() in str(text) for part in scalars):
            problem = f"it has a question with its answer, and another {self._text_field!r}"
            raise BadRowError(f"{problem}. Choose with --columns")
        if text or not parts:
            return
        row.report.is_corrected |= any(type(values[name]) not in (str, int, float) for name in names)
        if len(names) == 1 and _role(values[names[0]], 0):  # OpenAI's evaluations have the chat in `input`.
            chat = _with_system(_to_chat(values[names[0]], row), row)
        else:
            chat = _with_system([*_history(values), {"role": "user", "content": "\n\n".join(filter(None, parts))}], row)
        if values.get("completion") is None:
            values["completion"] = answer
        values["prompt"] = chat if self._has_template else "".join(f"{message['content']}\n\n" for message in chat)
        if self._has_template:
            _wrap_as_assistant(values, "completion", "chosen", "rejected")

    def _report_unused_columns(self, row: Row) -> None:
        """Have the run name the columns that look like a part of the row, but whose text the model will not see."""
        names = _CONTEXT_COLUMNS | (_REASONING_COLUMNS if self._reads_text else frozenset())
        unused = {name: row[name] for name in names if row.get(name) and not _is_switch(row[name])}
        if row.get("tools") and not any(isinstance(row.get(name), list) for name in _CHAT_COLUMNS):
            tools = str(row["tools"])  # Without a chat, they reach no template.
            unused["tools"] = _TOOL_NAME.findall(tools) or tools
        if "input_ids" in row or not unused:
            return
        used = [row.get(name) for name in (*_CHAT_COLUMNS, self._text_field, "chat_template_kwargs")]
        text = "\n".join(strings(used))
        for name, value in unused.items():
            parts = list(strings(value, "role", "type", "from")) or [_as_text(value)]
            if not all(contains(text, part) for part in parts):
                row.report.warnings.add(f"the column {name!r} is left out of the text")


def _is_switch(value: object) -> bool:
    return value is True or value in ("on", "off", "low", "medium", "high")


def _looks_like_tools(value: object) -> bool:
    return isinstance(value, str | list) and _TOOL_NAME.search(str(value)) is not None


def _role(chat: object, index: int) -> object:
    return chat[index].get("role") if isinstance(chat, list) and chat and isinstance(chat[index], Mapping) else None


def _as_text(value: object) -> str:
    """Return a list of texts as paragraphs, and an object or any other list as JSON."""
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, list | tuple | Mapping):
        return json.dumps(value, ensure_ascii=False, default=str) if value else ""
    return str(value)


def _parse_chats(values: dict[str, object], row: Row) -> None:
    """Convert the columns that hold chats."""
    as_json = _chats_as_json(values) if any(map(looks_like_chat, map(values.get, ("prompt", "chosen")))) else ()
    for name in _CHAT_COLUMNS:
        if (value := values.get(name)) is None:
            continue
        if name in as_json and looks_like_chat(value):
            value, row.report.is_corrected = parse_json(str(value), f"{name!r} is text that"), True
        elif name in ("messages", "conversations") and isinstance(value, str) and value.lstrip().startswith("["):
            value = parse_json(value, f"{name!r} is text that")
        value = [value] if isinstance(value, Mapping) and value.keys() & {"from", "role"} else value
        values[name] = _to_chat(value, row) if isinstance(value, list | tuple) else value


def _chats_as_json(values: Mapping[str, object]) -> set[str]:
    """Return the columns that may hold a chat as JSON, as a table has it. A completion alone may look so by chance."""
    pairs = (("prompt", "completion"), ("chosen", "rejected"))
    names = {name for pair in pairs if all(looks_like_chat(values.get(name)) for name in pair) for name in pair}
    has_chat_answers = all(isinstance(values.get(name) or [], list) for name in ("completion", "chosen"))
    return names | {"prompt"} if has_chat_answers or "chosen" in names else names


def _to_chat(messages: Any, row: Row) -> Chat:
    converted = list(map(from_sharegpt, messages))
    chat: list[Any] = list(map(standardize, converted))
    has_more = converted != messages and any(isinstance(old, Mapping) and len(old) > 2 for old in messages)
    row.report.is_corrected |= chat != converted or has_more
    return chat


def _with_system(chat: Chat, row: Row) -> Chat:
    system = row.get("system")
    if not system or not isinstance(system, str | list | Mapping) or _role(chat, 0) in ("system", "developer"):
        return chat
    if not isinstance(system, str):
        system, row.report.is_corrected = "\n\n".join(strings(system, "role", "type", "cache_control")), True
    return [{"role": "system", "content": system}, *chat]


def _add_system_to_pair(values: dict[str, Any], row: Row) -> None:
    """Give the `system` column to two chats that have their prompt in them."""
    if not row.get("system") or isinstance(values.get("prompt"), list):
        return
    if all(_role(values.get(name), 0) == "user" for name in ("chosen", "rejected")):
        values.update({name: _with_system(values[name], row) for name in ("chosen", "rejected")})
        row.report.is_corrected = True


def _history(values: Mapping[str, object]) -> Chat:
    """Return Alpaca's earlier turns, which it lists as pairs of a question and an answer."""
    pairs = values.get("history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRowError("'history' must be a list of [question, answer] pairs")
    return [{"role": role, "content": pair[side]} for pair in pairs for side, role in enumerate(("user", "assistant"))]


def _wrap_as_assistant(values: dict[str, object], *names: str) -> None:
    for name in names:
        if isinstance(values.get(name), str):
            values[name] = [{"role": "assistant", "content": values[name]}]
