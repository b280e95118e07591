"""When to log, evaluate and save."""

import math
import time
from typing import Any

from burnish.config.training import LoopConfig


class Cadence:
    def __init__(self, args: LoopConfig, state: Any, steps_per_epoch: int) -> None:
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
