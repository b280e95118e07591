"""`GroupTrainer`, the base of the methods that compare several completions of a prompt."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor

from burnish.config.online import GroupConfig
from burnish.data.messages import Text
from burnish.data.prompts import Prompt, PromptPreprocessor
from burnish.data.response_templates import was_added
from burnish.data.sequence import TokenSequence
from burnish.data.tokenization import ProcessingClass, TextTokenizer
from burnish.kernels.lm_head import TokenScores
from burnish.models import ModelSource, Reference, ReferenceModule, TokenBatch
from burnish.rollout.agents import Agent, EpisodeGenerator, GeneratorArguments
from burnish.rollout.environments import EMPTY_PROMPT, EnvironmentFactory, Toolbox, ToolPromptPreprocessor
from burnish.rollout.groups import CompletionGroup, RewardArray, ScoredGroups, count_tokens
from burnish.rollout.requests import Completion, Sampler
from burnish.rollout.reward_models import RewardFunction
from burnish.rollout.tool_calls import Tool
from burnish.trainers import compat
from burnish.trainers.base import Callbacks, Dataset, Optimizers
from burnish.trainers.logps import LogpsMixin
from burnish.trainers.online import OnlineTrainer, RewardFuncs
from burnish.training.callbacks import Logs
from burnish.training.data_order import DataOrder
from burnish.utils import InputError
from burnish.utils.terms import MAX, MIN, BatchSchedule, Round, Step, Term, metric
from burnish.utils.transfers import to_device

RolloutFunc = Callable[[list[Text], Any], Mapping[str, Any]]  # It gets the prompts and the trainer.
GroupArgs = TypeVar("GroupArgs", bound=GroupConfig)
_CLIP_METRICS = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean")
_CLIP_EXTREMES = ("clip_ratio/low_min", "clip_ratio/high_max")


class GroupTrainer(OnlineTrainer[GroupArgs, TokenScores], LogpsMixin):
    """The base of GRPO and RLOO, which compare several completions of a prompt.

    A round samples `num_generations` completions for each of its prompts, and gives one or more steps.
    """

    beta, epsilon_low = compat.setting("beta"), compat.setting("epsilon")
    epsilon_high = compat.setting("epsilon_high", default=lambda args: args.epsilon)
    num_generations = compat.setting("num_generations", is_fixed=True)

    def __init__(
        self, model: ModelSource, reward_funcs: RewardFuncs = None, args: GroupArgs | None = None,
        train_dataset: Dataset = None, eval_dataset: Dataset = None, processing_class: ProcessingClass | None = None,
        reward_processing_classes: object = None, callbacks: Callbacks = None, optimizers: Optimizers = (None, None),
        quantization_config: object = None, peft_config: PeftConfig | None = None,
        tools: Iterable[Tool] | None = None, rollout_func: RolloutFunc | None = None,
        environment_factory: EnvironmentFactory = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        if not (rollout_func is None or callable(rollout_func)):
            raise InputError(f"rollout_func must be a function, not {type(rollout_func).__name__}.")
        self._toolbox, self.rollout_func = Toolbox(tools, environment_factory), rollout_func
        self.tools, self.environment_factories = self._toolbox.all_tools, self._toolbox.factories or None
        self._reward_funcs, self._reward_tokenizers = reward_funcs, reward_processing_classes
        super().__init__(
            model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, processing_class=processing_class,
            callbacks=callbacks, optimizers=optimizers, quantization_config=quantization_config,
            peft_config=peft_config, **kwargs,
        )  # fmt: skip

    @property
    def environments(self) -> list[Any] | None:
        """The environment of each of this process's episodes that began last, as a `rollout_func` needs them."""
        return self._toolbox.latest

    def setup_data(self) -> None:
        args, toolbox = self.args, self._toolbox
        if self._train_dataset is None and toolbox.has_environments and not toolbox.is_routed and args.max_steps > 0:
            self._train_dataset = [{"prompt": EMPTY_PROMPT}] * (args.completions_per_round // args.num_generations)
        super().setup_data()
        self._has_episodes = bool(self.tools or toolbox.has_environments or self.rollout_func)
        self._group_size = args.num_generations
        prompts = args.completions_per_round // args.num_generations
        self.batch_schedule = BatchSchedule(prompts, args.steps_per_round, drop_last=True, is_on_policy=True)

    def _make_preprocessor(self, keep_columns: bool) -> PromptPreprocessor:
        if not (self.tools or self._toolbox.has_environments):
            return PromptPreprocessor(self.processing_class, self.args, keep_columns)
        return ToolPromptPreprocessor(self.processing_class, self.args, keep_columns, self._toolbox)

    def _further_rewards(self) -> list[RewardFunction]:
        return self._toolbox.reward_functions

    def _make_generator(self, sampler: Sampler) -> None:
        if self._has_episodes or was_added(self._policy.tokenizer):
            self._generator = EpisodeGenerator(*self._generator_arguments(sampler, self.preprocessor.text))
        else:
            super()._make_generator(sampler)

    def _generator_arguments(self, sampler: Sampler, text: TextTokenizer) -> GeneratorArguments:
        assert self._reward_functions is not None
        rollout_func = self.rollout_func and self._call_rollout_func
        # A padded row cannot hold branches, so there an episode only grows, as it does in TRL.
        agent = Agent(self._toolbox, text, rollout_func, may_rewrite=lambda: not self._padded_reasons())
        return self._policy, sampler, self._reward_functions, self.state, self.train_examples, agent

    def _call_rollout_func(self, prompts: list[Text]) -> Mapping[str, Any]:
        assert self.rollout_func is not None
        runner = self.model_wrapper.runner
        with torch.no_grad(), runner.unpacked_forward(0):
            output = self.rollout_func(prompts, self)
        runner.sharded.reshard()
        return output

    def _make_order(self) -> DataOrder[Prompt]:
        if not len(self.train_examples) and self._toolbox.has_environments:
            need = "with the column environment" if self._toolbox.is_routed else "or max_steps"
            raise InputError(f"To train in this environment_factory's environments, give a train_dataset {need}.")
        return super()._make_order()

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
        if self._has_episodes:  # Those that begin alike then meet in a micro-batch, which computes that part once.
            size = len(groups[0].completions)
            for indices in computed_indices:
                indices.sort(key=lambda index: groups[index // size].sequences(index % size)[-1].ids.tobytes())
        steps = [self._make_batches(groups, indices, round) for indices in computed_indices]
        batches = [batch for step in steps for batch in step]
        on_host = self.compute_advantages(rewards, batches).ravel().astype(np.float32)
        advantages = to_device(on_host, self._policy.device)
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
        return bool(self._reference or self._load_balancing or self._watches) or self._is_padded(round)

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
        groups, metrics = self._sample_groups(prompts, round, size)
        if args.dynamic_sampling and round.training:
            spare = self._order.examples_near(round) if self.is_in_train else self.train_examples
            replaced = self._generator.resample_tied_groups(groups, round, args.dynamic_sampling_attempts, spare)
            metrics["frac_groups_replaced"] = replaced / len(groups)
        self._generator.report(groups, round, self.batch_schedule.steps)
        # A step whose completions are all skipped still logs these.
        return groups, metrics | dict.fromkeys([*_CLIP_METRICS, *_CLIP_EXTREMES, *(["kl"] if args.beta else [])], 0.0)

    def _sample_groups(self, prompts: Sequence[Prompt], round: Round, size: int) -> ScoredGroups:
        return self._generator.generate(prompts, round, size)

    def _make_batches(self, groups: list[CompletionGroup], indices: list[int], round: Round) -> list[TokenBatch]:
        """Return micro-batches of some completions, with the log-probs that must be known before the weights move."""
        size = len(groups[0].completions)
        sequences = [groups[index // size].sequences(index % size) for index in indices]
        extras = self._sampler_extras([groups[index // size].completions[index % size] for index in indices])
        batches = self.make_micro_batches(sequences, round, completion_indices=indices, **extras)
        for batch in batches:
            if self._needs_old_logps(round):  # The sampler's differ by rounding, which a tight clip takes for change.
                batch.extras["old_per_token_logps"] = self._current_scores(batch, round).logprobs
            if self._reference is not None:
                batch.extras["ref_per_token_logps"] = self._reference.logprobs(batch, **self._head_options)
        return batches

    def _sampler_extras(self, completions: Sequence[Completion]) -> dict[str, list[np.ndarray]]:
        return {"sampling_per_token_logps": [completion.logprobs for completion in completions]}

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
