"""The methods with which a trainer hands out its data as transformers' `Trainer` does, and `predict`."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import chain
from typing import Any, ClassVar, TypeVar

from torch.utils.data import DataLoader
from transformers.trainer_utils import PredictionOutput

from burnish.config.language_model import LanguageModelConfig
from burnish.data.tokenized import with_token_columns
from burnish.models import TokenBatch
from burnish.trainers import compat
from burnish.trainers.base import Dataset, Example, Trainer
from burnish.trainers.collators import Collator
from burnish.trainers.features import DefaultCollator, TokenColumns
from burnish.trainers.padded import PaddedBatch, PaddedPath
from burnish.trainers.scope import scoped
from burnish.training.data_order import DataOrder
from burnish.training.events import EvenlySpacedCalls
from burnish.training.loaders import BatchSampler, LoaderOrder, LoaderReader
from burnish.utils import InputError, logger
from burnish.utils.lazy import LazySequence
from burnish.utils.seeds import seed_everything
from burnish.utils.terms import Round

Config = TypeVar("Config", bound=LanguageModelConfig)
Features = list[dict[str, Any]]
DataCollator = Callable[[Features], Mapping[str, Any]]


class LoaderMixin(Trainer[Config, Example, TokenBatch | PaddedBatch]):
    """Gives a trainer the data loaders and `predict` of transformers' `Trainer`.

    A run does not read these loaders, unless a subclass overrides the method that returns one.
    """

    collator_class: ClassVar[type[Collator]] = Collator
    is_paired: ClassVar[bool] = False  # whether sequences alternate between chosen and rejected
    _is_online: ClassVar[bool] = False
    _data_collator: DataCollator | None = None  # the user's
    _padded: PaddedPath
    compute_metrics: Callable[..., dict[str, float]] | None
    compute_loss_func: Callable[..., Any] | None

    @property
    def data_collator(self) -> Callable[[Features], object] | None:
        """The given collator, or else one that pads the rows of `train_dataset`. Online methods keep a list of rows."""
        if self._data_collator is not None or not self._is_set_up:
            return self._data_collator
        return list if self._is_online else DefaultCollator(self._padded.collator, self.preprocessor)

    @data_collator.setter
    def data_collator(self, collator: DataCollator | None) -> None:
        self._data_collator = None if isinstance(collator, DefaultCollator) or collator is list else collator

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return this rank's padded batches, in the order of a run."""
        self._check_ready()
        if not len(self.train_examples):
            raise InputError("There is nothing to train on: pass a train_dataset.")
        if not self.is_in_train:  # A loader has a length.
            self._read_stream_first()
        elif self._stream is not None:
            raise InputError("A stream has no loader while it is being trained on. Get the loader before train().")
        return self._default_loader(self.train_examples, training=True)

    def get_eval_dataloader(self, eval_dataset: Dataset = None) -> DataLoader[Any]:
        """Return this rank's padded batches of `eval_dataset`, which may also name one of the trainer's sets."""
        self._check_ready()
        name = "" if eval_dataset is None else eval_dataset
        if isinstance(name, str) and name in self.eval_examples:
            return self._default_loader(self.eval_examples[name], training=False)
        if eval_dataset is None or isinstance(eval_dataset, Mapping):
            raise InputError("get_eval_dataloader needs one dataset, or the name of one of the trainer's.")
        return self._default_loader(self._load_outside_run(eval_dataset, "eval_dataset"), training=False)

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader[Any]:
        """Return this rank's padded batches of `test_dataset`."""
        self._check_ready()
        return self._default_loader(self._load_outside_run(test_dataset, "test_dataset"), training=False)

    @scoped
    def predict(
        self, test_dataset: Dataset, ignore_keys: Sequence[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """Return the logits, labels and metrics of `test_dataset`. As in TRL, an online method has only metrics."""
        self._check_ready()
        examples = self._load_outside_run(test_dataset, "test_dataset")
        if not self._is_online:
            self._check_padded_settings()
            logger.info("predict pads its rows and forms full logits. preprocess_logits_for_metrics can shrink them.")
        with self._padded.predicting(not self._is_online):
            metrics = self._metrics_of_set(examples, metric_key_prefix, "get_test_dataloader", test_dataset)
            output = PredictionOutput(*self._padded.predictions, metrics)
        self.callback_handler.call_event("on_predict", metrics=metrics)
        return output

    def _padded_reasons(self) -> list[str]:
        overrides = ("compute_loss", "training_step", "compute_loss_context_manager", "get_train_dataloader")
        arguments = {"data_collator": self._data_collator, "compute_loss_func": self.compute_loss_func}
        given = [f"{name} is given" for name, value in arguments.items() if callable(value)]
        return [f"{name} is overridden" for name in overrides if compat.is_overridden(self, name)] + given

    def _is_padded(self, round: Round) -> bool:
        pads_evaluation = self._padded.is_predicting or self._padded_evaluation_reason()
        return bool(self._padded_reasons() or (pads_evaluation and not round.training))

    def _padded_evaluation_reason(self) -> str:
        if compat.is_overridden(self, "get_eval_dataloader"):
            return "get_eval_dataloader is overridden"
        return "" if self.compute_metrics is None else "compute_metrics is given"

    def _check_padded_settings(self) -> None:
        """Refuse the settings that cannot work on the padded path."""
        args = self.args
        if args.cp_size > 1:
            raise InputError("cp_size splits packed rows, so the padded path cannot use it. Use fsdp or tp_size.")
        changes_the_call = args.batch_eval_metrics or args.include_for_metrics or not args.eval_do_concat_batches
        if self.compute_metrics and changes_the_call:
            raise InputError(
                "compute_metrics is called once, with all logits and labels. Leave out batch_eval_metrics, "
                "include_for_metrics and eval_do_concat_batches. preprocess_logits_for_metrics can shrink the logits."
            )

    def _with_tokens(self, dataset: Dataset, role: str) -> Dataset:
        if self._is_online or getattr(self.args, "skips_preparation", False):  # TRL adds no column to these either.
            return dataset
        if role == "eval_dataset" and isinstance(dataset, dict):
            named = copy(dataset)
            named.update({name: self._with_tokens(rows, f"{role}[{name!r}]") for name, rows in dataset.items()})
            return named
        if dataset is None or (loaded := self.loaded_datasets.get(role)) is None:
            return dataset
        columns = TokenColumns(self.preprocessor, self.collator_class(0, None, self.is_paired), loaded)
        drops = bool(loaded.stats.dropped or loaded.stats.skipped)
        return with_token_columns(dataset, self.preprocessor, columns, role == "train_dataset", drops)

    def _load_outside_run(self, dataset: Dataset, role: str) -> Sequence[Example]:
        """Load rows that are no part of the run, and so none of the model card."""
        kept = dict(self.loaded_datasets), dict(self._data_notes)
        try:
            return self._load_dataset(dataset, role, False)
        finally:
            self.loaded_datasets, self._data_notes = kept

    def _default_loader(self, examples: Sequence[Any], training: bool) -> DataLoader[Any]:
        args, ranks = self.args, self._weights.mesh.data
        if training:
            is_shuffled = args.shuffles and not self.loaded_datasets["train_dataset"].is_stream
            size, seed = args.per_device_train_batch_size, args.order_seed if is_shuffled else None
            sampler = BatchSampler(len(examples), size, ranks, seed, args.dataloader_drop_last)
        else:
            sampler = BatchSampler(len(examples), args.per_device_eval_batch_size, ranks)
        rows = LazySequence(len(examples), lambda index: self._rows_for_loader(examples[index]))
        return DataLoader(rows, batch_sampler=sampler, collate_fn=self._collate_for_loader)  # type: ignore[arg-type]

    def _rows_for_loader(self, example: Any) -> object:
        """Return an example's row, or a list if it has several."""
        if self._is_online:
            return dict(example.row.values)
        rows = self._padded.collator.features(example, getattr(self.args, "precompute_ref_log_probs", False))
        return rows[0] if len(rows) == 1 else rows

    def _collate_for_loader(self, examples: Sequence[Any]) -> object:
        assert self.data_collator is not None
        batch = self.data_collator(list(chain.from_iterable(row if type(row) is list else [row] for row in examples)))
        return self._padded.to_device(batch) if isinstance(batch, Mapping) else batch

    def _read_override(self, method: str, key: str, *arguments: object) -> LoaderReader:
        seed_everything(self.args.order_seed, "loader", device=self.args.device)
        self.callback_handler.context[key] = loader = getattr(self, method)(*arguments)
        return LoaderReader(loader, method, self.args, self._weights.mesh.data)

    def _make_order(self) -> DataOrder[Any]:
        if compat.is_overridden(self, "get_train_dataloader"):
            self._read_stream_first()
            return LoaderOrder(self._read_override("get_train_dataloader", "train_dataloader"), self.args)
        order = super()._make_order()
        self.callback_handler.context["train_dataloader"] = self._default_loader(self.train_examples, training=True)
        return order

    def _metrics_of_set(self, examples: Sequence[Any], prefix: str, loader: str, dataset: Dataset) -> dict[str, float]:
        metrics = super()._metrics_of_set(examples, prefix, loader, dataset)
        speed = metrics[f"{prefix}_samples_per_second"] * self._eval_steps(examples) / (len(examples) or 1)
        tokens = self.state.num_input_tokens_seen  # As in TRL, these are the tokens of training.
        return metrics | {f"{prefix}_steps_per_second": round(speed, 3), f"{prefix}_num_tokens": tokens}

    def _eval_steps(self, examples: Sequence[Any]) -> int:
        """Return how many batches transformers would make of the examples."""
        return -(-len(examples) // (self.args.per_device_eval_batch_size * self._weights.mesh.data.size))

    def _evaluate_set(self, examples: Sequence[Any], loader: str, dataset: Dataset) -> dict[str, float]:
        if compat.is_overridden(self, loader):
            examples = list(self._read_override(loader, "eval_dataloader", dataset).read(0))
            batches = len(examples)
        else:
            self.callback_handler.context["eval_dataloader"] = self._default_loader(examples, training=False)
            batches = self._eval_steps(examples)
        announce = partial(self.callback_handler.call_event, "on_prediction_step")
        return (
            self._evaluate_examples(examples, EvenlySpacedCalls(announce, batches).advance) | self._padded.pop_metrics()
        )
