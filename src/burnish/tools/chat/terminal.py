"""Reading messages, and showing answers as they grow. A model's text is escaped before it reaches the terminal."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import TextIOWrapper

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from burnish.data.rows import MAX_ROW_CHARS
from burnish.tools.chat.session import Show
from burnish.utils import InputError, escape_control_chars, show

_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def read_messages() -> Iterator[str]:
    """Yield the lines that the user types or pipes in."""
    if sys.stdin.isatty():
        yield from _typed_lines()
        return
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        for line in iter(partial(sys.stdin.readline, MAX_ROW_CHARS + 1), ""):
            if len(line) > MAX_ROW_CHARS:
                raise InputError(f"A message is longer than {MAX_ROW_CHARS:,} characters, which is the limit.")
            yield line.rstrip("\r\n")
    except UnicodeDecodeError:
        raise InputError("The piped input is not UTF-8 text. Convert it, for instance with iconv.") from None


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # It gives `input` editing and a history, where the platform has it.
        import readline  # noqa: F401
    while True:
        try:
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:  # As in a shell, it clears the line.
            show("", sys.stderr)
        except EOFError:
            show("", sys.stderr)
            return


@contextmanager
def showing_answers(names: Sequence[str]) -> Iterator[list[Show]]:
    """Yield a function for each model, to be called with its answer so far."""
    with _side_by_side(names) if len(names) > 1 else _streamed() as functions:
        yield functions
    if sys.stdout.isatty():
        show("")


@contextmanager
def _streamed() -> Iterator[list[Show]]:
    shown = latest = ""

    def update(text: str) -> None:
        nonlocal shown, latest
        latest, ready = text, text.rstrip(_PARTIAL_CHARACTER)  # The next token may complete it.
        if ready.startswith(shown):
            show(ready[len(shown) :], end="")
            shown = ready

    try:
        yield [update]
    finally:
        show(latest[len(shown) :] if latest.startswith(shown) else f"\n{latest}")


@contextmanager
def _side_by_side(names: Sequence[str]) -> Iterator[list[Show]]:
    texts = [""] * len(names)

    def table() -> Table:
        columns = (Column(Text(_printable(name)), ratio=1, overflow="fold") for name in names)
        grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, expand=sys.stdout.isatty())
        grid.add_row(*(Text(_printable(text)) for text in texts))
        return grid

    functions: list[Show] = [partial(texts.__setitem__, index) for index in range(len(names))]
    if sys.stdout.isatty():
        with Live(console=Console(), get_renderable=table, refresh_per_second=10):
            yield functions
        return
    yield functions
    widest = max(cell_len(line) for text in (*names, *texts) for line in _printable(text).split("\n"))
    console = Console(width=(widest + 4) * len(names), force_terminal=False, color_system=None)  # A pipe has no edge.
    with console.capture() as captured:
        console.print(table())
    show("".join(line.rstrip() + "\n" for line in captured.get().split("\n")[:-1]))


def _printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return escape_control_chars(text).expandtabs().encode(encoding, "backslashreplace").decode(encoding)
