"""Converts the common dataset formats (ShareGPT, Alpaca, question and answer) to TRL's columns, row by row."""

from collections.abc import Mapping
from dataclasses import replace
from math import isnan

from burnish.data.chat import Chat, parse_json
from burnish.data.rows import BadRowError, Row

_KNOWN_COLUMNS = """
    text messages conversations prompt completion chosen rejected label margin instruction input output history
    question context response answer system solution tools chat_template_kwargs image images
    input_ids labels attention_mask completion_mask assistant_masks
"""
_ASSISTANT_NAMES = ("gpt", "chatgpt", "model", "bot", "bing", "bard")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(_ASSISTANT_NAMES, "assistant")
_PAIRED_COLUMNS = [("prompt", "completion"), ("instruction", "output"), ("question", "answer")]


class RowFormats:
    def __init__(self, columns: Mapping[str, str] | None, text_field: str, has_template: bool) -> None:
        self._columns, self._text_field, self._has_template = columns or {}, text_field, has_template
        names = (*_KNOWN_COLUMNS.split(), text_field, *self._columns.values())
        self._spellings = {name.lower(): name for name in names}
        self._seen_columns: set[str] = set()
        self.names = frozenset(self._spellings)  # in lower case

    def convert(self, row: Row) -> Row:
        """Return a row with TRL's columns. Its other columns stay, for reward functions."""
        values = dict(self.map_columns(replace(row, values=self._respell(row))).values)
        if "" in (value for value in values.values() if isinstance(value, str)):
            self._drop_blank_formats(values)
        for name in ("messages", "conversations", "prompt", "completion", "chosen", "rejected"):
            if name in values:
                values[name] = _to_chat(values[name], name)
        if values.get("conversations") is not None and values.get("messages") is None:
            values["messages"] = values.pop("conversations")
        if values.get("prompt") is None:
            self._find_prompt(values)
        elif isinstance(values["prompt"], list):
            values["prompt"] = _with_system(values["prompt"], values)
        return replace(row, values=values)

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

    def _find_prompt(self, values: dict[str, object]) -> None:
        chosen, chat = values.get("chosen"), values.get("messages")
        has_completions = isinstance(chosen, str) or (isinstance(chosen, list) and _role(chosen, 0) == "assistant")
        if isinstance(chat, list):
            values["messages"] = _with_system(chat, values)
            if has_completions and _role(chat, -1) != "assistant":
                values["prompt"] = values.pop("messages")
                _wrap_as_assistant(values, "chosen", "rejected")
        elif chat is None and (has_completions or chosen is None):
            self._join_question(values, None if has_completions else values.get(self._text_field))

    def _join_question(self, values: dict[str, object], text: object) -> None:
        scalars = {name: str(value) for name, value in values.items() if type(value) in (str, int, float)}
        parts = [scalars[name] for name in ("instruction", "context", "input", "question") if name in scalars]
        answer = next((scalars[name] for name in ("output", "answer", "response") if name in scalars), None)
        # In Alpaca's own files, the text is the other columns put together.
        if text and answer and not self._columns and not all(part.strip() in str(text) for part in parts):
            problem = f"it has a question with its answer, and another {self._text_field!r}"
            raise BadRowError(f"{problem}. Choose with --columns")
        if text or not parts:
            return
        chat = _with_system([*_history(values), {"role": "user", "content": "\n\n".join(filter(None, parts))}], values)
        if values.get("completion") is None:
            values["completion"] = answer
        values["prompt"] = chat if self._has_template else "".join(f"{message['content']}\n\n" for message in chat)
        if self._has_template:
            _wrap_as_assistant(values, "completion", "chosen", "rejected")


def _role(chat: Chat, index: int) -> object:
    return chat[index].get("role") if chat and isinstance(chat[index], Mapping) else None


def _to_chat(value: object, column: str) -> object:
    """Convert ShareGPT's messages to OpenAI's. In a table, a column that can only hold a chat holds it as JSON."""
    if isinstance(value, str) and column in ("messages", "conversations") and value.lstrip().startswith("["):
        value = parse_json(value, f"{column!r} is text that")
    value = [value] if isinstance(value, Mapping) and value.keys() & {"from", "role"} else value
    return list(map(_from_sharegpt, value)) if isinstance(value, list | tuple) else value


def _from_sharegpt(message: object) -> object:
    if not isinstance(message, Mapping) or not isinstance(message.get("from"), str) or "role" in message:
        return message
    speaker = message["from"].lower()
    weight = {} if message.get("weight") is None else {"weight": message["weight"]}
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value"), **weight}
    parsed = parse_json(message.get("value", ""), "its function_call")
    calls = [{"type": "function", "function": call} for call in (parsed if isinstance(parsed, list) else [parsed])]
    return {"role": "assistant", "content": "", "tool_calls": calls, **weight}


def _with_system(chat: Chat, values: Mapping[str, object]) -> Chat:
    system = values.get("system")
    is_needed = isinstance(system, str) and system and _role(chat, 0) != "system"
    return [{"role": "system", "content": system}, *chat] if is_needed else chat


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
