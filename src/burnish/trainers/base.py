"""What every trainer offers, under the names of transformers' `Trainer`."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from transformers import TrainerState

from burnish.config.scaling import ParallelLayout
from burnish.config.training import TrainingConfig
from burnish.data.loading import LoadedDataset, load_examples
from burnish.data.preprocessor import Preprocessor
from burnish.distributed.mesh import build_mesh
from burnish.distributed.world import init_distributed, launch_identity, run_on_main, world_group
from burnish.methods.base import ModelMethod
from burnish.models.policy import Policy
from burnish.trainers.rehearsal import reach
from burnish.training.callbacks import Callbacks, Journal
from burnish.training.checkpoint import list_checkpoints
from burnish.training.hub import Hub, holds_other_readme, write_card
from burnish.training.loop import Training, evaluate
from burnish.training.master_weights import MasterWeights, ShardedMasterWeights
from burnish.training.output_dir import OutputDir, save_into
from burnish.training.progress import format_metrics
from burnish.utils import io
from burnish.utils.errors import InputError, suggest
from burnish.utils.hardware import limit_kernel_caches, reusing_memory
from burnish.utils.logging import get_logger
from burnish.utils.process import is_main_process
from burnish.utils.terms import Method

logger = get_logger(__name__)
Config = TypeVar("Config", bound=TrainingConfig)

_REFUSED_ARGUMENTS = {
    "data_collator": "Nothing is padded or collated; for your own masks, give rows with input_ids and labels.",
    "compute_loss_func": "Full logits are never formed.",
    "compute_metrics": "Full logits are never formed; compute metrics in a callback's on_evaluate.",
    "preprocess_logits_for_metrics": "Full logits are never formed.",
    "optimizers": "Use the learning_rate, adam_* and lr_scheduler_* fields.",
    "optimizer_cls_and_kwargs": "Use the learning_rate and adam_* fields.",
    "model_init": "Pass the model, or its name.",
    "tools": "Samples are a single turn.",
    "rollout_func": "Samples come from the built-in sampler.",
    "environment_factory": "Samples are a single turn.",
}
_CARD_ARGUMENTS = {"blocking", "dataset_name", "model_name", "tags"}


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


class Trainer:
    """A subclass calls `_configure`, `_read` and `_start` in that order, so that cheap checks come first."""

    model: Any = None
    processing_class: Any = None

    def _configure(self, kind: type[Config], args: Config | None, name: str, **others: Any) -> Config:
        limit_kernel_caches()
        quantization = others.pop("quantization_config", None)
        for argument, value in others.items():
            if argument not in _REFUSED_ARGUMENTS:
                known = [*self.__init__.__code__.co_varnames, "formatting_func"]  # type: ignore[misc]
                raise InputError(f"{type(self).__name__} has no argument {argument!r}.{suggest(argument, known)}")
            if value is not None and value != (None, None):
                raise InputError(f"burnish does not support {argument}. {_REFUSED_ARGUMENTS[argument]}")
        self._base, self._title = name, kind.__name__.removesuffix("Config")
        args = kind(f"{Path(name).name or 'model'}-{self._title}") if args is None else args
        if not isinstance(args, kind):
            given = f"{type(args).__module__}.{type(args).__name__}"
            raise InputError(f"args must be a burnish.{kind.__name__}, not a {given}.")
        args.check()
        init_distributed(args.device, args.ddp_timeout)
        self.args: Any = args
        if quantization is not None:
            self.args.model_init_kwargs = (self.args.model_init_kwargs or {}) | {"quantization_config": quantization}
        self.state, self._folder = TrainerState(), OutputDir(args)
        self._data_notes: dict[str, str] = {}
        self._eval_sets: dict[str, Any] = {}
        self._loaded: dict[str, LoadedDataset] = {}
        return args

    def _read(self, preprocessor: Preprocessor[Any], train_dataset: Any, eval_dataset: Any) -> None:
        args = self.args
        if args.eval_fraction and eval_dataset is not None:
            raise InputError("There is an eval_dataset, so leave out eval_fraction.")
        if eval_dataset is None and not args.eval_fraction and (args.eval_strategy != "no" or args.eval_on_start):
            raise InputError("The settings ask for evaluations, but there is no eval_dataset or eval_fraction.")
        self.train_dataset, self.eval_dataset, self._preprocessor = train_dataset, eval_dataset, preprocessor
        self._rows: Any = [] if train_dataset is None else self._encoded(train_dataset, "train_dataset", True)
        if eval_dataset is not None:
            self._eval_sets = self._encoded_sets(eval_dataset)
        elif args.eval_fraction and train_dataset is not None:
            self._eval_sets = {"": self._loaded["train_dataset"].held_out}
        reach("data", self)

    @property
    def _longest(self) -> int:
        return max((each.stats.longest for each in self._loaded.values()), default=0)

    def _start(self, method: Method[Any, Any], callbacks: Iterable[Any] | None, policy: Policy | None = None) -> None:
        if policy is not None:
            policy.check_length(self._longest)
            self.model, self.processing_class = policy.model, policy.processing_class
        if isinstance(method, ModelMethod):
            method.plan(self._loaded["train_dataset"].stats.largest if len(self._rows) else 0)
        self._method = method
        reach("plan", self)
        best = (self.args.metric_for_best_model or "").removeprefix("eval_")
        if best and self._eval_sets and not any(best.startswith(name) for name in self._eval_sets):
            example = f"{next(iter(self._eval_sets))}_{best}"
            raise InputError(f"With several evaluation sets, metric_for_best_model names one, as in {example!r}.")
        self._policy = policy
        on_host = isinstance(method, ModelMethod) and method.memory_plan.offloads_optimizer
        self._is_sharded = policy is not None and policy.sharded.is_sharded
        if policy is not None and self._is_sharded:
            self._weights: MasterWeights = ShardedMasterWeights(policy.sharded, method.dtype, on_host)
        else:
            mesh = build_mesh(ParallelLayout(), self.args.device) if policy is None else policy.mesh
            self._weights = MasterWeights(method.module, method.dtype, on_host, mesh, method.gradient_buffers)
        if on_host and policy is not None:
            policy.cast_to_compute_dtype()
        self._callbacks = Callbacks(callbacks, model=self.model, processing_class=self.processing_class)
        self._journal = Journal(self.args, self.state, self._callbacks)

    def train(self, resume_from_checkpoint: bool | str | PathLike[str] | None = None) -> TrainOutput:
        """Train. `resume_from_checkpoint` is True for the newest one in `output_dir`, or a folder."""
        args = self.args
        args.check()
        if not len(self._rows):
            raise InputError("There is nothing to train on: pass a train_dataset.")
        self._weights.check_unchanged()
        resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        resume = fspath(resume) if isinstance(resume, PathLike) else resume
        is_stream = any(each.is_stream for each in self._loaded.values())
        training = Training(self._method, self._weights, args, self._rows, self.evaluate, self._journal, is_stream)
        if args.push_to_hub:
            run_on_main(lambda: setattr(training.saver, "on_saved", Hub(args).push_checkpoint))
        description = {"method": self._title, "model": self._base, "settings": args.to_dict()}
        if (launch := launch_identity()) is not None:
            description["launch"] = launch
            if run_on_main(lambda: self._folder.is_restarted(launch) and bool(list_checkpoints(self._folder.path))):
                resume = True
        with ExitStack() as stack, reusing_memory(self._weights.device):
            if checkpoint := run_on_main(lambda: stack.enter_context(self._folder.claimed(resume))):
                training.saver.resume(checkpoint)
            run_on_main(lambda: self._folder.begin(resume, self.state.global_step, description))
            metrics = training.run()
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """Metrics on `eval_dataset`, by default the trainer's own. A dict of datasets gives them by name."""
        sets = self._eval_sets if eval_dataset is None else self._encoded_sets(eval_dataset)
        if not sets:
            raise InputError("There is nothing to evaluate on: pass an eval_dataset.")
        if self._policy is not None:
            self._policy.check_length(self._longest)
        metrics: dict[str, float] = {}
        with self._weights.computing():
            for name, rows in sets.items():
                prefix = f"{metric_key_prefix}_{name}" if name else metric_key_prefix
                found = evaluate(self._method, rows, self.args.seed, self._weights.mesh)
                metrics |= {f"{prefix}_{key}": value for key, value in found.items()}
        self.log(metrics)
        metrics["epoch"] = self.state.epoch or 0.0
        self._journal.emit("on_evaluate", metrics=metrics)
        return metrics

    def save_model(self, output_dir: str | PathLike[str] | None = None) -> None:
        """Write the model with its card, by default into the run's `output_dir`. If it is sharded, on all ranks."""
        target = Path(self.args.output_dir if output_dir is None else output_dir)
        if output_dir is None and is_main_process():
            self._folder.check_model()
        is_run_folder = target.resolve() == self._folder.path.resolve()
        is_source = bool(self._base) and target.resolve() == Path(self._base).resolve()  # which an adapter needs
        replaces_all = self.args.overwrite_output_dir and is_run_folder and not is_source
        keeps_readme = holds_other_readme(target) and not self.args.overwrite_output_dir
        if keeps_readme:
            logger.info(f"{target / 'README.md'} is not a card of burnish's, so it stays as it is.")
        self._with_whole_model(lambda: save_into(target, partial(self._export, card=not keeps_readme), replaces_all))
        if self.args.push_to_hub and is_run_folder:
            self._push("End of training")

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> str | None:
        """Upload the model with its card, and return the commit's address. TRL's card arguments are not needed."""
        if unknown := card.keys() - _CARD_ARGUMENTS:
            raise InputError(f"push_to_hub has no argument {min(unknown)!r}.")
        return self._push(commit_message, token, revision)

    def _push(self, message: str, token: str | None = None, revision: str | None = None) -> str | None:
        """From a folder of its own, so that nothing else in `output_dir` is published."""

        def push() -> str:
            with io.report_write_errors(str(self._folder.path)), io.staging_dir(self._folder.path / "hub") as folder:
                self._export(folder)
                return Hub(self.args, token, revision).push(folder, message)

        return self._with_whole_model(push)

    def _export(self, folder: Path, card: bool = True) -> None:
        self._method.export(folder)
        if self._policy is not None and self.args.merge_adapter:
            self._policy.export_merged(folder, folder / "merged")
        if card:
            write_card(folder, self._title, self._base, self.args, self._data_notes.values(), self.state.log_history)

    def _with_whole_model(self, action: Callable[[], Any]) -> Any:
        with self._weights.exact():
            if self._is_sharded:
                return run_on_main(action)
            return action() if is_main_process() else None  # scripts often save on the first rank alone

    def log(self, logs: dict[str, Any]) -> None:
        self._journal.log(logs)

    def log_metrics(self, split: str, metrics: dict[str, Any]) -> None:
        logger.info(f"{split}: {format_metrics(metrics)}")

    def save_metrics(self, split: str, metrics: dict[str, Any]) -> None:
        self._write_json(f"{split}_results.json", metrics)

    def save_state(self) -> None:
        self._write_json("trainer_state.json", vars(self.state))

    def is_world_process_zero(self) -> bool:
        return is_main_process()

    @property
    def accelerator(self) -> SimpleNamespace:
        """The parts of accelerate's object that scripts use around a run."""
        return SimpleNamespace(
            print=print if is_main_process() else lambda *args, **kwargs: None,
            is_main_process=is_main_process(),
            process_index=world_group().rank,
            num_processes=world_group().size,
            device=self._weights.device,
            wait_for_everyone=lambda: world_group().all_reduce_max(0),
        )

    def add_callback(self, callback: Any) -> None:
        self._callbacks.add(callback)

    def remove_callback(self, callback: Any) -> None:
        self._callbacks.remove(callback)

    def _write_json(self, name: str, values: dict[str, Any]) -> None:
        if not is_main_process():
            return
        self._folder.path.mkdir(parents=True, exist_ok=True)
        (self._folder.path / name).write_text(json.dumps(values, indent=2, default=str) + "\n", encoding="utf-8")

    def _encoded_sets(self, dataset: Any) -> dict[str, Any]:
        if not isinstance(dataset, Mapping):
            return {"": self._encoded(dataset, "eval_dataset", False)}
        return {name: self._encoded(each, f"eval_dataset[{name!r}]", False) for name, each in dataset.items()}

    def _encoded(self, dataset: Any, role: str, training: bool) -> Any:
        self._loaded[role] = loaded = load_examples(dataset, role, self._preprocessor, training)
        self._data_notes[role] = loaded.note
        return loaded.items
