"""What watches a run: `TrainerCallback`s and `metrics.jsonl`."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerControl, TrainerState

from burnish.config.training import TrainingConfig
from burnish.distributed import world_group
from burnish.distributed.failures import check_ranks
from burnish.training.flow import to_steps
from burnish.training.progress import ProgressDisplay, RichProgressCallback
from burnish.training.trackers import Trackers
from burnish.utils import InputError, io, is_main_process, process_info

Callback: TypeAlias = TrainerCallback | type[TrainerCallback]
_CONTROL_FLAGS = ("should_log", "should_evaluate", "should_save", "should_training_stop")
_SAVED_STATE = ["global_step", "epoch", "num_input_tokens_seen", "log_history"]
_SAVED_STATE += ["best_metric", "best_global_step", "best_model_checkpoint"]
Logs = dict[str, float]


class CallbackHandler:
    """Calls the callbacks as transformers' class of this name does, and sends logs to their destinations."""

    def __init__(self, args: TrainingConfig, state: TrainerState, model: nn.Module | None, tokenizer: object) -> None:
        self.args, self.state = args, state
        self.callbacks: list[TrainerCallback] = []
        self.context = dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader"))
        self.context |= {"model": model, "processing_class": tokenizer}
        self._trackers = Trackers(args, state, self.context)
        self._metrics_file: MetricsFile | None = None
        self._progress: ProgressDisplay | None = None
        self._destinations: list[Callable[[Logs], object]] = []
        self.control = TrainerControl()
        self._reset(TrainerState())

    def add_callback(self, callback: Callback) -> None:
        """Add a callback, given as an instance or a class."""
        callback = callback() if isinstance(callback, type) else callback
        if not isinstance(callback, TrainerCallback):
            raise InputError(f"A callback must be a transformers.TrainerCallback, not {type(callback).__name__}.")
        self.callbacks.append(callback)

    def remove_callback(self, callback: Callback) -> None:
        """Remove one instance, or all instances of a class."""
        self.callbacks = [kept for kept in self.callbacks if kept is not callback and callback not in type(kept).mro()]

    def pop_callback(self, callback: Callback) -> TrainerCallback | None:
        """Remove and return one instance, or the first instance of a class."""
        found = next((kept for kept in self.callbacks if kept is callback or callback in type(kept).mro()), None)
        self.callbacks = [kept for kept in self.callbacks if kept is not found]
        return found

    def is_handled(self, event: str) -> bool:
        """Return whether any callback has its own method for `event`."""
        methods = (getattr(callback, event) for callback in self.callbacks)
        return any(getattr(method, "__func__", None) is not getattr(TrainerCallback, event) for method in methods)

    def call_event(self, event: str, **values: object) -> None:
        """Call the method `event` of every callback."""
        if hasattr(TrainerCallback, event):  # An older transformers lacks some events.
            for callback in self.callbacks:
                control = getattr(callback, event)(self.args, self.state, self.control, **self.context | values)
                if control is not None and control is not self.control:
                    vars(self.control).update(vars(control))
        self._trackers.notify(event, **values)

    if not TYPE_CHECKING:  # With it, a type checker would accept any attribute.

        def __getattr__(self, name: str) -> object:
            """Overrides call events as in transformers, with `on_log(args, state, control, logs)` and the like."""
            if not (name.startswith("on_") and hasattr(TrainerCallback, name)):
                return object.__getattribute__(self, name)

            def call(args: object, state: object, control: object, *given: object, **values: object) -> TrainerControl:
                key = "logs" if name == "on_log" else "metrics"
                self.call_event(name, **dict(zip([key], given, strict=False)), **values)
                return self.control

            return call

    def sync_control(self) -> TrainerControl:
        """Set every flag that a timer or a callback has set on any rank, and return the control."""
        check_ranks()
        flags = world_group().all_reduce_max(*(getattr(self.control, name) for name in _CONTROL_FLAGS))
        vars(self.control).update(zip(_CONTROL_FLAGS, map(bool, flags), strict=True))
        return self.control

    def restart(self, total_steps: int, steps_per_epoch: int) -> None:
        """Reset the state and the control for a new run."""
        unset = dict.fromkeys(("logging_steps", "eval_steps"), self.args.logging_steps) | {"save_steps": total_steps}
        intervals = {name: getattr(self.args, name) or default for name, default in unset.items()}
        steps = {name: to_steps(interval, total_steps) for name, interval in intervals.items()}
        epochs = math.ceil(total_steps / steps_per_epoch)
        self._reset(TrainerState(epoch=0.0, max_steps=total_steps, num_train_epochs=epochs, **steps))

    @contextmanager
    def training(self, optimizer: Optimizer, scheduler: LRScheduler) -> Iterator[None]:
        """Keep the progress display and the trackers open inside the block."""
        args, state = self.args, self.state
        with ExitStack() as stack:
            try:
                self.context.update(optimizer=optimizer, lr_scheduler=scheduler)
                if is_main_process():
                    # The file outlives the block, because an evaluation after training still belongs in it.
                    self._metrics_file = MetricsFile(Path(args.output_dir), state.log_history)
                    stack.enter_context(self._trackers.open())
                    displays = [callback for callback in self.callbacks if isinstance(callback, RichProgressCallback)]
                    for display in displays:  # It takes the bar's place, and must also end if the run fails.
                        stack.callback(display.close)
                    self._progress = ProgressDisplay(state, bool(args.disable_tqdm or displays), stack)
                    self._destinations = [self._trackers.log, self._progress.log]
                yield
            finally:
                self._destinations, self._progress = [], None

    def show_progress(self, loss: float | None) -> None:
        """Show that a step has ended."""
        if self._progress is not None:
            self._progress.advance(loss)

    def log(self, metrics: Logs) -> None:
        """Record metrics for the current step. What callbacks add or change is recorded too, and put into `metrics`."""
        logs = metrics | {"epoch": self.state.epoch or 0.0}
        entry = logs | {"step": self.state.global_step}
        self.state.log_history.append(entry)
        seen = dict(logs)
        try:
            self.call_event("on_log", logs=seen)
        finally:
            added = {name: _as_json_value(value) for name, value in seen.items() if value is not logs.get(name)}
            for record in (metrics, logs, entry):
                record.update(added)
            entry["step"] = self.state.global_step
            if self._metrics_file is not None:
                self._metrics_file.log(logs, self.state.global_step)
            for destination in self._destinations:
                destination(logs)

    def state_dict(self) -> dict[str, object]:
        """Return the entries of `checkpoint.json` for the state and for callbacks such as early stopping."""
        stateful = (callback for callback in self.callbacks if isinstance(callback, ExportableState))
        states = {type(callback).__name__: callback.state()["attributes"] for callback in stateful}
        pending = {"should_evaluate": True} if self.control.should_evaluate else {}  # An error came before it.
        return {"state": {name: getattr(self.state, name) for name in _SAVED_STATE}, "callbacks": states, **pending}

    def load_state_dict(self, record: Mapping[str, Any]) -> None:
        """Restore those entries."""
        vars(self.state).update(record["state"])
        is_wanted = self.args.eval_strategy != "no" or self.args.always_evaluates
        self.control.should_evaluate = is_wanted and record.get("should_evaluate", False)
        for callback in self.callbacks:
            vars(callback).update(record["callbacks"].get(type(callback).__name__, {}))

    def _reset(self, state: TrainerState) -> None:
        """The state and the control stay the same objects, because reward functions and the trainer hold them."""
        state.is_world_process_zero, state.is_local_process_zero = is_main_process(), process_info().local_rank == 0
        vars(self.state).update(vars(state))
        vars(self.control).update(vars(TrainerControl()))


class MetricsFile:
    """`metrics.jsonl`: one line for every logged step, with its training and evaluation metrics together."""

    def __init__(self, folder: Path, history: Iterable[Logs]) -> None:
        self._path = folder / "metrics.jsonl"
        self._last_line: dict[str, float | None] = {}
        self._last_line_start = self._end = 0
        # The file is rebuilt from the history, so that a resumed run has no step twice.
        with io.report_write_errors(str(self._path)):
            self._path.write_bytes(b"")
        for entry in history:
            self.log(entry, entry["step"])

    def log(self, logs: Logs, step: float) -> None:
        """Add metrics to the line of `step`."""
        if self._last_line.get("step") != step:
            self._last_line, self._last_line_start = {"step": step}, self._end
        for name, value in logs.items():  # JSON has no NaN.
            self._last_line[name] = None if isinstance(value, float) and not math.isfinite(value) else value
        self._last_line.pop("step_time", None)  # Programs that compare two runs' files would take it for a result.
        with io.report_write_errors(str(self._path), "Earlier checkpoints are intact."), self._path.open("r+b") as file:
            file.seek(self._last_line_start)
            file.write(json.dumps(self._last_line, default=str).encode() + b"\n")
            self._end = file.truncate()


def _as_json_value(value: object) -> Any:
    """Return a callback's value in a form that a checkpoint's JSON can hold."""
    return json.loads(
        json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    )
