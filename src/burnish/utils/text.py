"""Reading the text files that users write, in Unicode or Windows-1252 and with any line ending."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BytesIO, TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from burnish.utils.errors import InputError
from burnish.utils.logging import logger

_ENCODINGS = ["utf_32", "utf_16", "utf_8", "utf_16_le", "utf_16_be", "cp1252"]  # of several that fit, the first wins
# UTF-8's accented letters, punctuation and emoji. As Windows-1252 they are pairs such as "Ã©", which nobody writes.
_SURELY_UTF8 = re.compile(rb"\xc3[\xa1-\xba]|\xe2\x80[\x90-\xa6]|\xf0\x9f[\x80-\xbf]{2}")
_BLOCK_BYTES = 1 << 20
LFS_POINTER = b"version https://git-lfs"  # begins what a clone without Git LFS has in place of a large file
_ADVICE = "save it as UTF-8"
_STRAY_BYTE = re.compile("[\0\udc80-\udcff]")  # in UTF-8 that was decoded with surrogateescape
OpenBytes = Callable[[], AbstractContextManager[BinaryIO]]


class TextFile:
    """A text file that can be opened repeatedly. Unless `encoding` is given, it is detected once."""

    def __init__(self, path: Path, open_bytes: OpenBytes, encoding: str | None, advice: str) -> None:
        self.path, self._open_bytes, self._encoding, self._advice = path, open_bytes, encoding, advice

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Open the text without its byte order mark, and with every line ending turned into a line feed."""
        self._encoding = encoding = codecs.lookup(self._encoding or self._detect_encoding()).name
        with self._open_bytes() as file:
            try:
                yield TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
            except UnicodeError:
                place = f"{self.path}, line {self._first_non_utf8_line()}" if encoding == "utf-8" else self.path
                raise InputError(f"{place}: it is not {encoding.upper()} text. Mend it, or {self._advice}.") from None

    def _detect_encoding(self) -> str:
        with self._open_bytes() as file:
            blocks = (file.read(_BLOCK_BYTES) for _ in range(64))  # plain ASCII says nothing about the encoding
            sample = next((block for block in blocks if not block.isascii() or 0 in block), b"")
            is_wide = 0 in sample or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            if not is_wide and (_is_mostly_utf8(sample) or any(map(_SURELY_UTF8.search, chain([sample], blocks)))):
                return "utf-8"
        from charset_normalizer import from_bytes  # it is slow to import, and UTF-8 does not need it

        # The threshold is high because code and markup look like noise to the detector.
        candidates = _ENCODINGS if is_wide else ["cp1252"]  # Almost any even number of bytes is also valid UTF-16.
        matches = from_bytes(sample, cp_isolation=candidates, threshold=0.5, preemptive_behaviour=False)
        encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default=None)
        if encoding is None:
            place = f"{self.path}, line {self._first_non_utf8_line()}"
            raise InputError(f"{place}: it is not UTF-8 text, nor Windows-1252. Mend it, or {self._advice}.")
        if encoding == "cp1252":
            problem = f"{self.path} is not UTF-8 at line {self._first_non_utf8_line()}"
            logger.warning(f"{problem}, so it is read as Windows-1252 (cp1252). If that is wrong, {self._advice}.")
        return encoding

    def _first_non_utf8_line(self) -> int:
        number = 1
        with self._open_bytes() as file, TextIOWrapper(file, "utf-8", "surrogateescape") as text:
            while block := text.read(_BLOCK_BYTES):
                if stray := _STRAY_BYTE.search(block):
                    return number + block.count("\n", 0, stray.start())
                number += block.count("\n")
        return 1


def _is_mostly_utf8(sample: bytes) -> bool:
    """Return whether this is UTF-8, if perhaps damaged. As Windows-1252, all its valid characters would be garbled."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, final=len(sample) < _BLOCK_BYTES)
    num_valid = len(text.encode("utf-8", "ignore")) - len(text.encode("ascii", "ignore"))
    return len(_STRAY_BYTE.findall(text)) <= 5 * num_valid  # Other encodings match by chance, but seldom.


@contextmanager
def open_text_file(path: Path) -> Iterator[TextIO]:
    """Open a file for which no encoding can be set, and raise an `InputError` if it cannot be read."""
    try:
        with TextFile(path, lambda: path.open("rb"), None, _ADVICE).open_text() as text:
            yield text
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_text_file(path: Path, max_megabytes: int) -> str:
    """Return the text of a settings file, or raise an `InputError`. It is read only once, so it may be a pipe."""
    try:
        with path.open("rb") as file:
            content = file.read(max_megabytes * 10**6 + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > max_megabytes * 10**6:
        raise InputError(f"{path} is larger than {max_megabytes} MB, the limit for such a file.")
    with TextFile(path, lambda: BytesIO(content), None, _ADVICE).open_text() as text:
        return text.read()


def read_json_file(path: Path, max_megabytes: int) -> dict[str, Any]:
    """Return the object in a JSON file. Some tools write 4 as 4.0, which is read as the whole number."""
    text = read_text_file(path, max_megabytes)
    try:
        value = json.loads(text, parse_float=lambda word: int(word[:-2]) if word.endswith(".0") else float(word))
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid JSON: {reason}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def check_format(version: object, newest: int, path: Path) -> None:
    """Refuse a file of burnish's own whose format version is unknown."""
    if not isinstance(version, int):
        raise InputError(f"{path}: its format must be a whole number, not {version!r}.")
    if version > newest:
        raise InputError(f"{path} has format {version}, but this burnish reads up to {newest}. Upgrade it.")
