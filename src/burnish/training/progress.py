"""What a person watches: a bar in a terminal, plain lines anywhere else."""

import sys
import time
from datetime import timedelta
from typing import Any

from rich import progress
from rich.console import Console

from burnish.utils.logging import show

_UNSHOWN = ("num_tokens", "runtime", "per_second", "memory_gb")
_DETAILS = ("completions/", "clip_ratio", "logits/", "logps/", "/std", "sampling/")  # in metrics.jsonl


class Progress:
    def __init__(self, state: Any, plain: bool) -> None:
        self._state = state
        self._start = (time.perf_counter(), state.global_step, state.num_input_tokens_seen)
        self._speed = ""
        self._bar = None
        if not plain and sys.stderr.isatty():
            columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TextColumn("{task.description}"))
            self._bar = progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
            self._task = self._bar.add_task("", total=state.max_steps, completed=state.global_step)
            self._bar.start()

    def advance(self, loss: float | None) -> None:
        state, (started, first_step, first_tokens) = self._state, self._start
        elapsed = time.perf_counter() - started
        left = elapsed / (state.global_step - first_step) * max(state.max_steps - state.global_step, 0)
        rate = (state.num_input_tokens_seen - first_tokens) / elapsed
        self._speed = f"{rate:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        if self._bar is not None:
            text = self._speed if loss is None else f"loss {loss:.4g}  {self._speed}"
            self._bar.update(self._task, completed=state.global_step, description=text)

    def log(self, metrics: dict[str, Any], step: int) -> None:
        speed = f"  {self._speed}" if "loss" in metrics and self._bar is None else ""
        show(f"step {step}/{self._state.max_steps}  {format_metrics(metrics)}{speed}", sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def format_metrics(metrics: dict[str, Any]) -> str:
    shown = (name for name in metrics if not any(part in name for part in _UNSHOWN + _DETAILS))
    return "  ".join(f"{name} {_short(metrics[name])}" for name in shown)


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
