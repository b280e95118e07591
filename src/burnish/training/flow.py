"""The steps at which a run logs, evaluates, saves and stops."""

import math
import time

from transformers import TrainerControl, TrainerState

from burnish.config.training import TrainingConfig


class DefaultFlow:
    """Decides when to log, evaluate, save and stop, as transformers' `DefaultFlowCallback` does."""

    def __init__(self, args: TrainingConfig, state: TrainerState) -> None:
        self._args, self._state = args, state
        self.restart_save_timer()

    def update(self, control: TrainerControl, strategy: str) -> None:
        """Set the flags of what is due under one strategy: "steps" after a step, and "epoch" at an epoch's end."""
        args, state, step = self._args, self._state, self._state.global_step
        is_delayed = (state.epoch if args.eval_strategy == "epoch" else step) < args.eval_delay
        control.should_log |= args.logging_strategy == strategy and self._is_due(strategy, state.logging_steps)
        evaluates = args.eval_strategy == strategy and not is_delayed
        control.should_evaluate |= evaluates and self._is_due(strategy, state.eval_steps)
        control.should_save |= args.save_strategy == strategy and self._is_due(strategy, state.save_steps)
        if strategy == "steps":
            control.should_log |= step == 1 and args.logging_first_step
            control.should_save |= time.monotonic() - self._saved_at >= 60 * (args.save_minutes or math.inf)
            control.should_training_stop |= step >= state.max_steps
        if strategy == ("epoch" if args.eval_strategy == "epoch" else "steps"):
            control.should_evaluate |= args.always_evaluates and step >= state.max_steps

    def restart_save_timer(self) -> None:
        """Count `save_minutes` from now."""
        self._saved_at = time.monotonic()

    def _is_due(self, strategy: str, steps: int) -> bool:
        state = self._state
        is_whole = state.global_step % steps == 0 if strategy == "steps" else state.epoch % 1 == 0
        return is_whole or state.global_step >= state.max_steps


def to_steps(interval: float, total_steps: int) -> int:
    """Return a setting such as `save_steps` in steps. Below 1, it is a fraction of the run."""
    return int(interval) if interval >= 1 else math.ceil(interval * total_steps)
