"""The reader of JSON files: lines, an array, indented objects, or one object that holds a whole table."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from burnish.data.readers import MAX_DEPTH, DataFile, format_suffix, make_row, read_text
from burnish.data.rows import MAX_ROW_CHARS, TOO_LONG, Row
from burnish.utils import InputError, logger

_MAX_TABLE_CHARS = 256_000_000  # Such an object is held in memory whole.
_TOO_LARGE = f"it is one object of more than {_MAX_TABLE_CHARS:,} characters. Save its rows as JSON Lines"
_TOO_DEEP = f"it is nested too deeply; the limit is {MAX_DEPTH} levels"
_NO_END = "it is not valid JSON (a comma or the array's end is missing)"


class _TooLargeError(InputError):
    """An object is past the limit for a table, and so also past that for a row."""


def read_json(file: DataFile) -> Iterator[Row]:
    """Yield the rows of a file in any of these forms, whatever its suffix says."""
    is_json = format_suffix(file.path) == ".json"
    with file.open_text() as text:
        start = text.read(4096)
        is_array = re.match(r"\s*\[", start)
        # In a file of lines, a first line that is cut short is only a bad row.
        spans_lines = is_array or re.match(r"\s*\{(?:.*[{\[,])?[ \t]*\n" if is_json else r"\s*\{[ \t]*\n", start)
        table = None
        if not is_array and start.lstrip().startswith("{"):
            table = _read_table(text, start, file, _MAX_TABLE_CHARS if is_json else MAX_ROW_CHARS)
    if table is not None:
        yield from (_to_row(value, f"{file.path}, row {number}") for number, value in enumerate(table, start=1))
    elif spans_lines:
        with file.open_text() as text:
            yield from (_to_row(*pair) for pair in _read_values(text, text.read(4096), file.path))
    else:
        yield from map(_parse_line, read_text(file))


def _to_row(value: object, place: str) -> Row:
    return Row({}, place, _TOO_DEEP) if _is_too_deep(value) else make_row(value, place)


def _parse_line(row: Row) -> Row:
    line = row.values["text"]
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Row({}, row.place, _describe_json_error(error))
    may_be_too_deep = line.count("[") + line.count("{") > MAX_DEPTH  # Counting is faster than walking the value.
    return _to_row(value, row.place) if may_be_too_deep else make_row(value, row.place)


def _read_table(text: TextIO, start: str, file: DataFile, max_chars: int) -> Iterable[object] | None:
    """Return the rows of a file that is one object with a table in it, or None for any other file."""
    values = _read_values(text, start, file.path, max_chars)
    try:
        (only, _), second = next(values), next(values, None)
    except _TooLargeError:
        raise
    except InputError:
        return None  # The reader of rows names the fault, or skips the row.
    return _unpack_table(only, file) if second is None and isinstance(only, dict) and only else None


def _unpack_table(table: dict[str, Any], file: DataFile) -> Iterable[object] | None:
    """Return the rows of pandas' `to_json`, of lists by column, or under a key such as "data"; or None for one row."""
    known, parts = [part for name, part in table.items() if file.is_known(name)], list(table.values())
    if all(map(_is_record, parts)):
        if not known and (all(map(str.isdecimal, table)) or any(map(file.is_known, parts[0]))):
            return parts
        keys = dict.fromkeys(key for part in parts for key in part)
        if all(len(part) == len(keys) for part in parts):
            return ({name: part[key] for name, part in table.items()} for key in keys)
    if known:
        are_lists = all(isinstance(part, list) and part and len(part) == len(parts[0]) for part in parts)
        is_by_column = are_lists and any(isinstance(part[0], str | list) for part in known)
        return (dict(zip(table, row, strict=True)) for row in zip(*parts, strict=True)) if is_by_column else None
    is_split = isinstance(table.get("columns"), list) and isinstance(table.get("data"), list)
    if is_split and all(isinstance(row, list) and len(row) == len(table["columns"]) for row in table["data"]):
        return (dict(zip(map(str, table["columns"]), row, strict=True)) for row in table["data"])
    lists = {name: part for name, part in table.items() if isinstance(part, list) and part and _is_record(part[0])}
    names = [name for name, part in lists.items() if any(map(file.is_known, part[0]))] or list(lists)
    if len(names) > 1:
        places = " and ".join(map(repr, names[:5]))
        raise InputError(f"{file.path} has rows under {places}. Save those to use as a file of their own.")
    if names:
        logger.info(f"{file.path}: the rows are those under {names[0]!r}.")
    return lists[names[0]] if names else None


def _is_record(value: object) -> bool:
    """Return whether this is an object that may be a row or a column, and not one of a chat's messages."""
    return isinstance(value, dict) and not ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def _describe_json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg}: column {error.colno})"
    return _TOO_DEEP if isinstance(error, RecursionError) else "it holds a number with too many digits"


def _is_too_deep(value: object, levels: int = MAX_DEPTH) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels == 0 or any(_is_too_deep(item, levels - 1) for item in items if isinstance(item, dict | list))


def _read_values(text: TextIO, buffer: str, path: Path, max_chars: int = MAX_ROW_CHARS) -> Iterator[tuple[object, str]]:
    """Yield each value with its place. Unlike ijson, `json` reads NaN, keeps strings exact and can name the line."""
    is_array = buffer.lstrip().startswith("[")
    position, line, number = 0, 1, 1  # where the last value ended in the buffer, that place's line, and the next row

    def error_at(index: int, reason: str) -> InputError:
        error_line = line + buffer.count("\n", position, index)
        return InputError(f"{path}, line {error_line}: {reason}.")

    while True:
        separator = "" if not is_array else "[" if number == 1 else ","
        gap = re.compile(rf"\s*({re.escape(separator)})?\s*").match(buffer, position)
        assert gap is not None
        start = gap.end()
        try:
            value, end = json.JSONDecoder().raw_decode(buffer, start)
        except json.JSONDecodeError as error:
            rest = buffer[start:].strip()[:2]
            may_be_cut = rest == "]" or error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            size = len(buffer) - position
            if may_be_cut and size > max_chars:
                is_row = max_chars == MAX_ROW_CHARS
                raise error_at(start, TOO_LONG) if is_row else _TooLargeError(f"{path}: {_TOO_LARGE}.") from None
            if may_be_cut and (more := text.read(max(min(size, max_chars - size), 1 << 16))):
                buffer, position = buffer[position:] + more, 0
                continue
            if rest == ("]" if is_array else ""):
                return
            reason = "there is more after the array's end" if rest[:1] == "]" else error.msg.removesuffix(" at")
            raise error_at(error.pos, f"it is not valid JSON ({reason})" if rest else _NO_END) from None
        except (ValueError, RecursionError) as error:
            raise error_at(start, _describe_json_error(error)) from None
        if gap[1] is None:
            raise error_at(start, _NO_END)
        line += buffer.count("\n", position, start)
        yield value, f"{path}, line {line}, row {number}"
        line += buffer.count("\n", start, end)
        position = end
        number += 1
