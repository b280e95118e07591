"""The rows of streams, before they are tokenized: mixed, shuffled, and kept if they come only once."""

import pickle
import random
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, TypeVar

from burnish.data.cache import cache_dir
from burnish.utils import InputError, first_line
from burnish.utils.seeds import RandomState, permutation

Item = TypeVar("Item")
_END = object()


def shuffled(rows: Iterable[Item], size: int, seed: int) -> Iterator[Item]:
    """Fill a buffer of `size` rows. Each further row then takes the place of a random one, which is yielded."""
    buffer: list[Item] = []
    generator = random.Random(seed)
    for row in rows:
        buffer.append(row)
        if len(buffer) > size:
            index = int(generator.random() * len(buffer))  # Only `random` is the same in every version of Python.
            buffer[index], buffer[-1] = buffer[-1], buffer[index]
            yield buffer.pop()
    yield from (buffer[index] for index in permutation(len(buffer), seed, "buffer"))


def interleaved(
    openers: Sequence[Callable[[], Iterator[Item]]], shares: Sequence[float] | None, repeats: bool
) -> Iterator[Item]:
    """Yield one epoch of several datasets, always from the one that is furthest behind its share.

    Without `shares`, they take turns and each row comes once. With them, the epoch ends with the first dataset, or if
    that `repeats`, with the last.
    """
    streams, taken, ended = dict(enumerate(open_rows() for open_rows in openers)), [0] * len(openers), set()
    while True:
        index = min(streams, key=lambda index: (taken[index] + 0.5) / (shares[index] if shares else 1))
        if (row := next(streams[index], _END)) is _END:
            ended.add(index)
            if len(ended) == len(openers) or (shares and not repeats):
                return
            if not shares:
                del streams[index]
                continue
            streams[index] = openers[index]()
            if (row := next(streams[index], _END)) is _END:
                raise InputError(f"Dataset {index + 1} of the mixture has no rows.")
        taken[index] += 1
        yield row  # type: ignore[misc]


def repeatable(dataset: object, name: str) -> object:
    """Return a dataset that can be read again from its start, as epochs and resuming need."""
    return _Spool(dataset, name) if isinstance(dataset, Iterator) else dataset


class _Spool:
    """A generator's rows, which go to an unnamed file as they are read."""

    def __init__(self, rows: Iterator[Any], name: str) -> None:
        self._rows, self._name, self._count, self._problem = rows, name, 0, ""
        self._random_state = RandomState.current()  # It goes on only when the generator does.
        self._file = tempfile.TemporaryFile(dir=cache_dir())  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Any]:
        offset = 0
        for number in count():
            if number == self._count:
                with self._random_state.active():
                    row = next(self._rows, _END)
                if row is _END:
                    return
                self._store(row)
            elif self._problem:
                problem = f"{self._name} must be read again, but its rows could not be kept ({self._problem})"
                raise InputError(f"{problem}. Pass an IterableDataset, which can start anew.")
            else:
                self._file.seek(offset)
                row = pickle.load(self._file)
            offset = self._file.tell()
            yield row

    def _store(self, row: object) -> None:
        self._count += 1
        try:
            if not self._problem:
                self._file.seek(0, 2)
                pickle.dump(row, self._file)
                self._file.flush()
        except (pickle.PicklingError, TypeError, AttributeError, OSError) as error:
            self._problem = first_line(error)  # One pass may be all that is needed.
