"""`Trainer`, the base of all trainers. It has the interface of transformers' `Trainer` and drives the training loop."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial, wraps
from os import PathLike, fspath
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerState
from transformers.trainer_utils import TrainOutput

from burnish.config.training import TrainingConfig
from burnish.data.loading import LoadedDataset, load_examples
from burnish.data.preprocessor import Preprocessor
from burnish.distributed import init_distributed, run_on_main
from burnish.models.adapters import AdapterSummary
from burnish.models.export import ExportError
from burnish.trainers import compat
from burnish.training import optimizer_state
from burnish.training.callbacks import Callback, CallbackHandler, format_metrics
from burnish.training.checkpointer import Checkpointable, Checkpointer
from burnish.training.hub import HubRepo, has_own_readme, write_model_card
from burnish.training.loop import TrainingLoop, evaluation_loop
from burnish.training.master_weights import MasterWeights
from burnish.training.optimizer import MixedPrecisionOptimizer, accumulate_gradients, check_custom_optimizer
from burnish.training.output_dir import OutputDir
from burnish.training.schedule import DataOrder
from burnish.utils import InputError, first_line, io, is_main_process, logger, verbosity
from burnish.utils.fingerprint import fingerprint
from burnish.utils.hardware import tuned_cpu_allocator
from burnish.utils.modules import eval_mode, preserve_modes
from burnish.utils.seeds import preserve_rng_state
from burnish.utils.terms import Round, TrainingMethod

Config = TypeVar("Config", bound=TrainingConfig)
Example = TypeVar("Example")
Batch = TypeVar("Batch")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., object])
Dataset = object  # a file, a folder, a Hub name, a `datasets` object or any iterable of rows
Callbacks = Iterable[Callback] | None
Optimizers = tuple[Optimizer | None, LRScheduler | None]
OptimizerClass = tuple[Callable[..., Optimizer], dict[str, Any]]
_FINAL_COMMIT = "End of training"
_RAW = "trained_weights.safetensors"


def scoped(method: Function) -> Function:
    """Apply `log_level`, and let a trainer change the random generators and the allocator, only during `method`."""

    @wraps(method)
    def wrapper(self: "Trainer", *args: object, **kwargs: object) -> object:
        device, tunes, self._has_begun = self.args.device, self.args.tune_cpu_allocator, True
        with verbosity(self.args.log_level), preserve_rng_state(device), tuned_cpu_allocator(device, tunes):
            return method(self, *args, **kwargs)

    return cast(Function, wrapper)


class Trainer(TrainingMethod[Example, Batch], Checkpointable, Generic[Config, Example, Batch]):
    """Sets up data, models and training, cheapest first. With `lazy=True`, the caller runs those three stages."""

    config_class: type[Config]
    _unsupported_overrides: ClassVar[str] = compat.TRAINER_METHODS

    model: Any = None
    processing_class: Any = None
    optimizer_cls_and_kwargs: OptimizerClass | None = None
    preprocessor: Preprocessor[Any]
    _weights: MasterWeights
    is_in_train = _has_begun = _is_set_up = False

    def __init__(
        self, model_name: str, args: Config | None, train_dataset: Dataset, eval_dataset: Dataset, callbacks: Callbacks,
        optimizers: Optimizers | None, lazy: bool,
    ) -> None:  # fmt: skip
        self._check_overrides()
        self._model_name, self._title = model_name, self.config_class.__name__.removesuffix("Config")
        if args is None:
            args = self.config_class(f"{Path(model_name).name or 'model'}-{self._title}")
        if not isinstance(args, self.config_class):
            actual = f"{type(args).__module__}.{type(args).__name__}"
            raise InputError(f"args must be a burnish.{self.config_class.__name__}, not a {actual}.")
        args.check()
        init_distributed(args.device, args.ddp_timeout)
        self.args, self.state = args, TrainerState()
        self.optimizer, self.lr_scheduler = optimizers or (None, None)
        if self.optimizer_cls_and_kwargs is not None and self.optimizer is not None:
            raise InputError("optimizers and optimizer_cls_and_kwargs both give an optimizer. Pass only one.")
        self.train_examples: Sequence[Example] = []
        self.eval_examples: dict[str, Sequence[Example]] = {}  # A single evaluation set has the name "".
        self.loaded_datasets: dict[str, LoadedDataset] = {}
        self._data_notes: dict[str, str] = {}  # for the model card
        self._train_dataset, self._eval_dataset, self._callbacks = train_dataset, eval_dataset, callbacks or ()
        self._output_dir = OutputDir(args, model_name)
        self._default_optimizer: Optimizer | None = None
        self._created: list[object] = []  # the optimizer and scheduler that the last run made for itself
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list), "eval": defaultdict(list)}
        if not lazy:
            self.setup_data()
            self.setup_models()
            self.setup_training()

    # Setting up

    def setup_data(self) -> None:
        """Load the tokenizer, and turn the datasets into examples."""
        raise NotImplementedError

    def setup_models(self, meta: bool = False) -> None:
        """Load the models and plan their memory. With `meta`, read their configs but no weights."""
        raise NotImplementedError

    @scoped
    def setup_training(self) -> None:
        """Make the master weights and the callbacks."""
        args = self.args
        best = (args.metric_for_best_model or "").removeprefix("eval_")
        if best and self.eval_examples and not best.startswith(tuple(self.eval_examples)):
            example = f"{next(iter(self.eval_examples))}_{best}"
            raise InputError(f"With several evaluation sets, metric_for_best_model names one, as in {example!r}.")
        self._weights = self._make_master_weights()
        if self.optimizer is not None or self.lr_scheduler is not None:
            check_custom_optimizer(self.optimizer, self.lr_scheduler, self._weights)
        self.callback_handler = CallbackHandler(args, self.state, self.model, self.processing_class)
        for callback in self._callbacks:
            self.add_callback(callback)
        self._is_set_up = True

    @cached_property
    def accelerator(self) -> compat.Accelerator:
        """What scripts and overrides use of accelerate's `Accelerator`."""
        return compat.Accelerator(self.args.device, self._backward)

    @property
    def train_dataset(self) -> Dataset:
        """The training data as it was given. Assigning to it replaces the examples."""
        return self._train_dataset

    @train_dataset.setter
    def train_dataset(self, dataset: Dataset) -> None:
        if self.is_in_train:
            raise InputError("train_dataset cannot change during train(). Stop the run, assign it, and train again.")
        if self._has_begun:
            self._check_ready()
            self._replace_train_dataset(dataset)
        self._train_dataset = dataset

    @property
    def eval_dataset(self) -> Dataset:
        """The evaluation data as it was given. Assigning to it replaces the examples."""
        return self._eval_dataset

    @eval_dataset.setter
    def eval_dataset(self, dataset: Dataset) -> None:
        if self._has_begun:
            self._check_ready()
            self.eval_examples = {} if dataset is None else self._load_eval_sets(dataset)
        self._eval_dataset = dataset

    # Training and evaluating

    @scoped
    def train(self, resume_from_checkpoint: bool | str | PathLike[str] | None = None) -> TrainOutput:
        """Train the model. `resume_from_checkpoint` is a checkpoint, or True for the newest one in `output_dir`."""
        self._check_ready()
        args, examples, handler = self.args, self.train_examples, self.callback_handler
        args.check()
        if not len(examples):
            raise InputError("There is nothing to train on: pass a train_dataset.")
        self._weights.check_trainable_unchanged()
        resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        resume = fspath(resume) if isinstance(resume, PathLike) else resume
        is_stream = any(dataset.is_stream for dataset in self.loaded_datasets.values())
        with ExitStack() as stack:
            order = DataOrder(examples, self.batch_schedule, args, is_stream)
            handler.restart(order.total_steps, order.steps_per_epoch)
            optimizer = self._make_optimizer(order.total_steps)
            stack.enter_context(optimizer.bind_to_masters())
            checkpointer = Checkpointer(self, order, optimizer, handler)
            resume = self._output_dir.is_torchrun_restart() or resume
            run_on_main(lambda: self._output_dir.check_can_save(self._export_settings))
            if checkpoint := run_on_main(lambda: stack.enter_context(self._output_dir.lock(resume))):
                checkpointer.resume(checkpoint)
            self._output_dir.begin_run(resume, self.state.global_step, self._title)
            stack.enter_context(self._weights.compute_precision())
            stack.enter_context(preserve_modes(self._weights.module))
            stack.enter_context(handler.training(optimizer.optimizer, optimizer.scheduler))
            stack.callback(setattr, self, "is_in_train", False)
            self.is_in_train = True
            metrics = TrainingLoop(self, order, optimizer, checkpointer, handler).run()
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    @compat.accept_ignore_keys
    @scoped
    def evaluate(self, eval_dataset: Dataset = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """Return and log the metrics on `eval_dataset`, by default the trainer's. A dict gives several named sets."""
        self._check_ready()
        eval_sets = self.eval_examples if eval_dataset is None else self._load_eval_sets(eval_dataset)
        if not eval_sets:
            raise InputError("There is nothing to evaluate on: pass an eval_dataset.")
        metrics: dict[str, float] = {}
        if self.is_in_train:  # As in transformers, callbacks then find the model in evaluation mode.
            self._weights.module.eval()
        with self._weights.compute_precision(), eval_mode(self._weights.module), torch.no_grad():
            for name, examples in eval_sets.items():
                started = time.perf_counter()
                results = self._evaluate_examples(examples) | self._pop_recorded_metrics("eval")
                runtime = time.perf_counter() - started
                results |= {"runtime": round(runtime, 4), "samples_per_second": round(len(examples) / runtime, 3)}
                prefix = f"{metric_key_prefix}_{name}" if name else metric_key_prefix
                metrics |= {f"{prefix}_{key}": value for key, value in results.items()}
        self.log(metrics)
        metrics["epoch"] = self.state.epoch or 0.0
        self.callback_handler.call_event("on_evaluate", metrics=metrics)
        return metrics

    @scoped
    def compute_gradients(self, examples: Sequence[Example]) -> tuple[float, dict[str, Tensor]]:
        """Return the loss of one step on `examples` and its fp32 gradients by name, with no dropout and no update."""
        weights = self._weights
        scale = 128.0 if weights.dtype == torch.float16 else 1.0
        with weights.compute_precision(), eval_mode(weights.module):
            step = next(iter(self.iter_steps(examples, Round(0))))
            loss = accumulate_gradients(self, weights, step, scale, lambda number: number)["loss"]
        shards = map(weights.as_shard, weights.masters, weights.gradients)
        gradients = {name: shard.full_tensor().div_(scale) for name, shard in zip(weights.masters, shards, strict=True)}
        weights.free_gradients()
        return loss, gradients

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        """Set `self.optimizer` if it is None, and return it. The trainer points it at the fp32 master weights."""
        if self.optimizer is None:
            model = self._weights.module if model is None else model
            decayed = set(self.get_decay_parameter_names(model))
            groups = optimizer_state.parameter_groups(model, decayed, self.args.weight_decay)
            if self.optimizer_cls_and_kwargs is not None:
                optimizer_class, options = self.optimizer_cls_and_kwargs
                self.optimizer = optimizer_class(groups, **options)
            else:
                self.optimizer = optimizer_state.default_optimizer(groups, self.args, self._weights.master_device)
                self._default_optimizer = self.optimizer
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        """Set `self.lr_scheduler` if it is None, and return it."""
        if self.lr_scheduler is None:
            optimizer = optimizer or self.optimizer or self.create_optimizer()
            self.lr_scheduler = optimizer_state.default_scheduler(optimizer, self.args, num_training_steps)
        return self.lr_scheduler

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        """Set both. An override of either may return its result or assign it."""
        self.optimizer = self.create_optimizer() or self.optimizer
        scheduler = self.create_scheduler(num_training_steps=num_training_steps, optimizer=self.optimizer)
        self.lr_scheduler = scheduler or self.lr_scheduler

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Return the names of the parameters that weight decay applies to: the matrices."""
        return [name for name, weight in model.named_parameters() if weight.ndim >= 2]

    def set_train_mode(self) -> None:
        # `disable_dropout` leaves the layers in evaluation mode, and overrides tell the two phases apart by the top.
        self._weights.module.train(not getattr(self.args, "disable_dropout", False)).training = True

    # Saving and logging

    def save_model(self, output_dir: str | PathLike[str] | None = None) -> None:
        """Write the model and its card, by default into `output_dir`. If it is sharded, all ranks must call this."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        if output_dir is None and is_main_process() and self._output_dir.holds_other_model():
            self._output_dir.check()
        keeps_readme = has_own_readme(folder)
        if keeps_readme:
            logger.info(f"{folder / 'README.md'} is not a card of burnish's, so it stays as it is.")
        write = partial(self._write_result, with_card=not keeps_readme)
        self._with_full_model(lambda: self._output_dir.save_result(folder, write))
        if self.args.push_to_hub and folder.resolve() == self._output_dir.path.resolve():
            self.push_to_hub()

    def push_to_hub(
        self, commit_message: str = _FINAL_COMMIT, token: str | None = None, revision: str | None = None, **card: Any
    ) -> str | None:
        """Upload the model and its card, and return the commit's URL. TRL's arguments for the card are not needed."""
        if unknown := card.keys() - {"blocking", "dataset_name", "model_name", "tags"}:
            raise InputError(f"push_to_hub has no argument {min(unknown)!r}.")

        def push() -> str:  # It uses a folder of its own, so that nothing else in `output_dir` is published.
            with io.report_write_errors(self.args.output_dir), io.staging_dir(self._output_dir.path / "hub") as folder:
                self._write_result(folder, with_card=True)
                return HubRepo(self.args, token, revision).push(folder, commit_message)

        return self._with_full_model(push)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Record metrics in `state.log_history`, `metrics.jsonl`, the terminal and the trackers."""
        self.callback_handler.log(logs | self._pop_recorded_metrics("train") if "loss" in logs else logs)

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        """Print metrics on one line."""
        logger.info(f"{split}: {format_metrics(metrics)}")

    def save_metrics(self, split: str, metrics: dict[str, float]) -> None:
        """Write metrics to `<split>_results.json`."""
        self._write_json(f"{split}_results.json", metrics)

    def save_state(self) -> None:
        """Write `state` to `trainer_state.json`."""
        self._write_json("trainer_state.json", vars(self.state))

    def is_world_process_zero(self) -> bool:
        """Return whether this is the main process."""
        return is_main_process()

    def add_callback(self, callback: Callback) -> None:
        """Add a `TrainerCallback`, given as an instance or a class."""
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Callback) -> None:
        """Remove one callback, or all callbacks of a class."""
        self.callback_handler.remove_callback(callback)

    def evaluation_digest(self) -> str:
        return fingerprint(self.eval_examples)

    def num_corrected_rows(self, training: bool) -> int:
        datasets = self.loaded_datasets  # Evaluation rows may be held out of the training data.
        return sum(data.stats.corrected for role, data in datasets.items() if not training or role == "train_dataset")

    # Internals

    def _make_master_weights(self) -> MasterWeights:
        raise NotImplementedError

    def _replace_train_dataset(self, dataset: Dataset) -> None:
        raise InputError(f"{type(self).__name__} initializes its weights from its data, so make a new trainer.")

    def _backward(self, loss: Tensor) -> None:
        raise InputError("accelerator.backward works only inside training_step.")

    def _check_overrides(self) -> None:
        compat.check_overrides(self, self._unsupported_overrides.split())

    def _check_ready(self) -> None:
        if not self._is_set_up:
            raise InputError("A lazy trainer first needs setup_data(), setup_models() and setup_training().")
        self._check_overrides()  # Methods may have been assigned since the trainer was made.

    @scoped
    def _load_dataset(self, dataset: Dataset, role: str, training: bool) -> Sequence[Example]:
        loaded = load_examples(dataset, role, self.preprocessor, training)
        if self._is_set_up:
            self._check_dataset(loaded)
        self.loaded_datasets[role], self._data_notes[role] = loaded, loaded.note
        return loaded.items

    def _check_dataset(self, dataset: LoadedDataset) -> None:
        """Refuse rows that the models cannot take."""

    def _load_eval_sets(self, dataset: Dataset) -> dict[str, Sequence[Example]]:
        if not isinstance(dataset, Mapping):
            return {"": self._load_dataset(dataset, "eval_dataset", False)}
        return {name: self._load_dataset(rows, f"eval_dataset[{name!r}]", False) for name, rows in dataset.items()}

    def _evaluate_examples(self, examples: Sequence[Example]) -> dict[str, float]:
        return evaluation_loop(self, examples, self.args.seed, self._weights)

    def _pop_recorded_metrics(self, mode: str) -> dict[str, float]:
        """Return the means of what an override appended to `self._metrics[mode]`, as TRL's trainers do."""
        means = {name: fmean(values) for name, values in self._metrics[mode].items() if values}
        self._metrics[mode].clear()
        return means

    def _make_optimizer(self, total_steps: int) -> MixedPrecisionOptimizer:
        # Every run starts afresh, unless the user supplied the optimizer or the scheduler.
        self.optimizer = None if self.optimizer in self._created else self.optimizer
        self.lr_scheduler = None if self.lr_scheduler in self._created else self.lr_scheduler
        supplied = (self.optimizer, self.lr_scheduler)
        self._created, self._default_optimizer = [], self._default_optimizer if self.optimizer else None
        self.create_optimizer_and_scheduler(num_training_steps=total_steps)
        self._created = [made for made in (self.optimizer, self.lr_scheduler) if made not in supplied]
        is_custom = self.optimizer is not self._default_optimizer
        check_custom_optimizer(self.optimizer, self.lr_scheduler, self._weights)
        if self.optimizer is None or self.lr_scheduler is None:
            raise InputError("create_scheduler must return a scheduler, or set self.lr_scheduler.")
        return MixedPrecisionOptimizer(self.optimizer, self.lr_scheduler, self._weights, self.args, is_custom)

    def _write_result(self, folder: Path, with_card: bool) -> None:
        """Export the model and check it. If that fails, the folder also gets the trained weights as they are."""
        trained = {name: weight for name, weight in self._weights.module.named_parameters() if weight.requires_grad}
        try:
            for name, weight in trained.items():
                if not weight.isfinite().all():
                    raise ExportError(f"The model cannot be saved, because {name} is not finite.")
            self.export(folder)
            self._check_export(folder)
        except Exception as error:  # The libraries can refuse a model in any way.
            if io.is_write_error(error):
                raise
            save_file({name: weight.detach().cpu().contiguous() for name, weight in trained.items()}, folder / _RAW)
            if isinstance(error, ExportError):
                raise
            raise ExportError(f"The model cannot be saved: {first_line(error).rstrip('.')}.") from error
        if with_card:
            history, notes = self.state.log_history, self._data_notes
            write_model_card(folder, self._title, self._model_name, self.args, notes, history, self._adapter())

    def _adapter(self) -> AdapterSummary | None:
        """Describe the adapter that is trained, if there is one."""
        return None

    def _export_settings(self, folder: Path) -> None:
        """Write at least those files of an export that hold no weights."""
        self.export(folder)

    def _check_export(self, folder: Path) -> None:
        """Raise an `ExportError` unless the folder opens as what was trained."""

    @scoped
    def _with_full_model(self, action: Callable[[], Result]) -> Result | None:
        with self._weights.full_precision():
            if self._weights.mesh.devices is not None:
                return run_on_main(action)
            return action() if is_main_process() else None  # Scripts often save on the main process alone.

    def _write_json(self, name: str, values: Mapping[str, object]) -> None:
        if is_main_process():
            self._output_dir.path.mkdir(parents=True, exist_ok=True)
            text = json.dumps(values, indent=2, default=str)
            (self._output_dir.path / name).write_text(text + "\n", encoding="utf-8")
