"""Reading rows from a file, exactly as they are written."""

import csv
import json
from collections.abc import Callable, Iterator, Mapping
from io import StringIO
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from burnish.core.errors import InputError, first_line
from burnish.data.rows import Row, kind_of


def read_file(path: Path) -> Iterator[Row]:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"Cannot read {path}: its name must end in one of {', '.join(READERS)}.")
    try:
        yield from reader(path)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from None


def as_row(value: Any, place: str) -> Row:
    if not isinstance(value, Mapping):
        raise InputError(f"{place}: a row must be an object with named columns, not {kind_of(value)}.")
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

    return Row(
        {name: without_nulls(value) if is_rendered(name, value) else value for name, value in values.items()}, place
    )


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: it is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text: it holds zero bytes.")
    return text


def _lines(text: str) -> Iterator[tuple[int, str]]:
    numbered = enumerate(StringIO(text, newline=None), start=1)
    return ((number, line.removesuffix("\n")) for number, line in numbered if line.strip())


def _parsed(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise InputError(f"{place}: it is not valid JSON ({error.msg}: column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {first_line}: a value is nested too deeply or is too large.") from None


def _read_json(path: Path) -> Iterator[Row]:
    """One array or one object a line, whichever the name says."""
    text = _text(path)
    if text.lstrip().startswith("["):
        for number, value in enumerate(_parsed(text, path), start=1):
            yield as_row(value, f"{path}, row {number}")
    else:
        for number, line in _lines(text):
            yield as_row(_parsed(line, path, number), f"{path}, line {number}")


def _read_text(path: Path) -> Iterator[Row]:
    return (Row({"text": line}, f"{path}, line {number}") for number, line in _lines(_text(path)))


def _read_table(path: Path) -> Iterator[Row]:
    text = _text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    first = next((line for _, line in _lines(text)), "")
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=first.count)  # spreadsheets differ
    reader = csv.reader(StringIO(text, newline=None), delimiter=delimiter, strict=True)
    records = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = [name.strip() for name in next(records, [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{path}, line {reader.line_num}: two columns are named {repeated[0]!r}.")
        for cells in records:
            place = f"{path}, line {reader.line_num}"
            if len(cells) != len(header):
                raise InputError(f"{place}: it has {len(cells)} cells, but the header has {len(header)}.")
            yield Row(dict(zip(header, cells, strict=True)), place)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: it is not valid CSV ({error}).") from None


def _read_arrow(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        if path.suffix.lower() == ".parquet":
            table = pyarrow.parquet.read_table(file)
        else:
            is_file = file.peek(6).startswith(b"ARROW1")
            table = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(file).read_all()
    rows = (values for batch in table.to_batches(1024) for values in batch.to_pylist())
    return (as_table_row(values, f"{path}, row {number}") for number, values in enumerate(rows, start=1))


READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".txt": _read_text,
    ".parquet": _read_arrow,
    ".arrow": _read_arrow,
}
