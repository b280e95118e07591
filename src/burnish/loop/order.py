"""The order of the rows: a function of the seed and the epoch, so that a position is one integer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from burnish.config.training import LoopConfig
from burnish.core.console import plural
from burnish.core.errors import InputError
from burnish.core.method import Pace, Round
from burnish.core.seeds import derive_seed


class Order:
    def __init__(self, rows: Sequence[Any], pace: Pace, args: LoopConfig) -> None:
        self._rows, self._pace = rows, pace
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self._shuffles = args.shuffles
        self._rounds_per_epoch = len(rows) // pace.rows if pace.drop_last else math.ceil(len(rows) / pace.rows)
        if not self._rounds_per_epoch:
            raise InputError(
                f"A step needs {plural(pace.rows, 'row')}, but the data has {len(rows)}. Lower the batch size."
            )
        self.steps_per_epoch = self._rounds_per_epoch * pace.steps
        by_epochs = math.ceil(args.num_train_epochs * self.steps_per_epoch)
        self.total_steps = args.max_steps if args.max_steps > 0 else by_epochs

    def rounds(self, step: int) -> Iterator[tuple[Round, list[Any]]]:
        """Without end, from the round that holds `step`."""
        size = self._pace.rows
        epoch, first = divmod(step // self._pace.steps, self._rounds_per_epoch)
        while True:
            order = self._permutation(epoch)
            for index in range(first, self._rounds_per_epoch):
                rows = [self._rows[each] for each in order[index * size : (index + 1) * size].tolist()]
                yield Round(epoch * self._rounds_per_epoch + index), rows
            epoch, first = epoch + 1, 0

    def _permutation(self, epoch: int) -> np.ndarray:
        if not self._shuffles:
            return np.arange(len(self._rows))
        # NumPy promises a bit generator's stream for every version, and not that of its shuffles.
        keys = np.random.PCG64(derive_seed(self._seed, "order", epoch)).random_raw(len(self._rows))
        return np.argsort(keys, kind="stable")
