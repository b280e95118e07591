"""`report_to`: the experiment trackers that also receive the metrics."""

import os
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from burnish.config.training import LoopConfig
from burnish.core.errors import InputError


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
    def __init__(self, args: LoopConfig, state: Any) -> None:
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
    def __init__(self, args: LoopConfig, state: Any) -> None:
        wandb = import_module("wandb")
        self._is_ours = wandb.run is None  # a run that the user started is the user's to finish
        project = os.environ.get("WANDB_PROJECT", args.project) if args.project == LoopConfig.project else args.project
        self._run = wandb.run or wandb.init(project=project, name=args.run_name, config=args.to_dict())
        self._run.define_metric("*", step_metric="train/global_step")

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self._run.log(_grouped(metrics) | {"train/global_step": step})

    def close(self) -> None:
        if self._is_ours:
            self._run.finish()


class Trackio:
    def __init__(self, args: LoopConfig, state: Any) -> None:
        self._trackio = import_module("trackio")
        self._trackio.init(project=args.project, name=args.run_name, config=args.to_dict(), resume="allow")

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self._trackio.log(_grouped(metrics), step=step)

    def close(self) -> None:
        self._trackio.finish()


TRACKERS: dict[str, Callable[[LoopConfig, Any], Any]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "trackio": Trackio,
}
