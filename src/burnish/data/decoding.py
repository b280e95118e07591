"""A file as a stream of bytes or of text, whatever it was compressed and encoded with."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, TextIO

import pyarrow

from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger

logger = get_logger(__name__)
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
# UTF-8, bytes that Windows-1252 lacks, or the long runs of high bytes that only other alphabets have.
_NOT_WESTERN = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{5}")
_BLOCK = 1 << 20


def ending(path: Path) -> str:
    """That of the format, before any of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def compression(path: Path) -> str | None:
    """By its first bytes, since browsers unpack a download and keep its name."""
    with path.open("rb") as file:
        start = file.read(4)
    return next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield file if (kind := compression(path)) is None else BufferedReader(pyarrow.CompressedInputStream(file, kind))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Every line ends in a line feed."""
    encoding = _encoding(path)
    with open_bytes(path) as file:
        try:
            yield TextIOWrapper(file, encoding)
        except UnicodeError as error:
            raise InputError(f"{path} begins as {encoding} text, but does not go on so: {error}.") from None


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(_BLOCK), b"")


def _encoding(path: Path) -> str:
    start = next(_blocks(path), b"")[:4096]
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    for name, own, other in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
        if own.count(0) > len(own) / 2 and other.count(0) < len(other) / 20:
            return name
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    try:
        for block in _blocks(path):
            if b"\0" in block:
                raise InputError(f"{path} is not UTF-8 text: it holds zero bytes.")
            decoder.decode(block)
            line += block.count(b"\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        if start.startswith(codecs.BOM_UTF8) or any(
            _NOT_WESTERN.search(each) or b"\0" in each for each in _blocks(path)
        ):
            raise InputError(
                f"{path}, line {line}: it is not UTF-8 text, nor Windows-1252. Save it as UTF-8."
            ) from None
        logger.info(f"{path} is not UTF-8 at line {line}, so it is read as Windows-1252.")
        return "cp1252"
    return "utf-8-sig"
