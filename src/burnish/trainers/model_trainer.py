"""`ModelTrainer`, the base of every method that trains a transformers model."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import astuple, replace
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from peft import PeftConfig
from torch import Tensor, nn
from transformers.utils import ModelOutput

from burnish.config.language_model import LanguageModelConfig
from burnish.data.loading import LoadedDataset
from burnish.data.preprocessor import Preprocessor
from burnish.data.sequence import TokenSequence
from burnish.data.tokenization import ProcessingClass
from burnish.models import CausalLM, Groups, ModelSource, Policy, PolicySetup, TokenBatch, TokenBudget, model_name
from burnish.models.adapters import AdapterSummary, adapter_settings
from burnish.models.config_checks import check_model_config
from burnish.models.estimate import Workload
from burnish.models.moe import LoadBalancingLoss
from burnish.models.neftune import noisy_embeddings
from burnish.models.parts import position_limit
from burnish.models.planner import MemoryPlan, MemoryPlanner
from burnish.models.reference import Reference
from burnish.models.token_rows import TokenUsage
from burnish.trainers import compat
from burnish.trainers.base import Callbacks, Dataset, Example, OptimizerClass, Optimizers
from burnish.trainers.collators import Unpadded
from burnish.trainers.loaders import DataCollator as DataCollator
from burnish.trainers.loaders import LoaderMixin
from burnish.trainers.overrides import LogitsFunction, PaddedMixin
from burnish.trainers.padded import PaddedBatch, PaddedPath
from burnish.trainers.saving import Result
from burnish.trainers.scope import scoped
from burnish.trainers.watching import WatchingMixin, watch_terms
from burnish.training.loaders import Collated
from burnish.training.master_weights import MasterWeights, ShardedMasterWeights
from burnish.training.results import MERGED
from burnish.utils import InputError, logger
from burnish.utils.modules import eval_mode
from burnish.utils.terms import Backward, BatchSchedule, Round, Step, Term
from burnish.utils.tf32 import allow_tf32
from burnish.utils.transfers import to_device

Config = TypeVar("Config", bound=LanguageModelConfig)
Scores = TypeVar("Scores")
ComputeMetrics = Callable[..., dict[str, float]]
TermsAndOutputs: TypeAlias = tuple[dict[str, Term], ModelOutput]
# These options make the LM head an identity, so that logits can be passed as its input.
FULL_LOGITS = {"weight": None, "bias": None, "scale": 1.0, "softcap": None, "weight_grad": None}
_COMPONENTS = ("model", "ref_model", "teacher_model", "reward_funcs")
_TAGS = {"Reward": "reward-trainer", "OnlineDPO": "online-dpo"}  # Scripts look for TRL's.
_LAYOUT_KEYS = ("micro-batch tokens", "token limit", "cached tokens")  # stored, in the order of `TokenBudget`


class ModelTrainer(PaddedMixin, LoaderMixin[Config, Example], WatchingMixin, Generic[Config, Example, Scores]):
    """The base of every method that trains a transformers model.

    A method defines `prepare_steps`, which makes micro-batches, and `loss_terms`, which is its formula. Micro-batches
    are packed rows, unless an override or an argument needs the padded path.
    """

    preprocessor_class: ClassVar[type[Preprocessor[Any]]]
    model_wrapper: CausalLM  # runs `model` on packed batches
    _divides_by_num_items: ClassVar[bool] = False  # whether `compute_loss` reads that argument without labels too
    ref_model: object  # what scripts read of the reference
    _reference: Reference | None = None  # or a teacher
    _sharded_logits: Tensor | None = None  # what an export of a sharded model is checked against
    _preprocessor_options: Mapping[str, object] = {}
    _has_episodes = False  # whether the sequences of a group are the branches of one completion
    _peft_task: ClassVar[str] = "CAUSAL_LM"

    def __init__(
        self, model: ModelSource, args: Config | None = None, data_collator: DataCollator | None = None,
        train_dataset: Dataset = None, eval_dataset: Dataset = None, processing_class: ProcessingClass | None = None,
        compute_metrics: ComputeMetrics | None = None, callbacks: Callbacks = None,
        optimizers: Optimizers = (None, None), optimizer_cls_and_kwargs: OptimizerClass | None = None,
        preprocess_logits_for_metrics: LogitsFunction | None = None, quantization_config: object = None,
        peft_config: PeftConfig | None = None, *, interventions: object = None, lazy: bool = False,
        **unsupported: object,
    ) -> None:  # fmt: skip
        compat.check_arguments(self, unsupported)
        in_args = (getattr(args, "model_init_kwargs", None) or {}).get("quantization_config")
        if quantization_config is not None and in_args not in (None, quantization_config):
            logger.warning("The argument quantization_config replaces the one in model_init_kwargs.")
        self._model_source, self._quantization_config, self._peft_config = model, quantization_config, peft_config
        self.processing_class, self.data_collator = processing_class, data_collator
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        self.optimizer_cls_and_kwargs, self._given_interventions = optimizer_cls_and_kwargs, interventions
        super().__init__(model_name(model), args, train_dataset, eval_dataset, callbacks, optimizers, lazy)

    # What a method defines

    def prepare_steps(self, examples: Sequence[Example], round: Round) -> Iterable[Step[TokenBatch]]:
        """Yield the optimizer steps of one round: micro-batches from `make_micro_batches`, and the step's counts."""
        raise NotImplementedError

    def loss_terms(self, batch: TokenBatch, scores: Scores) -> dict[str, Term]:
        """Return a micro-batch's loss and metrics as sums. The loop divides them by the counts that they name."""
        raise NotImplementedError

    def count_items(self, sequences: Sequence[TokenSequence]) -> dict[str, float]:
        """Return the counts that terms can be divided by."""
        trained = [tokens.num_loss_tokens for tokens in sequences]
        counts: dict[str, float] = {"tokens": sum(map(len, sequences)), "trained_tokens": sum(trained)}
        if self.is_paired:
            counts.update(pairs=len(trained) // 2, chosen_tokens=sum(trained[::2]), rejected_tokens=sum(trained[1::2]))
        return counts

    def compute_scores(self, batch: TokenBatch, hidden: Tensor, **head_options: object) -> Scores:
        """Return what `loss_terms` takes, from the LM head's input [targets, width]. By default, `TokenScores`."""
        return self.model_wrapper.score_hidden(batch, hidden, **head_options)  # type: ignore[return-value]

    def make_micro_batches(self, groups: Groups, round: Round, **extras: Sequence[ArrayLike]) -> list[TokenBatch]:
        """Return this rank's micro-batches. Each extra has values for every group; a batch gets its own groups'."""
        if self._is_padded(round):
            batches = self._padded.split(groups, round)
        else:
            batches = self.model_wrapper.local_micro_batches(groups, self._has_episodes)
        for batch, (name, by_group) in product(batches, extras.items()):
            values = torch.from_numpy(np.concatenate(list(map(np.atleast_1d, by_group[batch.groups]))))
            values = values.float() if values.is_floating_point() else values
            batch.extras[name] = to_device(values, self._policy.device)
        return batches

    # Setting up

    @scoped
    def setup_data(self) -> None:
        args, has_eval_dataset = self.args, self.eval_dataset is not None
        if args.eval_fraction and has_eval_dataset:
            raise InputError("There is an eval_dataset, so leave out eval_fraction.")
        if not has_eval_dataset and not args.eval_fraction and (args.eval_strategy != "no" or args.eval_on_start):
            raise InputError("The settings ask for evaluations, but there is no eval_dataset or eval_fraction.")
        if self._padded_reasons() or self._padded_evaluation_reason():  # This fails before any data is read.
            self._check_padded_settings()
        if not isinstance(self._peft_config, PeftConfig | None):
            raise InputError(f"peft_config must be one of peft's configs, not {type(self._peft_config).__name__}.")
        self._policy_setup = PolicySetup(self._model_source, self.processing_class, args)
        self.processing_class = self._policy_setup.processing_class
        # TRL leaves rows with images to the collator, which therefore always gets their columns.
        has_images = not {"image", "images"}.isdisjoint(getattr(self.train_dataset, "column_names", None) or ())
        keeps = self._data_collator is not None and (has_images or not args.remove_unused_columns)
        self.preprocessor = self._make_preprocessor(keeps)
        self.batch_schedule = BatchSchedule(args.examples_per_step, drop_last=args.dataloader_drop_last)
        self._load_train_dataset(self.train_dataset)
        if has_eval_dataset:
            self.eval_examples = self._load_eval_sets(self.eval_dataset)
        self._train_dataset = self._with_tokens(self._train_dataset, "train_dataset")
        self._eval_dataset = self._with_tokens(self._eval_dataset, "eval_dataset")

    @scoped
    def setup_models(self, meta: bool = False) -> None:
        check_model_config(self._policy_setup, self._peft_config is not None)
        with allow_tf32(self.args.device, False):  # Its rounding would fail the probes.
            self._load_models(meta)
        for dataset in self.loaded_datasets.values():
            self._check_dataset(dataset)
        self._plan_memory()

    def _make_preprocessor(self, keep_columns: bool) -> Preprocessor[Any]:
        return self.preprocessor_class(self.processing_class, self.args, keep_columns, **self._preprocessor_options)

    def _load_models(self, meta: bool) -> None:
        eval_sets = list(self.eval_examples.values())
        data = TokenUsage(self.preprocessor, [self.train_examples], eval_sets, self._is_stream_unread)
        self._policy = policy = Policy(self._policy_setup, self._peft_config, self._peft_task, meta, data)
        self._output_dir.base_name = policy.exporter.base.name if policy.exporter.base else ""
        self.model, self.model_wrapper = policy.model, self._wrap_policy(policy)
        runner = self.model_wrapper.runner
        self._load_balancing = LoadBalancingLoss.of(runner, self.args.router_aux_loss_coef, policy.dtype)
        self.aux_loss_enabled = self._load_balancing is not None
        self.router_aux_loss_coef = self._load_balancing.weight if self._load_balancing else 0.0
        self.model_wrapped, self.is_fsdp_enabled = self.model, policy.mesh.shards.size > 1
        self.model.add_model_tags(["burnish", "trl", _TAGS.get(self._title, self._title.lower())])
        self._padded = PaddedPath(self, self.collator_class(policy.pad_token_id, runner.vision, self.is_paired))
        self._place_interventions(self.model_wrapper, meta)
        policy.intervening_in = self._intervening_in
        self._load_other_models()
        self._components = {name: getattr(self, name, None) for name in _COMPONENTS}
        if self._reference is not None and self._reference.disables_adapter:
            self.ref_model = None  # As in TRL, an override then disables the adapter itself.

    def _settings_from_arguments(self) -> dict[str, object]:
        settings = super()._settings_from_arguments()
        if (config := self._quantization_config) is None:
            return settings
        return settings | {"model_init_kwargs": (self.args.model_init_kwargs or {}) | {"quantization_config": config}}

    def _wrap_policy(self, policy: Policy) -> CausalLM:
        model = CausalLM(policy.model, policy.dtype, self.args, policy.sharded, policy.image_tokenizer)
        found, name = model.runner.capabilities, type(model.runner.base_model).__name__
        if found.backward_problem:
            raise InputError(f"{name} cannot be trained, because its backward pass fails: {found.backward_problem}")
        if not found.is_causal:
            logger.warning(f"{name} lets a token see later ones, so its loss says little of how it predicts them.")
        return model

    def _load_other_models(self) -> None:
        """Load the method's reference, teacher or reward models."""

    def _other_weights(self) -> list[Tensor]:
        """Return the weights of those models, which the memory plan must count."""
        return [] if self._reference is None else self._reference.extra_weights()

    def _workload(self, largest: int, longest: int) -> Workload:
        """`largest` is the number of tokens in the largest example, and `longest` that in the longest sequence."""
        rows = max(map(len, map(self.preprocessor.sequences, self.train_examples[:256])), default=1)  # in an example
        padded = self.args.per_device_train_batch_size * (rows or 1) * longest
        return Workload(largest, largest * self.batch_schedule.examples, padded_tokens=padded)

    def _make_master_weights(self) -> MasterWeights:
        policy, on_host = self._policy, self.memory_plan.offloads_optimizer
        if policy.sharded.is_sharded:
            return ShardedMasterWeights(policy.sharded, policy.dtype, on_host)
        weights = MasterWeights(self.model, policy.dtype, policy.mesh, self.model_wrapper.gradient_buffers, on_host)
        if on_host:
            policy.cast_to_compute_dtype()
        return weights

    def _load_train_dataset(self, dataset: Dataset) -> None:
        self.train_examples = [] if dataset is None else self._load_dataset(dataset, "train_dataset", True)
        if dataset is not None and (held_out := self.loaded_datasets["train_dataset"].held_out) is not None:
            self.eval_examples = {"": held_out}

    def _replace_train_dataset(self, dataset: Dataset) -> None:
        self._load_train_dataset(dataset)
        self._plan_memory()

    def _check_ready(self) -> None:
        super()._check_ready()
        for name, original in self._components.items():
            if original is not None and getattr(self, name, None) not in (original, None):
                raise InputError(f"trainer.{name} was replaced, which would have no effect. Make a new trainer.")
        if self._data_collator and not self.args.remove_unused_columns and not self.preprocessor.keep_columns:
            raise InputError("For a data_collator to get the other columns, pass it when you make the trainer.")
        if self._padded_reasons() != self._planned_reasons:
            self._plan_memory()

    def _check_dataset(self, dataset: LoadedDataset) -> None:
        if (limit := position_limit(self.model)) is not None and (tokens := dataset.stats.longest) > limit:
            raise InputError(f"A row has {tokens:,} tokens, but the model has {limit:,} positions. Lower max_length.")
        if self._is_set_up:  # The embeddings were fitted to the first datasets.
            TokenUsage(self.preprocessor, [], [dataset.items]).check_fits(self.model, self._policy.tokenizer)

    def _check_window(self, examples: Sequence[Example]) -> None:
        super()._check_window(examples)
        self._policy.report_late_tokens(TokenUsage(self.preprocessor, [examples]))

    @scoped
    def _plan_memory(self) -> None:
        args, policy = self.args, self._policy
        self._planned_reasons = reasons = self._padded_reasons()
        if reasons or self._padded_evaluation_reason():
            self._check_padded_settings()
        if reasons:
            costs = "It forms full logits, and its memory and results may depend on per_device_train_batch_size."
            logger.info(f"Using the padded path, because {' and '.join(reasons)}. {costs}")
        elif reason := self._padded_evaluation_reason():
            logger.info(f"Evaluation pads its rows and forms full logits, because {reason}.")
        stats = self.loaded_datasets["train_dataset"].stats if len(self.train_examples) else None
        workload = self._workload(stats.largest, stats.longest) if stats else self._workload(0, 0)
        workload = workload if reasons else replace(workload, padded_tokens=0)
        is_pooled = self._load_balancing is not None
        workload = replace(workload, image_tokens=stats.image_tokens if stats else 0, prefers_one_batch=is_pooled)
        on_host = self.memory_plan.offloads_optimizer if self._is_set_up else None  # The masters cannot move any more.
        others = self._other_weights()
        self._planner = MemoryPlanner(self.model_wrapper, policy.device, policy.dtype, args, workload, others)
        self._apply_plan(self._planner.plan(on_host))
        logger.info(str(self.memory_plan))

    def _apply_plan(self, plan: MemoryPlan) -> None:
        self.memory_plan = plan
        self.model_wrapper.apply_memory_plan(plan)

    # Running a step

    def iter_steps(self, examples: Sequence[Example], round: Round) -> Iterator[Step[Any]]:
        size = self.args.examples_per_step if self.batch_schedule.is_on_policy else len(examples)
        substeps = math.ceil(size / self.args.examples_per_micro_step)
        is_collated, self._step_began = isinstance(examples[0], Collated), time.perf_counter()
        for step in [self._padded.unpad_step(examples)] if is_collated else self.prepare_steps(examples, round):
            moe = self._load_balancing
            routing = {} if moe is None else moe.count_routing(step.batches, not self._is_padded(round))
            num_dummies = sum(batch.is_dummy for batch in step.batches)
            step = replace(step, counts=step.counts | routing, dummy_batches=num_dummies, substeps=substeps)
            yield self._padded.pad_step(step, examples, round) if self._is_padded(round) else step
            self._step_began = time.perf_counter()

    def run_batch(self, batch: TokenBatch | PaddedBatch, backward: Backward | None) -> dict[str, Term]:
        runner, alpha = self.model_wrapper.runner, self.args.neftune_noise_alpha if self.model.training else None
        with noisy_embeddings(runner, alpha, self.args.seed, self.state.global_step) if alpha else nullcontext():
            if isinstance(batch, PaddedBatch):
                return self._padded.run_batch(batch, backward)
            terms = self.packed_terms(batch)
        if backward is not None:
            backward(terms)
        return terms

    def packed_terms(self, batch: TokenBatch, **score_options: object) -> dict[str, Term]:
        """Run the model on a packed micro-batch, and return its terms."""
        moe = self._load_balancing
        (hidden, *router_logits), watched = self._read_watching(batch, *([moe.hook_point] if moe else []))
        terms = watch_terms(watched) | ({"aux_loss": moe.term(batch, *router_logits)} if moe else {})
        return terms | self.loss_terms(batch, self.compute_scores(batch, hidden, **score_options))

    def padded_terms(self, model: nn.Module, rows: Unpadded, **score_options: object) -> TermsAndOutputs:
        """Run the ordinary model on padded rows, and return the same terms, with the model's outputs."""
        moe = self._load_balancing
        inputs = rows.model_inputs | {"use_cache": False} | ({"output_router_logits": True} if moe else {})
        outputs, watched = self._call_watching(lambda: model(**inputs), rows)
        terms = watch_terms(watched)
        if moe is not None:
            terms["aux_loss"] = moe.term(rows.batch, rows.at_tokens(torch.cat(outputs.router_logits, dim=-1)))
        scores = self._scores_from_logits(rows, outputs.logits, **score_options)
        return terms | self.loss_terms(rows.batch, scores), outputs

    def _scores_from_logits(self, rows: Unpadded, logits: Tensor, **score_options: object) -> Scores:
        return self.compute_scores(rows.batch, rows.at_targets(logits), **FULL_LOGITS, **score_options)

    def after_optimizer_step(self) -> None:
        if (vision := self.model_wrapper.runner.vision) is not None:
            vision.clear_cache()
        if self._is_online:
            self._metrics["train"]["step_time"].append(time.perf_counter() - self._step_began)
        if (interval := self.args.torch_empty_cache_steps) and (self.state.global_step + 1) % interval == 0:
            getattr(torch.get_device_module(self._policy.device), "empty_cache", lambda: None)()

    def _run_totals(self) -> dict[str, float]:
        weights = self.model.num_parameters(exclude_embeddings=True)
        self.state.total_flos = 6.0 * weights * self.state.num_input_tokens_seen  # This is transformers' estimate.
        return {"total_flos": self.state.total_flos}

    def recover(self) -> None:
        for model in self._wrappers():
            model.runner.sharded.recover()
        self.model.zero_grad()

    def _wrappers(self) -> list[CausalLM]:
        return [self.model_wrapper, *([] if self._reference is None else [self._reference.model])]

    def reduce_memory(self) -> bool:
        if (plan := self._planner.reduce(self.memory_plan)) is not None:
            self._apply_plan(plan)
            logger.info(str(plan))
        return plan is not None

    # Saving

    def export(self, folder: Path, exact: bool = False) -> None:
        self._policy.exporter.export(folder, exact)

    def _first_not_finite(self) -> str:
        exporter = self._policy.exporter
        return exporter.sample_shards() if self._policy.sharded.exports_shards else super()._first_not_finite()

    def _write_raw(self, file: Path) -> None:
        if self._policy.sharded.exports_shards:
            self._policy.exporter.write_trained_shards(file)
        else:
            super()._write_raw(file)

    def _export_settings(self, folder: Path) -> None:
        self._policy.exporter.export_settings(folder)

    def _check_export(self, folder: Path) -> None:
        self._policy.check_export(folder, self._sharded_logits)

    def _write_result(self, folder: Path, with_card: bool) -> None:
        self._policy.follow_unloading()
        super()._write_result(folder, with_card)
        if self.args.merge_adapter and self._policy.exporter.base:
            self._policy.export_merged(folder, folder / MERGED)

    def _adapter(self) -> AdapterSummary | None:
        return self._policy.adapter_summary

    def _with_full_model(self, action: Callable[[], Result]) -> Result | None:
        runner = self.model_wrapper.runner
        if runner.sharded.is_sharded:  # It runs only on all ranks together, and the main process saves alone.
            ids = self._policy.probe_ids.to(runner.device)
            with torch.no_grad(), eval_mode(self.model), self._intervening(False):
                (logits,) = runner.call(runner.default_attention, [runner.logits_hook_point], {"input_ids": ids}, 0)
            self._sharded_logits = logits.float().cpu()
        return super()._with_full_model(action)

    def checkpoint_identity(self) -> dict[str, str]:
        frozen = {"frozen weights": self._policy.frozen_fingerprint}
        return super().checkpoint_identity() | frozen | adapter_settings(self.model)

    def checkpoint_layout(self) -> dict[str, int]:
        return dict(zip(_LAYOUT_KEYS, astuple(self.model_wrapper.budget), strict=True))

    def restore_layout(self, saved: Mapping[str, Any]) -> None:
        budget = TokenBudget(*(saved.get(key, value) for key, value in self.checkpoint_layout().items()))
        self._apply_plan(self._planner.with_budget(self.memory_plan, budget))
