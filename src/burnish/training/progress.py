"""A run's progress in the terminal."""

import sys
import time
from collections.abc import Mapping, Sized
from contextlib import ExitStack, suppress
from datetime import timedelta

from rich import progress
from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text
from transformers.trainer_callback import TrainerCallback, TrainerControl, TrainerState

from burnish.utils import escape_control_chars, show

# Metrics whose names contain one of these are left out of the terminal's line. `metrics.jsonl` has them all.
_HIDDEN_COSTS = ("num_tokens", "runtime", "per_second", "memory_gb", "step_time", "total_flos", "profiling/")
_HIDDEN_DETAILS = ("completions/", "clip_ratio", "logits/", "logps/", "/std", "sampling/")


class ProgressDisplay:
    """A progress bar in a terminal, and plain lines anywhere else. It ends when `stack` closes."""

    def __init__(self, state: TrainerState, disable_bar: bool, stack: ExitStack) -> None:
        self._state = state
        self._start = (time.perf_counter(), state.global_step, state.num_input_tokens_seen)
        self._speed = ""
        self._bar = None
        if not disable_bar and sys.stderr.isatty():
            columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TextColumn("{task.description}"))
            self._bar = progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
            self._task = self._bar.add_task("", total=state.max_steps, completed=state.global_step)
            stack.enter_context(self._bar)

    def advance(self, loss: float | None) -> None:
        """Show that a step has ended."""
        state = self._state
        started, first_step, first_tokens = self._start
        elapsed = time.perf_counter() - started
        remaining = elapsed / (state.global_step - first_step) * max(state.max_steps - state.global_step, 0)
        throughput = (state.num_input_tokens_seen - first_tokens) / elapsed
        self._speed = f"{throughput:,.0f} tokens/s  {timedelta(seconds=round(remaining))} left"
        if self._bar is not None:
            text = self._speed if loss is None else f"loss {loss:.4g}  {self._speed}"
            self._bar.update(self._task, completed=state.global_step, description=text)

    def log(self, logs: Mapping[str, float]) -> None:
        """Print one line of metrics."""
        speed = f"  {self._speed}" if "loss" in logs and self._bar is None else ""
        show(f"step {self._state.global_step}/{self._state.max_steps}  {format_metrics(logs)}{speed}", sys.stderr)


def format_metrics(metrics: Mapping[str, object]) -> str:
    """Return the main metrics as one line."""
    hidden = _HIDDEN_COSTS + _HIDDEN_DETAILS
    shown = ((name, value) for name, value in metrics.items() if not any(part in name for part in hidden))
    return "  ".join(_format_metric(*item) for item in shown)


class RichProgressCallback(TrainerCallback):
    """Shows bars for training and evaluation, and below them the latest value of every metric."""

    _live: Live | None = None  # Only the main process has one, and only in a run.

    def on_train_begin(self, args: object, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if state.is_world_process_zero:
            self._bars = progress.Progress()
            self._metrics: dict[str, object] = {}
            self._training = self._bars.add_task("Training", total=state.max_steps, completed=state.global_step)
            self._evaluation = self._bars.add_task("Evaluation", visible=False)
            self._live = Live(console=Console(stderr=True), get_renderable=self._render, refresh_per_second=2)
            self._live.start()

    def on_step_end(self, args: object, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if self._live is not None:
            self._bars.update(self._training, completed=state.global_step)

    def on_prediction_step(self, args: object, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if self._live is not None and isinstance(loader := kwargs.get("eval_dataloader"), Sized):
            with suppress(TypeError):  # The loader of a stream has no length.
                self._bars.update(self._evaluation, total=len(loader), advance=1, visible=True)

    def on_evaluate(self, args: object, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if self._live is not None:
            self._bars.reset(self._evaluation, visible=False)

    def on_predict(self, args: object, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self.on_evaluate(args, state, control)

    def on_log(self, args: object, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if self._live is not None and isinstance(logs := kwargs["logs"], Mapping):
            self._metrics = {**self._metrics, **logs}  # Another thread is drawing the old one.

    def on_train_end(self, args: object, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self.close()

    def close(self) -> None:
        """End the display."""
        if self._live is not None:
            self._live.stop()
            self._live.console.line(not self._live.console.is_terminal)  # Only in a terminal does rich end the line.
            self._live = None

    def _render(self) -> Group:
        cells = (Text(escape_control_chars(_format_metric(*item))) for item in self._metrics.items())
        return Group(self._bars, Columns(cells, padding=(0, 3)))


def _format_metric(name: str, value: object) -> str:
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
