"""Logging and printing that are safe for any terminal and any locale. Only the main process does either."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from burnish.utils.process import is_main_process

_CONTROL_CHARS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_chars(text: str) -> str:
    """Spell out control characters, so that text from a dataset or a model cannot drive the terminal."""
    return _CONTROL_CHARS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show(text: str, stream: TextIO | None = None, on_any_rank: bool = False, end: str = "\n") -> None:
    """Print a result, by default to stdout and only in the main process."""
    if on_any_rank or is_main_process():
        _print(escape_control_chars(text), stream or sys.stdout, end)


def show_marked(parts: Iterable[tuple[str, bool]], in_color: bool) -> None:
    """Print (text, is_marked) parts as one line, with the marked ones in color or in double brackets."""
    mark = "\x1b[32;4m{}\x1b[0m" if in_color else "[[{}]]"
    _print("".join((mark if marked else "{}").format(escape_control_chars(text)) for text, marked in parts), sys.stdout)


def _print(text: str, stream: TextIO, end: str = "\n") -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True)


class _StderrHandler(logging.Handler):
    """Prints to the current stderr, unless the application's own handler prints the record. A failed write raises."""

    def emit(self, record: logging.LogRecord) -> None:
        consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
        for handler in logger.handlers + (logging.root.handlers if logger.propagate else []):
            is_console = getattr(handler, "stream", self) in consoles or hasattr(handler, "console")  # As rich's has.
            if is_console and record.levelno >= handler.level:
                return
        show(f"burnish: {record.getMessage()}", sys.stderr)


def _escape_and_filter(record: logging.LogRecord) -> bool:
    """Escape a record, and drop it on other ranks, before any handler sees it."""
    record.msg, record.args = escape_control_chars(record.getMessage()), ()
    return is_main_process()


logger = logging.getLogger("burnish")
logger.setLevel(logger.level or logging.INFO)
logger.addFilter(_escape_and_filter)
logger.addHandler(_StderrHandler())


@contextmanager
def verbosity(level: str) -> Iterator[None]:
    """Apply one of transformers' `log_level` names inside the block. "passive" keeps the current level."""
    previous = logger.level
    logger.setLevel({"passive": previous, "detail": logging.DEBUG}.get(level, level.upper()))
    try:
        yield
    finally:
        logger.setLevel(previous)


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 row" and "1,024 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
