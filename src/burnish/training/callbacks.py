"""Calling transformers' `TrainerCallback`s."""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, Protocol, Self

from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerControl, TrainerState

from burnish.config.training import TrainingConfig
from burnish.distributed.world import world_group
from burnish.training.metrics import MetricsFile
from burnish.training.progress import Progress
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger
from burnish.utils.process import is_main_process, process_info

logger = get_logger(__name__)


class Callbacks:
    def __init__(self, callbacks: Iterable[Any] | None, **context: Any) -> None:
        self.all: list[Any] = []
        self.control = TrainerControl()
        self.context = dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")) | context
        for callback in callbacks or ():
            self.add(callback)

    def add(self, callback: Any) -> None:
        callback = callback() if isinstance(callback, type) else callback
        if not isinstance(callback, TrainerCallback):
            raise InputError(f"A callback must be a transformers.TrainerCallback, not {type(callback).__name__}.")
        self.all.append(callback)

    def remove(self, callback: Any) -> None:
        is_kind = isinstance(callback, type)
        self.all = [each for each in self.all if not (isinstance(each, callback) if is_kind else each is callback)]

    def emit(self, event: str, args: Any, state: Any, **values: Any) -> None:
        for callback in self.all:
            control = getattr(callback, event)(args, state, self.control, **self.context, **values)
            if control is not None and control is not self.control:
                vars(self.control).update(vars(control))

    def saved(self) -> dict[str, dict[str, Any]]:
        """What callbacks such as early stopping have counted."""
        stateful = (each for each in self.all if isinstance(each, ExportableState))
        return {type(each).__name__: each.state()["attributes"] for each in stateful}

    def restore(self, saved: dict[str, dict[str, Any]]) -> None:
        for callback in self.all:
            vars(callback).update(saved.get(type(callback).__name__, {}))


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
    def __init__(self, args: TrainingConfig, state: Any, callbacks: Callbacks) -> None:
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
        flags = world_group().all_reduce_max(*(getattr(self.control, name) for name in _FLAGS))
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
                if is_main_process():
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
        self.state.is_world_process_zero, self.state.is_local_process_zero = (
            is_main_process(),
            process_info().local_rank == 0,
        )


class Sink(Protocol):
    def log(self, metrics: dict[str, Any], step: int) -> None: ...


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise InputError(f"report_to names {name}, which is not installed. Run `pip install {name}`.")


def _grouped(metrics: dict[str, Any]) -> dict[str, Any]:
    """Named as transformers names them, so that runs of both share a chart."""
    return {
        f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}": value
        for name, value in metrics.items()
        if isinstance(value, int | float)
    }


class TensorBoard:
    def __init__(self, args: TrainingConfig, state: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = Path(args.output_dir, "runs", args.run_name or "")
        # Hides what was logged after the step that this run starts from.
        self._writer = SummaryWriter(str(folder), purge_step=state.global_step + 1)

    def log(self, metrics: dict[str, Any], step: int) -> None:
        for name, value in _grouped(metrics).items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, args: TrainingConfig, state: Any) -> None:
        wandb = import_module("wandb")
        self._is_ours = wandb.run is None  # a run that the user started is the user's to finish
        project = (
            os.environ.get("WANDB_PROJECT", args.project) if args.project == TrainingConfig.project else args.project
        )
        self._run = wandb.run or wandb.init(project=project, name=args.run_name, config=args.to_dict())
        self._run.define_metric("*", step_metric="train/global_step")

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self._run.log(_grouped(metrics) | {"train/global_step": step})

    def close(self) -> None:
        if self._is_ours:
            self._run.finish()


class Trackio:
    def __init__(self, args: TrainingConfig, state: Any) -> None:
        self._trackio = import_module("trackio")
        self._trackio.init(project=args.project, name=args.run_name, config=args.to_dict(), resume="allow")

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self._trackio.log(_grouped(metrics), step=step)

    def close(self) -> None:
        self._trackio.finish()


TRACKERS: dict[str, Callable[[TrainingConfig, Any], Any]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "trackio": Trackio,
}


_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def is_made(self) -> bool:
        """Whether any rank has had a signal."""
        (number,) = world_group().all_reduce_max(self.signal or 0)
        if number:
            self.signal = number
        return bool(number)

    def leave(self, message: str) -> NoReturn:
        """End as the signal would have, so that no script takes the model for finished."""
        assert self.signal is not None
        logger.info(message)
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal is not None:
            raise KeyboardInterrupt
        self.signal = number
        # `print` cannot be entered again from a handler.
        if is_main_process():
            os.write(2, b"\nburnish: Finishing this round and saving. Ctrl-C now stops without a checkpoint.\n")
