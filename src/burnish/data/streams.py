"""`ExampleStream`: a stream that becomes examples as training goes, one window of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, dropwhile, islice
from typing import Any, NamedTuple

import torch

from burnish.data.preprocessor import Entry, Preprocessor
from burnish.data.rows import Row
from burnish.data.stats import DatasetStats
from burnish.data.stream_rows import shuffled
from burnish.utils import InputError
from burnish.utils.seeds import RandomState, derive_seed, seed_everything

WINDOW = 1024  # entries; packing works within a window, so a longer run begins with the same examples
_MAX_UNUSABLE_ROWS = 10_000  # one after another
_FEW_UNUSABLE_ROWS, _MAX_UNUSABLE_CHARS = 20, 5_000_000  # at a stream's start, since long rows are slow to tokenize
Windows = Iterator[tuple[Sequence[Any], int]]  # examples, and how many rows they came from


class Window(NamedTuple):
    """The examples of a stream that are tokenized and packed together."""

    epoch: int
    row: int  # how many of the epoch's rows came before it
    examples: Sequence[Any]
    ends_epoch: bool = False  # It then has no examples.


class ExampleStream:
    """A stream's examples, which are made one `Window` at a time.

    Rows are shuffled before they are tokenized, so finding a window again only reads the rows before it.
    """

    def __init__(
        self, dataset: object, open_rows: Callable[[], Iterable[Any]], make_windows: Callable[[Iterator[Any]], Windows],
        buffer_size: int, seed: int, has_state: bool = False,
    ) -> None:  # fmt: skip
        """`dataset` is what was given, in a form that can be read again.

        If `make_windows` `has_state`, as a user's function may, a window is found by making all before it.
        """
        self._has_state = has_state
        self.dataset, self._open_rows, self._make_windows = dataset, open_rows, make_windows
        self.buffer_size, self._seed, self._initial_state = buffer_size, seed, RandomState.current()
        self._unread: Iterator[Window] | None = self._read(0, 0)
        self.head = [next(self._unread)]

    @property
    def examples(self) -> Sequence[Any]:
        """The first window's, which stand for all in what must be known before training."""
        return self.head[0].examples

    def read_head(self, is_enough: Callable[[list[Window]], bool]) -> None:
        """Add windows to `head` until `is_enough` says so, or the first epoch ends."""
        while self._unread is not None and not (self.head[-1].ends_epoch or is_enough(self.head)):
            self.head.append(next(self._unread))

    def windows(self, epoch: int = 0, row: int = 0) -> Iterator[Window]:
        """Yield windows without end, from the one that begins at this row."""
        unread, self._unread = self._unread, None
        if (epoch or row) and not self._has_state:
            return self._read(epoch, row)
        windows = self._read(0, 0) if unread is None else chain(self.head, unread)
        return dropwhile(lambda window: (window.epoch, window.row) < (epoch, row), windows)

    def _read(self, first_epoch: int, row: int) -> Iterator[Window]:
        for epoch in count(first_epoch):
            # The loop seeds the global generators for each round, from which a user's generator may draw too.
            state, windows = self._initial_state.copy(), self._epoch(epoch, row)
            while True:
                with state.active():
                    window = next(windows)
                yield window
                if window.ends_epoch:
                    break
            row = 0

    def _epoch(self, epoch: int, row: int) -> Iterator[Window]:
        if epoch:
            seed_everything(self._seed, "stream", epoch, device=torch.device("cpu"))
        rows = shuffled(self._open_rows(), self.buffer_size, derive_seed(self._seed, "buffer", epoch))
        for examples, num_rows in self._make_windows(islice(rows, row, None)):
            yield Window(epoch, row, examples)
            row += num_rows
        if epoch and not row:
            raise InputError("The stream has ended, and gives no rows when it is read again. Lower max_steps.")
        yield Window(epoch, row, (), True)


def tokenized_windows(rows: Iterator[Row], preprocessor: Preprocessor, stats: DatasetStats, ends: bool) -> Windows:
    """Yield the examples of each `WINDOW` usable rows. `ends` says that the rows cannot be endless."""
    entries, left_out = usable_entries(rows, preprocessor, stats, True, ends), stats.left_out
    window: list[object] = []
    stuck = None
    while stuck is None:
        try:
            window.clear()
            window.extend(islice(entries, WINDOW))
        except StuckError as error:  # The rows before may be all that the run needs.
            stuck = error
        if not window:
            break
        examples = list(preprocessor.arrange(window, True) if preprocessor.rearranges(True) else window)
        yield preprocessor.finish(examples, stats), len(window) + stats.left_out - left_out
        left_out = stats.left_out
    if stuck is not None:
        raise stuck


class StuckError(InputError):
    """A stream that may be endless gives no usable row."""


def usable_entries(
    rows: Iterable[Row], preprocessor: Preprocessor[Entry], stats: DatasetStats, training: bool, ends: bool
) -> Iterator[Entry]:
    """Yield a stream's entries. Unless it surely `ends`, raise `StuckError` once it has long given none."""
    left_out, passed_limit = stats.left_out, ""  # the rows that were left out before the last entry

    def read_until_stuck() -> Iterator[Row]:
        nonlocal passed_limit
        num_chars = 0
        for row in rows:
            unusable = 0 if ends else stats.left_out - left_out
            num_chars = 0 if stats.kept else num_chars + len(repr(row.values))
            if unusable >= _MAX_UNUSABLE_ROWS:
                passed_limit = f"{_MAX_UNUSABLE_ROWS:,} unusable rows"
            elif unusable >= _FEW_UNUSABLE_ROWS and num_chars > _MAX_UNUSABLE_CHARS:
                passed_limit = f"{_MAX_UNUSABLE_CHARS:,} characters of unusable rows"
            if passed_limit:
                return
            yield row

    for entry in preprocessor.entries(read_until_stuck(), stats, training):
        left_out = stats.left_out
        yield entry
    if passed_limit:
        problem = f"The stream gave {passed_limit} one after another, and it may be endless"
        raise StuckError(f"{problem}. {stats}." + "".join(f" The first bad one: {error}" for error in stats.bad[:1]))
