"""The base classes of the methods that learn from the model's own completions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor

from burnish.config.online import GroupConfig, RewardedConfig, SamplingConfig
from burnish.data.prompts import Prompt, PromptPreprocessor
from burnish.data.sequence import TokenSequence
from burnish.kernels.lm_head import TokenScores
from burnish.kernels.paged import PAGE_SIZE
from burnish.models import ModelSource, ProcessingClass, Reference, ReferenceModule, TokenBatch, Workload
from burnish.rollout.generator import RolloutGenerator, count_tokens
from burnish.rollout.rewards import (
    CompletionGroup,
    RewardArray,
    RewardFunction,
    RewardFunctions,
    RewardModelFunction,
    resolve_reward_funcs,
)
from burnish.rollout.sampler import LocalSampler, Sampler
from burnish.rollout.vllm import VLLMSampler
from burnish.trainers import compat
from burnish.trainers.base import Callbacks, Dataset, Optimizers, scoped
from burnish.trainers.collators import CompletionCollator
from burnish.trainers.logps import LogpsMixin
from burnish.trainers.model_trainer import Scores
from burnish.trainers.sync import SyncingTrainer
from burnish.training.callbacks import Logs
from burnish.utils import InputError, logger
from burnish.utils.terms import MAX, MIN, BatchSchedule, Round, Step, Term, metric
from burnish.utils.transfers import to_device

Config = TypeVar("Config", bound=SamplingConfig)
RewardFuncs: TypeAlias = RewardFunction | ModelSource | Sequence[RewardFunction | ModelSource] | None
WeightsAndMetrics = tuple[Tensor, dict[str, Term]]
GroupArgs = TypeVar("GroupArgs", bound=GroupConfig)
_CLIP_METRICS = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean")
_CLIP_EXTREMES = ("clip_ratio/low_min", "clip_ratio/high_max")


class OnlineTrainer(SyncingTrainer[Config, Prompt, Scores]):
    """Adds a sampler, reward functions, a reference, and the correction for a sampler whose numerics differ."""

    preprocessor_class = PromptPreprocessor
    collator_class = CompletionCollator
    _is_online = True
    _unsupported_overrides = compat.TRAINER_METHODS + compat.LOADER_METHODS + compat.ONLINE_METHODS
    _group_size = 1  # completions for every prompt
    _reward_funcs: RewardFuncs = None
    _reward_tokenizers: object = None
    _reward_functions: RewardFunctions | None = None
    temperature = compat.setting("temperature", is_fixed=True)
    max_completion_length = compat.setting("max_completion_length", is_fixed=True)

    def create_sampler(self) -> Sampler:
        """Return the sampler that the settings ask for: the built-in one, or a vLLM server's."""
        args, model = self.args, self.model_wrapper
        if not args.use_vllm and (args.vllm_server_base_url or args.vllm_mode == "server"):
            logger.warning("Without use_vllm, samples come from the built-in sampler and not from the server.")
        if args.use_vllm and args.server_url is None:
            logger.info("use_vllm with vllm_mode='colocate' samples with the built-in sampler; vLLM is not started.")
        return VLLMSampler(self._policy, model, args, self.state) if args.server_url else LocalSampler(model)

    @scoped
    def setup_models(self, meta: bool = False) -> None:
        if isinstance(self.args, RewardedConfig):  # A mistake in the rewards shows before the policy is loaded.
            sources = self._reward_funcs or getattr(self.args, "reward_model_path", None)
            self.reward_funcs = resolve_reward_funcs(sources, self._reward_tokenizers, self._policy_setup, meta)
            self._reward_functions = RewardFunctions(self.reward_funcs, self.args.reward_weights, self.state)
            self.reward_func_names = list(self._reward_functions.names)
            self.reward_weights = torch.tensor(self.args.reward_weights or [1.0] * len(self.reward_funcs))
            is_model = (each if isinstance(each, RewardModelFunction) else None for each in self.reward_funcs)
            self.reward_processing_classes = [model and model.processing_class for model in is_model]
        super().setup_models(meta)

    @scoped
    def setup_training(self, sampler: Sampler | None = None) -> None:
        """Also make the rollout generator, with `sampler` in place of `create_sampler()` if one is given."""
        self._make_generator(sampler or self.create_sampler())
        self._corrects_sampler = self.args.server_url is not None and self.args.vllm_importance_sampling_correction
        if self._corrects_sampler and self._generator.sampling.truncates_distribution:
            self._corrects_sampler = False
            cause = "With top_k, top_p, min_p or repetition_penalty, the server's log-probs are not the policy's"
            logger.warning(f"{cause}, so there is no importance correction.")
        super().setup_training()

    def count_items(self, sequences: Sequence[TokenSequence]) -> dict[str, float]:
        counts = super().count_items(sequences)
        return counts | {"computed_tokens": counts["trained_tokens"]}  # GRPO computes fewer than it trains.

    def checkpoint_identity(self) -> dict[str, str]:
        reference = {} if self._reference is None else {"reference": self._reference.fingerprint}
        return super().checkpoint_identity() | reference

    @torch.no_grad()
    def _server_weights(self, batch: TokenBatch, hidden: Tensor, **head_options: object) -> WeightsAndMetrics:
        """Return `importance_weights` for a loss that does not itself score tokens as the sampler does."""
        if self.args.server_url is None:
            return torch.ones_like(batch.targets, dtype=torch.float32), {}
        scores = self.model_wrapper.score_hidden(batch, hidden, **head_options | self._head_options)
        return importance_weights(batch, scores.logprobs, self.args, self._corrects_sampler)

    @property
    def _head_options(self) -> dict[str, Any]:
        """The temperature and suppressed tokens, which define the policy and so apply to scoring too."""
        return self._generator.sampling.head_options

    def _make_generator(self, sampler: Sampler) -> None:
        rewards = self._reward_functions
        self._generator = RolloutGenerator(self._policy, sampler, rewards, self.state, self.train_examples)

    def _replace_train_dataset(self, dataset: Dataset) -> None:
        super()._replace_train_dataset(dataset)
        self._make_generator(self._generator.sampler)

    def _check_overrides(self) -> None:
        given = {name: getattr(self, name) for name in ("compute_metrics", "preprocess_logits_for_metrics")}
        compat.check_arguments(self, {"data_collator": self._data_collator} | given)
        super()._check_overrides()

    def _other_weights(self) -> list[Tensor]:
        return (self._reward_functions.model_weights if self._reward_functions else []) + super()._other_weights()

    def _workload(self, largest: int, longest: int) -> Workload:
        args, prompts = self.args, self.batch_schedule.examples
        sequence, group = largest + args.max_completion_length, largest + self._group_size * args.max_completion_length
        padded = args.per_device_train_batch_size * sequence * (1 + self.is_paired)
        workload = Workload(group if self.is_paired else sequence, group * prompts, group, padded_tokens=padded)
        if args.server_url:
            return workload
        # A prompt and each of its completions may end in a page that is nearly empty.
        least, most = sequence + 2 * PAGE_SIZE, (group + (1 + self._group_size) * PAGE_SIZE) * prompts
        return replace(workload, min_cache_tokens=least, max_cache_tokens=most, sequences=self._group_size * prompts)

    def _plan_memory(self) -> None:
        try:
            super()._plan_memory()
        except InputError as error:
            if "use shorter rows" not in str(error) or not len(self.train_examples):
                raise
            longest = max(self.train_examples, key=lambda prompt: len(prompt.ids))
            raise InputError(
                f"{error} The longest prompt is in {longest.row.place}, with {len(longest.ids):,} tokens."
            ) from None


def importance_weights(batch: TokenBatch, logprobs: Tensor, args: SamplingConfig, corrects: bool) -> WeightsAndMetrics:
    """Return weights [targets] that correct for the sampler's numerics, or ones without `corrects`, and their metrics.

    `logprobs` [targets] are the trainer's, from the weights with which the completions were sampled.
    """
    gaps = (logprobs.detach() - batch.extras["sampling_per_token_logps"]).nan_to_num(0.0)  # NaN was not sampled.
    terms = {"sampling/sampling_logp_difference/mean": metric(gaps.abs(), per="computed_tokens")}
    if not corrects:
        return torch.ones_like(gaps), terms
    level, _, mode = args.vllm_importance_sampling_mode.partition("_")
    ratios = (batch.sum_by_sequence(gaps)[batch.sequence_ids] if level == "sequence" else gaps).exp()
    low, high = args.vllm_importance_sampling_clip_min or 0.0, args.vllm_importance_sampling_clip_max or math.inf
    weights = ratios.clamp(low, high)
    weights = torch.where(weights == ratios, ratios, 0) if mode == "mask" else weights
    return weights, terms | {
        "sampling/sampling_logp_difference/max": metric(gaps.abs().max(), per=MAX),
        "sampling/importance_sampling_ratio/min": metric(weights.min(), per=MIN),
        "sampling/importance_sampling_ratio/mean": metric(weights, per="computed_tokens"),
        "sampling/importance_sampling_ratio/max": metric(weights.max(), per=MAX),
        "sampling/raw_importance_sampling_ratio/min": metric(ratios.min(), per=MIN),
        "sampling/raw_importance_sampling_ratio/mean": metric(ratios, per="computed_tokens"),
        "sampling/raw_importance_sampling_ratio/max": metric(ratios.max(), per=MAX),
        "sampling/frac_modified_importance_sampling_ratio": metric(weights != ratios, per="computed_tokens"),
    }


class GroupTrainer(OnlineTrainer[GroupArgs, TokenScores], LogpsMixin):
    """A round samples `num_generations` completions for each of its prompts, and gives one or more steps."""

    beta, epsilon_low = compat.setting("beta"), compat.setting("epsilon")
    epsilon_high = compat.setting("epsilon_high", default=lambda args: args.epsilon)
    num_generations = compat.setting("num_generations", is_fixed=True)

    def __init__(
        self, model: ModelSource, reward_funcs: RewardFuncs = None, args: GroupArgs | None = None,
        train_dataset: Dataset = None, eval_dataset: Dataset = None, processing_class: ProcessingClass | None = None,
        reward_processing_classes: object = None, callbacks: Callbacks = None, optimizers: Optimizers = (None, None),
        quantization_config: object = None, peft_config: PeftConfig | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        self._reward_funcs, self._reward_tokenizers = reward_funcs, reward_processing_classes
        super().__init__(
            model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, processing_class=processing_class,
            callbacks=callbacks, optimizers=optimizers, quantization_config=quantization_config,
            peft_config=peft_config, **kwargs,
        )  # fmt: skip

    def setup_data(self) -> None:
        super().setup_data()
        args = self.args
        self._group_size = args.num_generations
        steps = args.completions_per_round // args.examples_per_step * args.num_iterations
        prompts = args.completions_per_round // args.num_generations
        self.batch_schedule = BatchSchedule(prompts, steps, drop_last=True, is_on_policy=True)

    def compute_advantages(self, rewards: RewardArray, batches: Sequence[TokenBatch]) -> RewardArray:
        """Return advantages from rewards of [prompts, completions]. With a reference, `batches` hold its log-probs."""
        raise NotImplementedError

    def prepare_steps(self, examples: Sequence[Prompt], round: Round) -> Iterator[Step[TokenBatch]]:
        args = self.args
        groups, metrics = self._generate_groups(examples, round)
        rewards = self._combined_rewards(groups)
        completions = [completion for group in groups for completion in group.completions]
        is_masked = [args.mask_truncated_completions and completion.is_truncated for completion in completions]
        lengths = np.where(is_masked, 0, [len(completion.ids) for completion in completions])
        is_computed = lengths > 0
        if not self._needs_every_completion(round):
            is_computed &= self.compute_advantages(rewards, []).ravel() != 0  # The others have no gradient.

        num_steps = max(len(completions) // args.examples_per_step, 1) if round.training else 1
        step_indices = np.array_split(np.arange(len(completions)), num_steps)
        computed_indices = [indices[is_computed[indices]].tolist() for indices in step_indices]
        steps = [self._make_batches(groups, indices, round) for indices in computed_indices]
        batches = [batch for step in steps for batch in step]
        advantages = to_device(
            self.compute_advantages(rewards, batches).ravel().astype(np.float32), self._policy.device
        )
        for batch in batches:
            batch.extras["advantages"] = advantages[batch.extras["completion_indices"]]
            batch.extras["num_items_in_batch"] = torch.tensor(lengths.sum())  # TRL's overrides read it.

        new_tokens = count_tokens(groups)
        for _ in range(args.num_iterations if round.training else 1):
            for indices, in_batches, step in zip(step_indices, computed_indices, steps, strict=True):
                trained, computed = int(lengths[indices].sum()), int((lengths * is_computed)[indices].sum())
                counts = {"tokens": new_tokens, "trained_tokens": trained, "computed_tokens": computed}
                counts["computed_completions"] = int(is_computed[indices].sum())
                self._before_step(groups, in_batches, step, round)
                yield Step(step, self._denominators(len(indices), int(lengths.sum()) / num_steps) | counts, metrics)
                new_tokens = 0

    def count_items(self, sequences: Sequence[TokenSequence]) -> dict[str, float]:
        counts = super().count_items(sequences) | {"computed_completions": len(sequences)}
        return counts | self._denominators(len(sequences), counts["trained_tokens"])

    def compute_scores(self, batch: TokenBatch, hidden: Tensor, **head_options: object) -> TokenScores:
        return super().compute_scores(batch, hidden, **head_options, **self._head_options)

    def clipped_loss(
        self, ratios: Tensor, advantages: Tensor, weights: Tensor | float, per: str, max_ratio: float | None = None,
        by_completion: Callable[[Tensor], Tensor] = Tensor.float,
    ) -> tuple[Tensor, dict[str, Term]]:  # fmt: skip
        """Return PPO's loss for every ratio, and how often it clips. A ratio counts as `weights` of one `per`.

        `by_completion` turns a mask of the ratios into each completion's share of them.
        """
        low, high = 1 - self.epsilon_low, 1 + self.epsilon_high
        is_low, is_high = (ratios < low) & (advantages < 0), (ratios > high) & (advantages > 0)
        masks = zip(_CLIP_METRICS, (is_low, is_high, is_low | is_high), strict=True)
        capped = ratios if max_ratio is None else ratios.clamp(max=max_ratio)
        losses = -torch.minimum(capped * advantages, ratios.clamp(low, high) * advantages)
        extremes = metric(by_completion(is_low).min(), MIN), metric(by_completion(is_high).max(), MAX)
        means = {name: metric(mask * weights, per) for name, mask in masks}
        return losses, means | dict(zip(_CLIP_EXTREMES, extremes, strict=True))

    def _combined_rewards(self, groups: Sequence[CompletionGroup]) -> RewardArray:
        """Return one reward for each completion, as [prompts, completions]."""
        return np.stack([group.rewards for group in groups])

    def _needs_every_completion(self, round: Round) -> bool:
        """Return whether a completion without an advantage has to go through the model too."""
        return self._reference is not None or self._load_balancing is not None or self._is_padded(round)

    def _before_step(
        self, groups: Sequence[CompletionGroup], indices: list[int], batches: Sequence[TokenBatch], round: Round
    ) -> None:
        """Add to the micro-batches of the completions at `indices` what depends on the step's first weights."""

    def _denominators(self, completions: int, mean_trained_tokens: float) -> dict[str, float]:
        max_tokens = completions * self.args.max_completion_length
        return {"completions": completions, "mean_trained_tokens": mean_trained_tokens, "max_tokens": max_tokens}

    def _generate_groups(self, prompts: Sequence[Prompt], round: Round) -> tuple[list[CompletionGroup], Logs]:
        args = self.args
        size = args.num_generations if round.training else args.num_generations_eval or args.num_generations
        groups, metrics = self._generator.generate(prompts, round, size)
        if args.dynamic_sampling and round.training:
            replaced = self._generator.resample_tied_groups(groups, round, args.dynamic_sampling_attempts)
            metrics["frac_groups_replaced"] = replaced / len(groups)
        self._generator.report(groups, round, self.batch_schedule.steps)
        # A step whose completions are all skipped still logs these.
        return groups, metrics | dict.fromkeys([*_CLIP_METRICS, *_CLIP_EXTREMES, *(["kl"] if args.beta else [])], 0.0)

    def _make_batches(self, groups: list[CompletionGroup], indices: list[int], round: Round) -> list[TokenBatch]:
        """Return micro-batches of some completions, with the log-probs that must be known before the weights move."""
        pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
        sequences = [[pairs[index][0].sequence.with_completion(pairs[index][1].ids)] for index in indices]
        logps = [pairs[index][1].logprobs for index in indices]
        batches = self.make_micro_batches(sequences, round, completion_indices=indices, sampling_per_token_logps=logps)
        for batch in batches:
            if self._needs_old_logps(round):  # The sampler's differ by rounding, which a tight clip takes for change.
                batch.extras["old_per_token_logps"] = self._current_scores(batch, round).logprobs
            if self._reference is not None:
                batch.extras["ref_per_token_logps"] = self._reference.logprobs(batch, **self._head_options)
        return batches

    def _needs_old_logps(self, round: Round) -> bool:
        return self.batch_schedule.steps > 1  # With one step, they are those of the step itself.

    @torch.no_grad()
    def _current_scores(self, batch: TokenBatch, round: Round) -> TokenScores:
        """Score on the path that will train, so that the first step's ratios are exactly 1."""
        if not self._is_padded(round):
            return self.model_wrapper.score(batch, **self._head_options)
        collator = self._padded.collator
        rows = collator.uncollate(self._prepare_inputs(collator.collate(batch, ())))
        with self.model_wrapper.runner.unpacked_forward(0):
            return self._scores_from_logits(rows, self.model(**rows.model_inputs, use_cache=False).logits)

    def _load_other_models(self) -> None:
        self._reference = Reference.of(self._policy, self.model_wrapper, None) if self.args.beta else None
        self.ref_model = self._reference and ReferenceModule(self._reference)
