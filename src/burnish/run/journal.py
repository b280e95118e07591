"""Where a run's news goes: its state, `metrics.jsonl`, the terminal, trackers and callbacks."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from transformers.trainer_callback import TrainerControl, TrainerState

from burnish.config.training import LoopConfig
from burnish.core.process import is_first, place
from burnish.parallel.world import everyone
from burnish.run.callbacks import Callbacks
from burnish.run.metrics import MetricsFile
from burnish.run.progress import Progress
from burnish.run.trackers import TRACKERS, Sink, check_installed

_FLAGS = ("should_log", "should_evaluate", "should_save", "should_training_stop")
_SAVED_STATE = (
    "global_step",
    "epoch",
    "num_input_tokens_seen",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


class Journal:
    def __init__(self, args: LoopConfig, state: Any, callbacks: Callbacks) -> None:
        check_installed(args.report_to)
        self._args, self.state, self.callbacks = args, state, callbacks
        self._sinks: list[Sink] = []
        self._progress: Progress | None = None
        self._note_rank()

    @property
    def control(self) -> Any:
        return self.callbacks.control

    def agreed_control(self) -> Any:
        """With each flag that a clock or a callback has set on any rank."""
        flags = everyone().highest(*(getattr(self.control, name) for name in _FLAGS))
        vars(self.control).update(zip(_FLAGS, map(bool, flags), strict=True))
        return self.control

    def restart(self, total_steps: int, steps_per_epoch: int) -> None:
        epochs = math.ceil(total_steps / steps_per_epoch)
        vars(self.state).update(vars(TrainerState(epoch=0.0, max_steps=total_steps, num_train_epochs=epochs)))
        self.callbacks.control = TrainerControl()
        self._note_rank()

    @contextmanager
    def open(self, optimizer: Any) -> Iterator[None]:
        """For the length of the training."""
        args, state = self._args, self.state
        with ExitStack() as stack:
            try:
                self.callbacks.context["optimizer"] = optimizer
                if is_first():
                    self._sinks = [MetricsFile(Path(args.output_dir), state.log_history)]
                    trackers = (closing(TRACKERS[name](args, state)) for name in args.report_to)
                    self._sinks += map(stack.enter_context, trackers)
                    self._progress = stack.enter_context(closing(Progress(state, plain=bool(args.disable_tqdm))))
                    self._sinks.append(self._progress)
                yield
            finally:
                # An evaluation after training still belongs in the run's file.
                self._sinks, self._progress, self.callbacks.context["optimizer"] = self._sinks[:1], None, None

    def emit(self, event: str, **values: Any) -> None:
        self.callbacks.emit(event, self._args, self.state, **values)

    def advance(self, loss: float | None) -> None:
        if self._progress is not None:
            self._progress.advance(loss)

    def log(self, metrics: dict[str, Any]) -> None:
        state = self.state
        logs = metrics | {"epoch": state.epoch or 0.0}
        state.log_history.append(logs | {"step": state.global_step})
        for sink in self._sinks:
            sink.log(logs, state.global_step)
        self.emit("on_log", logs=logs)

    def saved(self) -> dict[str, Any]:
        return {
            "state": {name: getattr(self.state, name) for name in _SAVED_STATE},
            "callbacks": self.callbacks.saved(),
        }

    def restore(self, record: dict[str, Any]) -> None:
        vars(self.state).update(record["state"])
        self.callbacks.restore(record["callbacks"])

    def _note_rank(self) -> None:
        self.state.is_world_process_zero, self.state.is_local_process_zero = is_first(), place().local_rank == 0
