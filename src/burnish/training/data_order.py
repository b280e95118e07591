"""`DataOrder`, which decides the examples of every round."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import Any, Generic, TypeVar, cast

import numpy as np

from burnish.config.training import TrainingConfig
from burnish.utils import InputError, plural
from burnish.utils.fingerprint import fingerprint
from burnish.utils.seeds import permutation
from burnish.utils.terms import BatchSchedule, Round

Example = TypeVar("Example")


class DataOrder(Generic[Example]):
    """The order of the examples. It is a function of the seed and the epoch, so a position in it is one integer."""

    def __init__(self, rows: Sequence[Example], schedule: BatchSchedule, args: TrainingConfig, stream: bool) -> None:
        self._examples, self._schedule, self.is_stream = rows, schedule, stream
        self._seed, self._shuffle = args.order_seed, args.shuffles and not stream
        total, size = len(rows), schedule.examples
        self._rounds_per_epoch = total // size if schedule.drop_last else math.ceil(total / size)
        if not self._rounds_per_epoch:
            raise InputError(f"A step needs {plural(size, 'row')}, but the data has {total}. Lower the batch size.")
        self.steps_per_epoch = self._rounds_per_epoch * schedule.steps
        if schedule.is_endless:
            self.steps_per_epoch = math.ceil(total * schedule.steps / size)
        self.total_steps = args.total_steps(self.steps_per_epoch)

    @cached_property
    def identity(self) -> dict[str, str]:
        """What a resumed run needs unchanged. Checkpoints store these sentences, so they cannot change."""
        schedule, identity = self._schedule, self._batch_size_identity
        if schedule.is_endless:  # The method reads its data itself, and identifies it.
            return identity
        examples = self._examples[: schedule.examples] if self.is_stream else self._examples
        return identity | {"data": f"{plural(len(examples), 'row')} with the digest {fingerprint(examples)}"}

    @property
    def _batch_size_identity(self) -> dict[str, str]:
        return {"batch size": f"{plural(self._schedule.examples, 'row')} for {plural(self._schedule.steps, 'step')}"}

    def rounds(self, step: int) -> Iterator[tuple[Round, Sequence[Example]]]:
        """Yield rounds and their examples without end, beginning with the round that holds `step`."""
        size, total, order = self._schedule.examples, len(self._examples), None
        for index in count(step // self._schedule.steps):
            if self._schedule.is_endless:
                yield Round(index), cast(Sequence[Example], range(index * size, (index + 1) * size))
                continue
            epoch, offset = divmod(index, self._rounds_per_epoch)
            if order is None or offset == 0:
                order = permutation(total, self._seed, "order", epoch) if self._shuffle else np.arange(total)
            yield Round(index), [self._examples[number] for number in order[offset * size :][:size].tolist()]

    def epoch_after(self, step: int) -> float:
        """Return the epochs that so many steps have made. It is a whole number only at an epoch's end."""
        return step / self.steps_per_epoch

    def upcoming(self, step: int) -> Iterator[tuple[Round, Sequence[Example]]]:
        """Yield what `rounds` does, to a method that looks ahead."""
        return self.rounds(step)

    def examples_near(self, round: Round) -> Sequence[Example]:
        """Return the examples from which a round may draw further ones."""
        return self._examples

    def position(self, step: int) -> dict[str, Any] | None:
        """Return what a checkpoint needs beside `step` to find the place again, as JSON."""
        return None

    def seek(self, step: int, position: dict[str, Any]) -> None:
        """Go to a `position`."""
