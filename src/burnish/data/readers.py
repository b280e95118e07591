"""A data file, possibly compressed, and the reader of plain text."""

import lzma
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import pyarrow

from burnish.data.rows import MAX_ROW_CHARS, TOO_LONG, Row, TokenizedRow, json_type_name
from burnish.utils import InputError
from burnish.utils.text import LFS_POINTER, TextFile

MAX_DEPTH = 100  # of a row's lists and objects
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
# These go by the first bytes, since browsers unpack a file and keep its name.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"\xfd7zXZ": "xz"}
_COMPRESSIONS |= {b"BZh%d%b" % (level, mark): "bz2" for level in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P")}
READ_ERRORS = (OSError, EOFError, OverflowError, UnicodeError, lzma.LZMAError, pyarrow.ArrowException)


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, such as ".csv" for "rows.CSV.gz"."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path).suffix.lower()


class DataFile(TextFile):
    """A file of rows, possibly compressed."""

    def __init__(self, path: Path, column_names: Collection[str], encoding: str | None) -> None:
        super().__init__(path, self.open_bytes, encoding, "set encoding")
        self.column_names = column_names  # in lower case
        self.is_corrected = path.suffix.lower() in (".bz2", ".xz", ".lz4")  # It goes into each row's `RowReport`.

    def is_known(self, name: str) -> bool:
        """Return whether a column of this name is read. That tells a table's header from a title above it."""
        return name.strip().lower() in self.column_names

    @contextmanager
    def open_bytes(self) -> Iterator[BufferedReader]:
        """Open the decompressed bytes."""
        with self.path.open("rb") as file:
            start = file.peek(len(LFS_POINTER))
            if start.startswith(LFS_POINTER):
                raise InputError(f"{self.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            compression = next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None)
            if compression == "xz":
                with lzma.open(file) as unpacked:
                    yield BufferedReader(unpacked)
            else:
                yield file if compression is None else BufferedReader(pyarrow.input_stream(file, compression))

    def lines(self) -> Iterator[str]:
        """Yield the lines with their line feeds."""
        with self.open_text() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), start=1):
                if "\0" in line or len(line) > MAX_ROW_CHARS:
                    reason = "it is not text: it holds zero bytes" if "\0" in line else TOO_LONG
                    raise InputError(f"{self.path}, line {number}: {reason}.")
                yield line


def make_row(value: object, place: str) -> Row:
    """Return `value` as a row, which has a fault if `value` is not a mapping."""
    if not isinstance(value, Mapping):
        return Row({}, place, f"a row must be an object with named columns, not {json_type_name(value)}")
    return Row(value.as_given() if isinstance(value, TokenizedRow) else value, place)


def read_text(file: DataFile) -> Iterator[Row]:
    """Yield every line that is not blank as a row with the column "text"."""
    for number, line in enumerate(file.lines(), start=1):
        text = line.removeprefix("\ufeff").removesuffix("\n")  # concatenated files keep their byte order marks
        if text.strip():
            yield Row({"text": text}, f"{file.path}, line {number}")
