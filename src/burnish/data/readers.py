"""Decompression, text decoding, and the readers that stream rows from text, JSON, Parquet and Arrow files."""

import codecs
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import TextIO

import pyarrow
from charset_normalizer import from_bytes

from burnish.data.rows import MAX_ROW_CHARS, TOO_LONG, Row, json_type_name
from burnish.utils import InputError, logger

MAX_DEPTH = 100
_TOO_DEEP = f"it is nested too deeply; the limit is {MAX_DEPTH} levels"
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}  # by first bytes: browsers unpack a file and keep its name
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "utf_16_le", "utf_16_be", "cp1252"]  # of several that fit, the first wins
_NO_END = "it is not valid JSON (a comma or the array's end is missing)"


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, such as ".csv" for "rows.CSV.gz"."""
    return (path.with_suffix("") if path.suffix.lower() in (".gz", ".zst", ".zstd") else path).suffix.lower()


class DataFile:
    """A file of rows, possibly compressed. Unless `encoding` is given, a text file's encoding is detected once."""

    def __init__(self, path: Path, column_names: Collection[str], encoding: str | None) -> None:
        self.path = path
        self.column_names = column_names  # in lower case; they tell a table's header from a title above it
        self._encoding = encoding

    @contextmanager
    def open_bytes(self) -> Iterator[BufferedReader]:
        """Open the decompressed bytes."""
        with self.path.open("rb") as file:
            compression = _COMPRESSIONS.get(file.peek(2)[:2])
            yield file if compression is None else BufferedReader(pyarrow.input_stream(file, compression))

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Open the text without its byte order mark, and with every line ending turned into a line feed."""
        self._encoding = encoding = codecs.lookup(self._encoding or self._detect_encoding()).name
        with self.open_bytes() as file:
            try:
                yield TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
            except UnicodeError:
                place = f"{self.path}, line {self._first_non_utf8_line()}" if encoding == "utf-8" else self.path
                raise InputError(f"{place}: it is not {encoding.upper()} text. Mend it, or set encoding.") from None

    def lines(self) -> Iterator[str]:
        """Yield the lines with their line feeds."""
        with self.open_text() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), start=1):
                if "\0" in line or len(line) > MAX_ROW_CHARS:
                    reason = "it is not text: it holds zero bytes" if "\0" in line else TOO_LONG
                    raise InputError(f"{self.path}, line {number}: {reason}.")
                yield line

    def _detect_encoding(self) -> str:
        with self.open_bytes() as file:
            blocks = (file.read(1 << 20) for _ in range(64))  # plain ASCII says nothing about the encoding
            sample = next((block for block in blocks if not block.isascii() or 0 in block), b"")
        with suppress(UnicodeDecodeError):  # the detector can mistake valid UTF-8 with rare characters for cp1252
            if "\0" not in codecs.getincrementaldecoder("utf-8")().decode(sample, final=len(sample) < 1 << 20):
                return "utf-8"
        # The threshold is high because code and markup look like noise to the detector.
        matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=0.5, preemptive_behaviour=False)
        encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default=None)
        if encoding is None:
            place = f"{self.path}, line {self._first_non_utf8_line()}"
            raise InputError(f"{place}: it is not UTF-8 text, nor Windows-1252. Save it as UTF-8, or set encoding.")
        if encoding == "cp1252":
            problem = f"{self.path} is not UTF-8 at line {self._first_non_utf8_line()}"
            logger.warning(f"{problem}, so it is read as Windows-1252 (cp1252). If that is wrong, set encoding.")
        return encoding

    def _first_non_utf8_line(self) -> int:
        with self.open_bytes() as file, TextIOWrapper(file, "utf-8", "surrogateescape") as text:
            lines = enumerate(iter(lambda: text.readline(MAX_ROW_CHARS), ""), start=1)
            return next((number for number, line in lines if re.search("[\0\udc80-\udcff]", line)), 1)


def make_row(value: object, place: str) -> Row:
    """Return `value` as a row, which has a fault if `value` is not a mapping."""
    if not isinstance(value, Mapping):
        return Row({}, place, f"a row must be an object with named columns, not {json_type_name(value)}")
    return Row(value, place)


def make_arrow_row(values: Mapping[str, object], place: str) -> Row:
    """Return a row without Arrow's null padding in chats and tools. Reward functions may expect the other nulls."""
    cleaned = dict(values)
    for name, value in values.items():
        is_chat = isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]
        if is_chat or name in ("tools", "chat_template_kwargs"):
            cleaned[name] = _without_nulls(value)
    return Row(cleaned, place)


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def read_text(file: DataFile) -> Iterator[Row]:
    """Yield every line that is not blank as a row with the column "text"."""
    for number, line in enumerate(file.lines(), start=1):
        if not line.isspace():
            yield Row({"text": line.removesuffix("\n")}, f"{file.path}, line {number}")


def read_json(file: DataFile) -> Iterator[Row]:
    """Yield the rows of JSON Lines, of an array, or of indented objects one after another, whatever the suffix says."""
    with file.open_text() as text:
        start = text.read(4096)
        if re.match(r"\s*(\[|\{[ \t]*\n)", start):
            yield from _read_json_values(text, start, file.path)
            return
    for row in read_text(file):
        line = row.values["text"].removeprefix("\ufeff")  # concatenated files keep their byte order marks
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield Row({}, row.place, _describe_json_error(error))
        else:
            is_too_deep = line.count("[") + line.count("{") > MAX_DEPTH and _is_too_deep(value)
            yield Row({}, row.place, _TOO_DEEP) if is_too_deep else make_row(value, row.place)


def _describe_json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg}: column {error.colno})"
    return _TOO_DEEP if isinstance(error, RecursionError) else "it holds a number with too many digits"


def _is_too_deep(value: object, levels: int = MAX_DEPTH) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels == 0 or any(_is_too_deep(item, levels - 1) for item in items if isinstance(item, dict | list))


def _read_json_values(text: TextIO, buffer: str, path: Path) -> Iterator[Row]:
    """Feed `json` one value at a time. Unlike ijson, it reads NaN, keeps strings exact and can name the line."""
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
            rest = buffer[start:].strip()
            may_be_cut = rest == "]" or error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if may_be_cut and len(buffer) - position > MAX_ROW_CHARS:
                raise error_at(start, TOO_LONG) from None
            if may_be_cut and (more := text.read(max(len(buffer) - position, 1 << 16))):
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
        place = f"{path}, line {line}, row {number}"
        yield Row({}, place, _TOO_DEEP) if _is_too_deep(value) else make_row(value, place)
        line += buffer.count("\n", start, end)
        position = end
        number += 1


def read_arrow(file: DataFile) -> Iterator[Row]:
    """Yield the rows of a Parquet file, an Arrow file or an Arrow stream."""
    from pyarrow import ipc, parquet

    with file.open_bytes() as stream:
        is_arrow_file = stream.peek(6).startswith(b"ARROW1")
        source = stream if stream.seekable() else pyarrow.BufferReader(stream.read())
        if format_suffix(file.path) == ".parquet":
            batches = parquet.ParquetFile(source).iter_batches(256)
        elif is_arrow_file:
            reader = ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = ipc.open_stream(source)
        slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
        for number, values in enumerate((values for part in slices for values in part.to_pylist()), start=1):
            yield make_arrow_row(values, f"{file.path}, row {number}")
