"""Lines for a person to read, safe for any terminal and any locale."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from burnish.utils.process import is_main_process

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_chars(text: str) -> str:
    """Spell out control characters, so that text from a dataset or a model cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show(text: str, stream: TextIO | None = None, on_any_rank: bool = False) -> None:
    """Print a result. Of several processes, only the first does."""
    if not (on_any_rank or is_main_process()):
        return
    _write(escape_control_chars(text), stream or sys.stdout)


def show_marked(parts: Iterable[tuple[str, bool]], in_colour: bool) -> None:
    """Print text of which some parts stand out."""
    form = "\x1b[32;4m{}\x1b[0m" if in_colour else "[[{}]]"
    _write(
        "".join((form if is_marked else "{}").format(escape_control_chars(text)) for text, is_marked in parts),
        sys.stdout,
    )


def _write(text: str, stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        show(f"burnish: {record.getMessage()}", sys.stderr)


_root = logging.getLogger("burnish")
_root.setLevel(logging.INFO)
_root.addHandler(_Handler())


def get_logger(name: str) -> logging.Logger:
    """Return the logger of a burnish module."""
    return logging.getLogger(name)


@contextmanager
def verbosity(level: str) -> Iterator[None]:
    """Apply one of transformers' `log_level` names inside the block. "passive" keeps the current level."""
    before = _root.level
    _root.setLevel(before if level == "passive" else level.upper())
    try:
        yield
    finally:
        _root.setLevel(before)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
