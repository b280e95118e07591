"""The order of the rows: a function of the seed and the epoch, so that a position is one integer."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from burnish.config.training import TrainingConfig
from burnish.utils.errors import InputError
from burnish.utils.logging import plural
from burnish.utils.seeds import permutation
from burnish.utils.terms import BatchSchedule, Round


class Order:
    def __init__(
        self, rows: Sequence[Any], batch_schedule: BatchSchedule, args: TrainingConfig, shuffles: bool
    ) -> None:
        self._rows, self._pace, self._args, self._shuffles = rows, batch_schedule, args, shuffles
        self._rounds_per_epoch = (
            len(rows) // batch_schedule.examples
            if batch_schedule.drop_last
            else math.ceil(len(rows) / batch_schedule.examples)
        )
        if not self._rounds_per_epoch:
            raise InputError(
                f"A step needs {plural(batch_schedule.examples, 'row')}, but the data has {len(rows)}. Lower the batch size."
            )
        by_rows = math.ceil(len(rows) * batch_schedule.steps / batch_schedule.examples)
        self.steps_per_epoch = by_rows if batch_schedule.is_endless else self._rounds_per_epoch * batch_schedule.steps
        self.total_steps = args.total_steps(self.steps_per_epoch)

    def rounds(self, step: int) -> Iterator[tuple[Round, Any]]:
        """Without end, from the round that holds `step`."""
        size, order = self._pace.examples, None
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


class Cadence:
    def __init__(self, args: TrainingConfig, state: Any, steps_per_epoch: int) -> None:
        self._args, self._state, self._steps_per_epoch = args, state, steps_per_epoch
        state.logging_steps = self._in_steps(args.logging_steps)
        state.eval_steps = self._in_steps(args.eval_steps or args.logging_steps)
        state.save_steps = self._in_steps(args.save_steps)
        self.saved()

    def mark(self, control: Any) -> None:
        """Set the flags of what falls due after the step just taken. Callbacks may then change them."""
        args, state = self._args, self._state
        step = state.global_step
        is_delayed = (state.epoch if args.eval_strategy == "epoch" else step) < args.eval_delay
        is_overdue = time.monotonic() - self._saved_at >= 60 * (args.save_minutes or math.inf)
        control.should_log |= self._is_due(args.logging_strategy, state.logging_steps)
        control.should_log |= step == 1 and args.logging_first_step
        control.should_evaluate |= self._is_due(args.eval_strategy, state.eval_steps) and not is_delayed
        control.should_evaluate |= args.always_evaluates and step >= state.max_steps
        control.should_save |= self._is_due(args.save_strategy, state.save_steps) or is_overdue
        control.should_training_stop |= step >= state.max_steps

    def saved(self) -> None:
        self._saved_at = time.monotonic()

    def _is_due(self, strategy: str, steps: int) -> bool:
        every = {"steps": steps, "epoch": self._steps_per_epoch}.get(strategy)
        step = self._state.global_step
        return every is not None and (step % every == 0 or step >= self._state.max_steps)

    def _in_steps(self, interval: float) -> int:
        return int(interval) if interval >= 1 else math.ceil(interval * self._state.max_steps)
