"""Reading rows from a file, one at a time and exactly as they are written."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import pyarrow

from burnish.data.decoding import compression, ending, open_bytes, open_text
from burnish.data.rows import DEEPEST, LONGEST_ROW, TOO_DEEP, TOO_LONG, Row, is_too_deep, kind_of
from burnish.data.tables import read_csv, read_xlsx
from burnish.utils.errors import InputError, first_line

Names = Collection[str]  # of columns, in lower case, by which a table's header is told from a title
_SPACE = re.compile(r"\s*")


def read_file(path: Path, names: Names) -> Iterator[Row]:
    if (reader := READERS.get(ending(path))) is None:
        raise InputError(f"Cannot read {path}: its name must end in one of {', '.join(READERS)}.")
    try:
        for row in reader(path, names):
            yield Row(row.values, row.place, row.fault, str(path.parent))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from None


def as_row(value: Any, place: str) -> Row:
    if not isinstance(value, Mapping):
        return Row({}, place, f"a row must be an object with named columns, not {kind_of(value)}")
    return Row(value, place)


def without_nulls(value: Any) -> Any:
    """Undo Arrow's padding of each object with the keys that only other objects have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_nulls(item) for item in value]
    return value


def as_table_row(values: Mapping[str, Any], place: str) -> Row:
    """Only what a chat template reads loses its nulls; a reward function may expect the others."""

    def is_rendered(name: str, value: Any) -> bool:
        is_chat = isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]
        return bool(is_chat) or name in ("tools", "chat_template_kwargs")

    return Row({name: without_nulls(each) if is_rendered(name, each) else each for name, each in values.items()}, place)


def _lines(text: TextIO, path: Path) -> Iterator[tuple[str, str]]:
    """Those that are not blank, each with its place."""
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), start=1):
        if len(line) > LONGEST_ROW:
            raise InputError(f"{path}, line {number}: {TOO_LONG}.")
        if not line.isspace():
            yield f"{path}, line {number}", line.removesuffix("\n")


def _read_text(path: Path, names: Names) -> Iterator[Row]:
    with open_text(path) as text:
        yield from (Row({"text": line}, place) for place, line in _lines(text, path))


def _read_json(path: Path, names: Names) -> Iterator[Row]:
    """One object a line, an array of objects, or indented objects one after another, whichever the name says."""
    with open_text(path) as text:
        is_by_line = not re.match(r"\s*(\[|\{[ \t]*\n)", text.read(4096))
    with open_text(path) as text:
        yield from (_parsed(*each) for each in _lines(text, path)) if is_by_line else _Values(text, path).rows()


def _parsed(place: str, line: str) -> Row:
    try:
        value = json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their marks
    except (ValueError, RecursionError) as error:
        return Row({}, place, _fault(error))
    may_be_deep = line.count("[") + line.count("{") > DEEPEST
    return Row({}, place, TOO_DEEP) if may_be_deep and is_too_deep(value) else as_row(value, place)


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg}: column {error.colno})"
    return TOO_DEEP if isinstance(error, RecursionError) else "it holds a number with too many digits"


class _Values:
    """JSON that is not one row a line, read through a window. After a syntax error nothing more can be read."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text, self._path, self._window, self._at, self._line = text, path, "", 0, 1

    def rows(self) -> Iterator[Row]:
        is_array = self._takes("[")
        for number in count(1):
            if self._takes("]") if is_array else not self._peek():
                break
            place, value = f"{self._path}, line {self._line}, row {number}", self._value()
            yield Row({}, place, TOO_DEEP) if is_too_deep(value) else as_row(value, place)
            if is_array and not self._takes(",") and self._peek() != "]":
                raise self._error("it is not valid JSON (a comma or the array's end is missing)")
        if self._peek():
            raise self._error("it is not valid JSON (there is more after the array's end)")

    def _value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if is_cut and len(self._window) - self._at > LONGEST_ROW:
                    raise self._error(TOO_LONG) from None
                if not (is_cut and self._extend()):
                    self._advance(error.pos)
                    raise self._error(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError) as error:
                raise self._error(_fault(error)) from None
            else:
                self._advance(end)
                return value

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            self._advance(_SPACE.match(self._window, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._extend():
                return self._window[self._at : self._at + 1]

    def _takes(self, character: str) -> bool:
        is_next = self._peek() == character
        self._at += is_next
        return is_next

    def _advance(self, to: int) -> None:
        self._line, self._at = self._line + self._window.count("\n", self._at, to), to

    def _extend(self) -> bool:
        if more := self._text.read(max(len(self._window) - self._at, 1 << 16)):
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _error(self, reason: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {reason}.")


def _read_arrow(path: Path, names: Names) -> Iterator[Row]:
    from pyarrow import ipc, parquet

    with open_bytes(path) as stream:
        is_parquet, is_file = ending(path) == ".parquet", stream.peek(6).startswith(b"ARROW1")
        file = pyarrow.BufferReader(stream.read()) if compression(path) else stream  # both formats seek
        if is_parquet:
            batches = parquet.ParquetFile(file).iter_batches(256)
        elif is_file:
            batches = map((opened := ipc.open_file(file)).get_batch, range(opened.num_record_batches))
        else:
            batches = ipc.open_stream(file)
        parts = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
        for number, values in enumerate((each for part in parts for each in part.to_pylist()), start=1):
            yield as_table_row(values, f"{path}, row {number}")


READERS: dict[str, Callable[[Path, Names], Iterator[Row]]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".xlsx": read_xlsx,
    ".txt": _read_text,
    ".parquet": _read_arrow,
    ".arrow": _read_arrow,
}
