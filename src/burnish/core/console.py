"""Lines for a person to read, safe for any terminal and any locale."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

from burnish.core.process import is_first

_is_quiet = ContextVar("is_quiet", default=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """Spell out control characters, so that text from a dataset or a model cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show(text: str, stream: TextIO | None = None, on_any_rank: bool = False) -> None:
    """Print a result. Of several processes, only the first does."""
    if _is_quiet.get() or not (on_any_rank or is_first()):
        return
    _write(visible(text), stream or sys.stdout)


def show_marked(parts: Iterable[tuple[str, bool]], in_colour: bool) -> None:
    """Print text of which some parts stand out."""
    form = "\x1b[32;4m{}\x1b[0m" if in_colour else "[[{}]]"
    _write("".join((form if is_marked else "{}").format(visible(text)) for text, is_marked in parts), sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say(message: str) -> None:
    """Tell the user what burnish decided or noticed."""
    show(f"burnish: {message}", sys.stderr)


@contextmanager
def quietly() -> Iterator[None]:
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
