"""The experiment trackers of `report_to`, through transformers' callbacks for them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from transformers.trainer_callback import TrainerCallback, TrainerControl, TrainerState

from burnish.config.settings import user_path
from burnish.config.training import TrainingConfig
from burnish.utils import InputError, first_line, logger, require_package

# The module and the package of each tracker that is not named after them.
_PACKAGES = {"azure_ml": ("azureml.core", "azureml-sdk"), "flyte": ("flytekit", "flytekit")}
_PASSED_EVENTS = ("on_step_end", "on_evaluate", "on_predict", "on_save", "on_train_end")


def check_trackers(args: TrainingConfig) -> list[str]:
    """Return the names of the run's trackers, or raise if one of them cannot work."""
    names = list(args.report_to)
    if "all" in names:
        from transformers.integrations import get_available_reporting_integrations

        names = [name for name in names if name != "all"] + get_available_reporting_integrations()
    for name in names:
        if name != "kubeflow":  # It needs only the variables of its job.
            module, package = _PACKAGES.get(name, (name, name))
            require_package(module, f"report_to={name!r}", package)
    if "dvclive" in names and os.environ.get("HF_DVCLIVE_LOG_MODEL", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise InputError("HF_DVCLIVE_LOG_MODEL=true saves through transformers' Trainer. Set it to all, or unset it.")
    return list(dict.fromkeys(names))


class Trackers:
    """A run's trackers. They are open during `train()`, on the main process, and cannot steer the run."""

    def __init__(self, args: TrainingConfig, state: TrainerState, context: Mapping[str, object]) -> None:
        self._args, self._state, self._context = args, state, context
        self._names = check_trackers(args)
        self._callbacks: dict[str, TrainerCallback] = {}
        self._is_open = False

    @contextmanager
    def open(self) -> Iterator[None]:
        """Start the trackers, and close what they have opened when the block ends."""
        with ExitStack() as stack:
            self._callbacks = {}
            for name in self._names:
                self._callbacks[name] = self._create(name, stack)
                self._call(name, "on_init_end")
                self._call(name, "on_train_begin")
            stack.callback(setattr, self, "_is_open", False)
            self._is_open = True
            yield

    def log(self, logs: Mapping[str, float]) -> None:
        """Send metrics to every tracker."""
        for name in self._callbacks:
            self._call(name, "on_log", logs=logs)

    def notify(self, event: str, **values: object) -> None:
        """Pass on an event of the run."""
        for name in self._callbacks:
            if event == "on_push_begin":  # trackio would publish local logs unasked, in a Space that it names itself.
                is_wanted = name == "trackio" and bool(self._args.trackio_static_space_id)
            else:  # All that wandb does at the end is to save the model through transformers' Trainer.
                is_wanted = self._is_open and event in _PASSED_EVENTS and (name, event) != ("wandb", "on_train_end")
            if is_wanted:
                self._call(name, event, **values)

    def _call(self, name: str, event: str, **values: object) -> None:
        getattr(self._callbacks[name], event)(self._args, self._state, TrainerControl(), **self._context, **values)

    def _create(self, name: str, stack: ExitStack) -> TrainerCallback:
        from transformers.integrations import get_reporting_integration_callbacks

        args = self._args
        try:
            callback = get_reporting_integration_callbacks([name])[0]()
        except (RuntimeError, ImportError, ValueError) as error:
            raise InputError(f"report_to={name!r} cannot start: {first_line(error)}") from error
        if name == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            folder = os.environ.get("TENSORBOARD_LOGGING_DIR") or Path(args.output_dir, "runs", args.run_name or "")
            folder = user_path(folder, "The folder for run_name")
            # purge_step hides what was logged after the checkpoint from which this run resumes.
            callback.tb_writer = stack.enter_context(SummaryWriter(folder, purge_step=self._state.global_step + 1))
        elif name == "wandb":
            _start_wandb(args, stack)
        elif name in ("mlflow", "dagshub", "trackio"):
            stack.enter_context(_ending_failed_run("trackio" if name == "trackio" else "mlflow"))
        return callback


def _start_wandb(args: TrainingConfig, stack: ExitStack) -> None:
    """wandb's callback would ignore `project` and leave the run open."""
    wandb = require_package("wandb", "report_to='wandb'")
    if os.environ.get("WANDB_LOG_MODEL") == "end":
        logger.warning("WANDB_LOG_MODEL=end uploads no trained model here. Set it to checkpoint.")
    if wandb.run is None:
        is_default = args.project == TrainingConfig.project
        project = os.environ.get("WANDB_PROJECT", args.project) if is_default else args.project
        stack.callback(wandb.init(project=project, name=args.run_name).finish)


@contextmanager
def _ending_failed_run(name: str) -> Iterator[None]:
    """The callbacks of MLflow and trackio end only a run that succeeds. One that the user began stays open."""
    package = require_package(name, f"report_to={name!r}")
    users_run = package.active_run() if name == "mlflow" else None
    try:
        yield
    except BaseException:
        with suppress(Exception):  # It must not hide the run's own error.
            if name == "trackio":
                package.finish()
            elif package.active_run() is not users_run:
                package.end_run("FAILED")
        raise
