"""What GRPO and RLOO share: groups of samples become steps on a clipped ratio."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burnish.config.online import GroupConfig
from burnish.data.prompts import Prompt
from burnish.methods.importance import importance
from burnish.methods.online import OnlineMethod, Setting
from burnish.models.batch import TokenBatch
from burnish.models.policy import Policy
from burnish.models.reference import Reference
from burnish.rollout.advantages import RewardArray
from burnish.rollout.generator import count_tokens, join_completion
from burnish.rollout.rewards import CompletionGroup
from burnish.utils.terms import BatchSchedule, Round, Step, Term, metric

_CLIP_METRICS = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean")


@dataclass(frozen=True)
class Placed:
    """A micro-batch, and the numbers that its samples have in the round."""

    samples: list[int]
    batch: TokenBatch


class GroupMethod(OnlineMethod):
    def __init__(self, policy: Policy, args: GroupConfig, setting: Setting) -> None:
        super().__init__(policy, args, setting)
        self._group_args = args
        parts = args.completions_per_round // args.examples_per_step
        self.batch_schedule = BatchSchedule(
            args.completions_per_round // args.num_generations, parts * args.num_iterations, drop_last=True
        )
        self.reference = Reference.of(policy, self.model, None) if args.beta else None
        self.needs_old_logprobs = self.batch_schedule.steps > 1  # else they are those of the step itself
        self.ratio_range = (1 - args.epsilon, 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high))

    @property
    def group_size(self) -> int:
        return self._group_args.num_generations

    @abstractmethod
    def advantages(self, rewards: RewardArray, placed: list[Placed]) -> RewardArray:
        """From rewards of [groups, samples]. `placed` holds log-probs if there is a reference."""

    def prepare(self, rows: list[Prompt], round: Round) -> Iterator[Step[TokenBatch]]:
        args = self._group_args
        size = args.num_generations if round.training else args.num_generations_eval or args.num_generations
        groups, metrics = self.generator.generate(rows, round, size)
        if args.dynamic_sampling and round.training:
            replaced = self.generator.resample_tied_groups(groups, round, args.dynamic_sampling_attempts)
            metrics["frac_groups_replaced"] = replaced / len(groups)
        self.generator.report(groups, round, self.batch_schedule.steps, args.mask_truncated_completions)
        metrics |= dict.fromkeys([*_CLIP_METRICS, *(["kl"] if args.beta else [])], 0.0)  # unless a term says more

        samples = [sample for group in groups for sample in group.completions]
        lengths = np.array(
            [0 if args.mask_truncated_completions and each.is_truncated else len(each.ids) for each in samples]
        )
        rewards, is_used = np.stack([group.rewards for group in groups]), lengths > 0
        if self.reference is None and self.load_balancing is None:  # then a sample without advantage has no gradient
            is_used &= self.advantages(rewards, []).ravel() != 0
        parts = np.arange(len(samples)).reshape(-1, args.examples_per_step if round.training else len(samples))
        steps = [self._place(groups, part[is_used[part]].tolist()) for part in parts]
        advantages = self.advantages(rewards, [each for step in steps for each in step]).ravel()
        for placed in (each for step in steps for each in step):
            placed.batch.extras["advantages"] = self.column([advantages[placed.samples]])

        tokens = count_tokens(groups)
        for _ in range(args.num_iterations if round.training else 1):
            for part, step in zip(parts, steps, strict=True):
                counts = {
                    "tokens": tokens,
                    "samples": len(part),
                    "trained_tokens": int(lengths[part].sum()),
                    "mean_trained_tokens": int(lengths.sum()) / len(parts),  # over the steps of the round
                    "computed_tokens": int(lengths[part][is_used[part]].sum()),
                    "possible_tokens": len(part) * args.max_completion_length,
                }
                yield self.step([each.batch for each in step], counts, metrics)
                tokens = 0

    def _place(self, groups: list[CompletionGroup], numbers: list[int]) -> list[Placed]:
        """Micro-batches of some samples, with the log-probs that must be known before the weights move."""
        found = [
            (groups[group], sample) for group, sample in (divmod(each, len(groups[0].completions)) for each in numbers)
        ]
        parts = self.model.local_micro_batches(
            [[join_completion(group.prompt, group.completions[sample])] for group, sample in found]
        )
        for run, batch in parts:
            batch.extras["sampler_logprobs"] = self.column(
                [group.completions[each].logprobs for group, each in found[run]]
            )
            if self.needs_old_logprobs:  # the sampler's differ by rounding, which a tight clip would take for change
                batch.extras["old_logprobs"] = self.logprobs_now(batch, **self.head_options)
            if self.reference is not None:
                batch.extras["ref_logprobs"] = self.reference.logprobs(batch, **self.head_options)
        return [Placed(numbers[run], batch) for run, batch in parts]

    def log_ratios(self, batch: TokenBatch) -> tuple[Tensor, Tensor, Tensor, dict[str, Term]]:
        """Each token's log-probability, its log-ratio to the policy of that time, its weight, and the terms so far."""
        scores, terms = self.score(batch, **self.head_options)
        old = batch.extras.get("old_logprobs", scores.logprobs.detach())
        weights, gaps = importance(batch, old, self._group_args, self.corrects)
        return scores.logprobs, scores.logprobs - old, weights, terms | gaps

    def clipped(
        self, ratios: Tensor, advantages: Tensor, shares: Tensor | float, per: str, cap: float | None = None
    ) -> tuple[Tensor, dict[str, Term]]:
        """PPO's loss for each ratio, and how often it clips; each ratio counts as its share of a `per`."""
        low, high = (ratios < self.ratio_range[0]) & (advantages < 0), (ratios > self.ratio_range[1]) & (advantages > 0)
        terms = {
            name: metric(each * shares, per) for name, each in zip(_CLIP_METRICS, (low, high, low | high), strict=True)
        }
        capped = ratios if cap is None else ratios.clamp(max=cap)
        return -torch.minimum(capped * advantages, ratios.clamp(*self.ratio_range) * advantages), terms
