"""`StreamOrder` takes rounds from a stream as training goes, and finds its place in it again."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from burnish.config.training import TrainingConfig
from burnish.data.streams import ExampleStream, Window
from burnish.training.data_order import DataOrder
from burnish.utils import InputError, logger, plural
from burnish.utils.fingerprint import fingerprint
from burnish.utils.terms import BatchSchedule, Round

_DIGESTED = 8  # examples of a window


class _Place(NamedTuple):
    window: Window
    offset: int  # So many of its examples have been taken.


class StreamOrder(DataOrder[Any]):
    """The order of a run whose examples are read from a stream as training goes.

    A stream that ends begins again, with another shuffle. The length of a long stream is not known, so its epoch is
    logged as the share of all steps that are done, as in transformers.

    A round has examples whose `size_of` adds up to the schedule's. `check` gets the examples of each new window.
    """

    def __init__(
        self, stream: ExampleStream, schedule: BatchSchedule, args: TrainingConfig,
        check: Callable[[Sequence[Any]], None], size_of: Callable[[Any], int] = lambda example: 1,
    ) -> None:  # fmt: skip
        self._stream, self._schedule, self._check, self._size_of = stream, schedule, check, size_of
        self.is_stream, self._seed = True, args.order_seed
        self.steps_per_epoch = self.total_steps = args.total_steps(0)
        self._has_length = stream.head[-1].ends_epoch
        if self._has_length:
            self.steps_per_epoch = DataOrder(stream.examples, schedule, args, True).steps_per_epoch
        self._windows: Iterator[Window] | None = None
        self._rounds: dict[int, list[Any]] = {}  # those that have been read, and are not over
        self._places: dict[int, _Place] = {}  # where each of them begins, and the next
        self._error: Exception | None = None  # of a round that was read ahead

    @cached_property
    def identity(self) -> dict[str, str]:
        return self._batch_size_identity | {
            "shuffle buffer": f"{self._stream.buffer_size:,} rows, seed {self._seed}",
            "data": f"a stream that begins with the digest {fingerprint(self._stream.examples[:_DIGESTED])}",
        }

    def position(self, step: int) -> dict[str, Any]:
        window, offset = self._places[step // self._schedule.steps]
        return {"epoch": window.epoch, "row": window.row, "offset": offset, "digest": fingerprint(window.examples)}

    def seek(self, step: int, position: dict[str, Any]) -> None:
        if row := position["row"]:
            logger.info(f"Skipping {plural(row, 'row')} of the stream, to find the run's place.")
        window = self._start(step // self._schedule.steps, position["epoch"], row, position["offset"])
        if fingerprint(window.examples) != position["digest"]:
            problem = f"Cannot resume, because the stream gives other rows than it did, after its first {row:,}"
            advice = "Make it repeat its rows, or start a new run with the checkpoint as its model."
            raise InputError(f"{problem}. {advice}")

    def rounds(self, step: int) -> Iterator[tuple[Round, Sequence[Any]]]:
        for round, examples in self.upcoming(step):
            if not self._has_length and (round.index + 1) * self._schedule.steps < self.total_steps:
                try:  # Only the next round shows whether this one ends an epoch.
                    self._read(round.index + 1)
                except Exception as error:
                    self._error = error
            yield round, examples
            del self._rounds[round.index], self._places[round.index]

    def upcoming(self, step: int) -> Iterator[tuple[Round, Sequence[Any]]]:
        if self._windows is None:
            self._start(0, 0, 0, 0)
        for index in count(step // self._schedule.steps):
            yield Round(index), self._read(index)

    def epoch_after(self, step: int) -> float:
        if self._has_length:
            return super().epoch_after(step)
        index = (step - 1) // self._schedule.steps
        epoch, later = self._places[index + 1].window.epoch, self._places.get(index + 2)
        has_ended = step % self._schedule.steps == 0 and later is not None and later.window.epoch > epoch
        return epoch + (1.0 if has_ended else step / self.total_steps)

    def examples_near(self, round: Round) -> Sequence[Any]:
        return self._places[round.index + 1].window.examples or self._rounds[round.index]

    def _read(self, index: int) -> list[Any]:
        if index not in self._rounds:
            if self._error is not None:
                raise self._error
            self._rounds[index], self._places[index + 1] = self._read_round(*self._places[index])
        return self._rounds[index]

    def _start(self, index: int, epoch: int, row: int, offset: int) -> Window:
        self._windows = self._stream.windows(epoch, row)
        self._places = {index: _Place(self._next_window(), offset)}
        return self._places[index].window

    def _next_window(self) -> Window:
        assert self._windows is not None
        window = next(self._windows)
        self._check(window.examples)
        return window

    def _read_round(self, window: Window, offset: int) -> tuple[list[Any], _Place]:
        examples: list[Any] = []
        size, schedule, first_epoch = 0, self._schedule, window.epoch
        while size < schedule.examples:
            if offset < len(window.examples):
                example = window.examples[offset]
                if added := self._size_of(example):
                    examples.append(example)
                size += added
                offset += 1
                continue
            if window.ends_epoch and not schedule.is_endless:
                if examples and not schedule.drop_last:
                    break
                if window.epoch > first_epoch:
                    needed = plural(schedule.examples, "row")
                    raise InputError(f"A step needs {needed}, but the stream has {size}. Lower the batch size.")
                examples, size = [], 0
            window, offset = self._next_window(), 0
        return examples, _Place(window, offset)
