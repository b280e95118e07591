"""The order of the rows: a function of the seed and the epoch, so that a position is one integer."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from burnish.config.training import LoopConfig
from burnish.core.console import plural
from burnish.core.errors import InputError
from burnish.core.method import Pace, Round
from burnish.core.seeds import permutation


class Order:
    def __init__(self, rows: Sequence[Any], pace: Pace, args: LoopConfig, shuffles: bool) -> None:
        self._rows, self._pace, self._args, self._shuffles = rows, pace, args, shuffles
        self._rounds_per_epoch = len(rows) // pace.rows if pace.drop_last else math.ceil(len(rows) / pace.rows)
        if not self._rounds_per_epoch:
            raise InputError(
                f"A step needs {plural(pace.rows, 'row')}, but the data has {len(rows)}. Lower the batch size."
            )
        by_rows = math.ceil(len(rows) * pace.steps / pace.rows)
        self.steps_per_epoch = by_rows if pace.is_endless else self._rounds_per_epoch * pace.steps
        self.total_steps = args.total_steps(self.steps_per_epoch)

    def rounds(self, step: int) -> Iterator[tuple[Round, Any]]:
        """Without end, from the round that holds `step`."""
        size, order = self._pace.rows, None
        for index in count(step // self._pace.steps):
            if self._pace.is_endless:
                yield Round(index), range(index * size, (index + 1) * size)
                continue
            epoch, place = divmod(index, self._rounds_per_epoch)
            order = self._of_epoch(epoch) if order is None or not place else order
            yield Round(index), [self._rows[each] for each in order[place * size : (place + 1) * size].tolist()]

    def _of_epoch(self, epoch: int) -> np.ndarray:
        size, args = len(self._rows), self._args
        return permutation(size, args.order_seed, "order", epoch) if self._shuffles else np.arange(size)
