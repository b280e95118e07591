"""`Trainer`, the base of all trainers. It has the interface of transformers' `Trainer` and drives the training loop."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import TrainOutput

from burnish.config.language_model import LanguageModelConfig
from burnish.config.launcher import follow_launcher
from burnish.config.training import TrainingConfig
from burnish.data.loading import LoadedDataset, load_examples
from burnish.data.preprocessor import Preprocessor
from burnish.data.streams import WINDOW, ExampleStream
from burnish.distributed import init_distributed, run_on_main, world_group
from burnish.trainers import compat, members
from burnish.trainers.accelerator import Accelerator
from burnish.trainers.arguments import as_config
from burnish.trainers.optimizers import OptimizerClass as OptimizerClass
from burnish.trainers.optimizers import OptimizerMixin
from burnish.trainers.optimizers import Optimizers as Optimizers
from burnish.trainers.saving import SavingMixin
from burnish.trainers.scope import scoped
from burnish.trainers.status import StatusMixin
from burnish.training.callbacks import Callback, CallbackHandler
from burnish.training.checkpoint import may_resume_without_stream
from burnish.training.checkpointer import Checkpointer
from burnish.training.data_order import DataOrder
from burnish.training.hub import HubRepo
from burnish.training.loop import Progress, TrainingLoop, evaluation_loop
from burnish.training.master_weights import MasterWeights
from burnish.training.optimizer import accumulate_gradients
from burnish.training.optimizer_setup import check_custom_optimizer
from burnish.training.output_dir import OutputDir
from burnish.training.progress import format_metrics
from burnish.training.stream_order import StreamOrder
from burnish.training.trackers import check_trackers
from burnish.utils import InputError, logger
from burnish.utils.fingerprint import fingerprint
from burnish.utils.modules import eval_mode, preserve_modes
from burnish.utils.terms import Round, TrainingMethod
from burnish.utils.tf32 import allow_tf32

Config = TypeVar("Config", bound=TrainingConfig)
Example = TypeVar("Example")
Batch = TypeVar("Batch")
Dataset = object  # a file, a folder, a Hub name, a `datasets` object or any iterable of rows
Callbacks = Iterable[Callback] | None


class Trainer(
    TrainingMethod[Example, Batch], OptimizerMixin, SavingMixin, StatusMixin, Generic[Config, Example, Batch]
):
    """The base of all trainers, with the interface of transformers' `Trainer`.

    The constructor sets up the data, the models and the training, in that order, so that a mistake shows early. With
    `lazy=True`, the caller runs those three stages.
    """

    config_class: type[Config]
    args: Config
    _unsupported_overrides: ClassVar[str] = compat.TRAINER_METHODS

    model: Any = None
    processing_class: Any = None
    preprocessor: Preprocessor[Any]
    _reads_streams_first = False  # as far as the whole run needs, and not as training goes
    is_in_train = _has_begun = _is_set_up = False

    def __init__(
        self, model_name: str, args: Config | None, train_dataset: Dataset, eval_dataset: Dataset, callbacks: Callbacks,
        optimizers: Optimizers | None, lazy: bool,
    ) -> None:  # fmt: skip
        self._check_overrides()
        self._model_name, self._title = model_name, self.config_class.__name__.removesuffix("Config")
        if args is None:
            args = self.config_class(f"{Path(model_name).name or 'model'}-{self._title}")
        args = as_config(args, self.config_class)
        if isinstance(args, LanguageModelConfig):
            follow_launcher(args)
        args.check()
        init_distributed(args.device, args.ddp_timeout)
        self.args, self.state = args, TrainerState()
        self._read_interventions()
        self.optimizer, self.lr_scheduler = optimizers or (None, None)
        if self.optimizer_cls_and_kwargs is not None and self.optimizer is not None:
            raise InputError("optimizers and optimizer_cls_and_kwargs both give an optimizer. Pass only one.")
        self.train_examples: Sequence[Example] = []
        self.eval_examples: dict[str, Sequence[Example]] = {}  # A single evaluation set has the name "".
        self.loaded_datasets: dict[str, LoadedDataset] = {}
        self._data_notes = {}
        self._train_dataset, self._eval_dataset, self._callbacks = train_dataset, eval_dataset, callbacks or ()
        self._output_dir = OutputDir(args, model_name)
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list), "eval": defaultdict(list)}
        if not lazy:
            check_trackers(args)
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
        args.report_unused()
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
        self.control, self._is_set_up = self.callback_handler.control, True
        self.callback_handler.call_event("on_init_end")

    @cached_property
    def accelerator(self) -> Accelerator:
        """What scripts and overrides use of accelerate's `Accelerator`."""
        return Accelerator(self.args, self._backward, lambda: self._weights.mesh.data)

    @property
    def train_dataset(self) -> Dataset:
        """The training data, whose rows also show their tokens. Assigning to it replaces the examples."""
        return self._train_dataset

    @train_dataset.setter
    def train_dataset(self, dataset: Dataset) -> None:
        if self.is_in_train:
            raise InputError("train_dataset cannot change during train(). Stop the run, assign it, and train again.")
        if self._has_begun:
            self._check_ready()
            self._replace_train_dataset(dataset)
        self._train_dataset = self._with_tokens(dataset, "train_dataset")

    @property
    def eval_dataset(self) -> Dataset:
        """The evaluation data, whose rows also show their tokens. Assigning to it replaces the examples."""
        return self._eval_dataset

    @eval_dataset.setter
    def eval_dataset(self, dataset: Dataset) -> None:
        if self._has_begun:
            self._check_ready()
            self.eval_examples = {} if dataset is None else self._load_eval_sets(dataset)
        self._eval_dataset = self._with_tokens(dataset, "eval_dataset")

    # Training and evaluating

    @scoped
    def train(
        self, resume_from_checkpoint: bool | str | PathLike[str] | None = None, trial: None = None,
        ignore_keys_for_eval: Sequence[str] | None = None,
    ) -> TrainOutput:  # fmt: skip
        """Train the model, and return the number of steps, the mean loss and the run's metrics.

        `resume_from_checkpoint` is a checkpoint's folder, or True for the newest one in `output_dir`.
        """
        self._check_ready()
        args, handler = self.args, self.callback_handler
        args.check()
        compat.check_arguments(self, {"trial": trial})
        members.warn_of_assigned_settings(vars(self), args)
        self._weights.check_trainable_unchanged()
        resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        resume = fspath(resume) if isinstance(resume, PathLike) else resume
        with ExitStack() as stack:
            self._order = order = self._make_order()
            handler.restart(order.total_steps, order.steps_per_epoch)
            optimizer = self._make_optimizer(order.total_steps)  # A refusal here leaves no folder behind.
            hub = run_on_main(lambda: HubRepo(args)) if args.push_to_hub else None
            self.hub_model_id = hub.repo_id if hub else self.hub_model_id
            resume = self._output_dir.is_torchrun_restart() or resume
            run_on_main(lambda: self._output_dir.check_can_save(self._export_settings))
            checkpoint = run_on_main(lambda: stack.enter_context(self._output_dir.lock(resume)))
            if checkpoint and self._follow_checkpoint(checkpoint.record):
                self._order = order = self._make_order()
                handler.restart(order.total_steps, order.steps_per_epoch)
                optimizer = self._make_optimizer(order.total_steps)
            stack.enter_context(optimizer.bind_to_masters())
            checkpointer = Checkpointer(self, order, optimizer, handler, hub)
            if checkpoint:
                checkpointer.resume(checkpoint)
            self._output_dir.begin_run(resume, self.state.global_step, self._title)
            stack.enter_context(self._weights.compute_precision())
            stack.enter_context(preserve_modes(self._weights.module))
            stack.enter_context(handler.training(optimizer.optimizer, optimizer.scheduler))
            stack.callback(setattr, self, "is_in_train", False)
            self.is_in_train = True
            metrics = TrainingLoop(self, order, optimizer, checkpointer, handler).run()
        if self._stream is not None and (stats := self.loaded_datasets["train_dataset"].stats).kept > WINDOW:
            logger.info(f"{stats}.")
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics | self._run_totals())

    @compat.accept_ignore_keys
    @scoped
    def evaluate(self, eval_dataset: Dataset = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """Return and log the metrics on `eval_dataset`, by default the trainer's. A dict gives several named sets."""
        self._check_ready()
        if isinstance(eval_dataset, str) and eval_dataset in self.eval_examples:  # One of the trainer's own sets.
            eval_sets = {"": self.eval_examples[eval_dataset]}
        else:
            eval_sets = self.eval_examples if eval_dataset is None else self._load_eval_sets(eval_dataset)
        if not eval_sets:
            raise InputError("There is nothing to evaluate on: pass an eval_dataset.")
        metrics: dict[str, float] = {}
        for name, examples in eval_sets.items():
            prefix = f"{metric_key_prefix}_{name}" if name else metric_key_prefix
            dataset = eval_dataset[name] if isinstance(eval_dataset, Mapping) else eval_dataset
            dataset = (name or None) if dataset is None else dataset
            results = self._metrics_of_set(examples, prefix, "get_eval_dataloader", dataset)
            self.log(results)
            metrics |= results
        metrics["epoch"] = self.state.epoch or 0.0
        self.callback_handler.call_event("on_evaluate", metrics=metrics)
        return metrics

    @scoped
    def compute_gradients(self, examples: Sequence[Example]) -> tuple[float, dict[str, Tensor]]:
        """Return the loss of one step on `examples` and its fp32 gradients by name, with no dropout and no update."""
        weights = self._weights
        scale = 128.0 if weights.dtype == torch.float16 else 1.0
        with weights.compute_precision(), eval_mode(weights.module), allow_tf32(weights.device, False):
            step = next(iter(self.iter_steps(examples, Round(0))))
            loss = accumulate_gradients(self, weights, step, scale, lambda number: number)["loss"]
        shards = map(weights.as_shard, weights.masters, weights.gradients)
        gradients = {name: shard.full_tensor().div_(scale) for name, shard in zip(weights.masters, shards, strict=True)}
        weights.free_gradients()
        return loss, gradients

    def set_train_mode(self) -> None:
        # `disable_dropout` leaves the layers in evaluation mode, and overrides tell the two phases apart by the top.
        self._weights.module.train(not getattr(self.args, "disable_dropout", False)).training = True

    # Logging

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Record metrics in `state.log_history`, `metrics.jsonl`, the terminal and the trackers."""
        logs |= self._run_totals() if "train_runtime" in logs else {}
        self.callback_handler.log(logs | self._pop_recorded_metrics("train") if "loss" in logs else logs)

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        """Print metrics on one line."""
        logger.info(f"{split}: {format_metrics(metrics)}")

    def end(self) -> None:
        """Wait for all ranks at the end of a script. The trackers have closed with the run."""
        self.accelerator.end_training()

    def add_callback(self, callback: Callback) -> None:
        """Add a `TrainerCallback`, given as an instance or a class."""
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Callback) -> None:
        """Remove one callback, or all callbacks of a class."""
        self.callback_handler.remove_callback(callback)

    def pop_callback(self, callback: Callback) -> TrainerCallback | None:
        """Remove and return one callback, or the first of a class."""
        return self.callback_handler.pop_callback(callback)

    def checkpoint_identity(self) -> dict[str, str]:
        changes = {"interventions": ", ".join(map(repr, self._changes))} if self._changes else {}
        return super().checkpoint_identity() | changes

    def evaluation_digest(self) -> str:
        return fingerprint(self.eval_examples)

    def num_corrected_rows(self, training: bool) -> int:
        datasets = self.loaded_datasets  # Evaluation rows may be held out of the training data.
        return sum(data.stats.corrected for role, data in datasets.items() if not training or role == "train_dataset")

    # Internals

    def _make_master_weights(self) -> MasterWeights:
        raise NotImplementedError

    def _settings_from_arguments(self) -> dict[str, object]:
        """Return the fields that the constructor's arguments replace. `args` has them only inside `scoped` methods."""
        return {} if self._given_interventions is None else {"interventions": list(self.interventions)}

    def _run_totals(self) -> dict[str, float]:
        """Return what the summary of a run has beside the loop's own figures."""
        return {}

    def _make_order(self) -> DataOrder[Example]:
        if not len(self.train_examples):
            raise InputError("There is nothing to train on: pass a train_dataset.")
        if self.args.train_sampling_strategy == "group_by_length":
            logger.info("Packed rows have no padding to save, so group_by_length shuffles as random does.")
        if self._stream is not None:
            return StreamOrder(self._stream, self.batch_schedule, self.args, self._check_window)
        is_stream = any(dataset.is_stream for dataset in self.loaded_datasets.values())
        return DataOrder(self.train_examples, self.batch_schedule, self.args, is_stream)

    @property
    def _reads_lazily(self) -> bool:
        """A saved run that read all of its stream first may have fitted its embeddings to late tokens."""
        if self._reads_streams_first:
            return False
        return not any(world_group().all_gather_object(may_resume_without_stream(self.args)))

    @property
    def _is_stream_unread(self) -> bool:
        """Whether there are training examples beyond `train_examples`."""
        return self._stream is not None and not self._stream.head[-1].ends_epoch

    @property
    def _stream(self) -> ExampleStream | None:
        """The training data, if it is read as training goes."""
        return getattr(self.loaded_datasets.get("train_dataset"), "stream", None)

    def _follow_checkpoint(self, record: Mapping[str, Any]) -> bool:
        """Take the data as the saved run did, and return whether that changes its order or its optimizer."""
        if was_read_first := self._stream is not None and "stream" not in record:
            self._read_stream_first()
        return was_read_first

    def _read_stream_first(self) -> None:
        """Read the stream as far as the whole run needs."""
        if self._stream is not None:
            self._reads_streams_first = True
            self._replace_train_dataset(self._stream.dataset)

    def _check_window(self, examples: Sequence[Example]) -> None:
        self._check_dataset(replace(self.loaded_datasets["train_dataset"], items=examples))

    def _with_tokens(self, dataset: Dataset, role: str) -> Dataset:
        """Return a dataset that has just been loaded, in the form in which scripts read it."""
        return dataset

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
        loaded = self._load_examples(dataset, role, training)
        if self._is_set_up:
            self._check_dataset(loaded)
        self.loaded_datasets[role], self._data_notes[role] = loaded, loaded.note
        return loaded.items

    def _load_examples(self, dataset: Dataset, role: str, training: bool) -> LoadedDataset:
        return load_examples(dataset, role, self.preprocessor, training, lazily=training and self._reads_lazily)

    def _check_dataset(self, dataset: LoadedDataset) -> None:
        """Refuse rows that the models cannot take."""

    def _load_eval_sets(self, dataset: Dataset) -> dict[str, Sequence[Example]]:
        if not isinstance(dataset, Mapping):
            return {"": self._load_dataset(dataset, "eval_dataset", False)}
        return {name: self._load_dataset(rows, f"eval_dataset[{name!r}]", False) for name, rows in dataset.items()}

    def _metrics_of_set(
        self, examples: Sequence[Example], prefix: str, loader: str, dataset: Dataset
    ) -> dict[str, float]:
        """`loader` is the method that transformers would call with `dataset`."""
        if self.is_in_train:  # As in transformers, callbacks then find the model in evaluation mode.
            self._weights.module.eval()
        with self._weights.compute_precision(), eval_mode(self._weights.module), torch.no_grad():
            started = time.perf_counter()
            results = self._evaluate_set(examples, loader, dataset) | self._pop_recorded_metrics("eval")
            runtime = time.perf_counter() - started
        results |= {"runtime": round(runtime, 4), "samples_per_second": round(len(examples) / runtime, 3)}
        return {f"{prefix}_{key}": value for key, value in results.items()}

    def _evaluate_set(self, examples: Sequence[Example], loader: str, dataset: Dataset) -> dict[str, float]:
        return self._evaluate_examples(examples)

    def _evaluate_examples(self, examples: Sequence[Example], progress: Progress | None = None) -> dict[str, float]:
        return evaluation_loop(self, examples, self.args.seed, self._weights, progress)

    def _pop_recorded_metrics(self, mode: str) -> dict[str, float]:
        """Return the means of what an override appended to `self._metrics[mode]`, as TRL's trainers do."""
        means = {name: fmean(values) for name, values in self._metrics[mode].items() if values}
        self._metrics[mode].clear()
        return means
