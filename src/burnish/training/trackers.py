"""The experiment trackers of `report_to`, through transformers' callbacks for them."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from torch import nn
from transformers.trainer_callback import TrainerControl, TrainerState

from burnish.config.settings import user_path
from burnish.config.training import TrainingConfig
from burnish.utils import require_package


def check_trackers(args: TrainingConfig) -> None:
    """Raise unless every tracker is installed."""
    for name in args.report_to:
        require_package(name, f"report_to={name!r}")


def open_tracker(
    name: str, args: TrainingConfig, state: TrainerState, model: nn.Module | None, stack: ExitStack
) -> Callable[[dict[str, float]], object]:
    """Start transformers' callback for a tracker until `stack` closes, and return the function that logs to it."""
    from transformers.integrations import get_reporting_integration_callbacks

    package, control = require_package(name, f"report_to={name!r}"), TrainerControl()
    options = {}
    if name == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what was logged after the checkpoint from which this run resumes.
        folder = user_path(Path(args.output_dir, "runs", args.run_name or ""), "The folder for run_name")
        options["tb_writer"] = stack.enter_context(SummaryWriter(folder, purge_step=state.global_step + 1))
    elif name == "trackio":
        stack.callback(package.finish)
    elif package.run is None:  # wandb's callback would ignore `project` and leave the run open.
        is_default = args.project == TrainingConfig.project
        project = os.environ.get("WANDB_PROJECT", args.project) if is_default else args.project
        stack.callback(package.init(project=project, name=args.run_name).finish)
    callback = get_reporting_integration_callbacks([name])[0](**options)
    callback.on_train_begin(args, state, control, model=model)
    return lambda logs: callback.on_log(args, state, control, model=model, logs=logs)
