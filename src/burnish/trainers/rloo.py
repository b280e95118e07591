"""REINFORCE with a leave-one-out baseline (Ahmadian et al., 2024), in which a whole completion is one action."""

from collections.abc import Sequence

import numpy as np
import torch

from burnish.config import RLOOConfig
from burnish.kernels.lm_head import TokenScores
from burnish.models import TokenBatch
from burnish.rollout.groups import STD_EPSILON, RewardArray, center_rewards, reward_std
from burnish.trainers.group import GroupTrainer
from burnish.trainers.importance_sampling import importance_weights
from burnish.utils.terms import Round, Term, metric


class RLOOTrainer(GroupTrainer[RLOOConfig]):
    """REINFORCE with a leave-one-out baseline, on the same rows and rewards as `GRPOTrainer`.

    `args` is an `RLOOConfig`, and the other arguments are as for `GRPOTrainer`.
    """

    method_id = "RLOO"
    config_class = RLOOConfig

    def compute_advantages(self, rewards: RewardArray, batches: Sequence[TokenBatch]) -> RewardArray:
        args = self.args
        if args.reward_clip_range is not None:
            rewards = rewards.clip(args.reward_clip_range[0], args.reward_clip_range[1])
        if args.beta:
            rewards = rewards - args.beta * self._kl_by_completion(batches, rewards.size).reshape(rewards.shape)
        return leave_one_out_advantages(rewards, args.normalize_advantages)

    def _kl_by_completion(self, batches: Sequence[TokenBatch], count: int) -> RewardArray:
        """The KL penalty is part of the reward, so a round reads it from the device once, before its first step."""
        kl = torch.zeros(count, dtype=torch.float32, device=self._policy.device)
        for batch in batches:
            if not batch.is_dummy:
                logratios = batch.extras["old_per_token_logps"] - batch.extras["ref_per_token_logps"]
                kl.index_copy_(0, batch.extras["completion_indices"], batch.sum_by_sequence(logratios))
        return self.model_wrapper.mesh.data.all_sum(kl.cpu()).double().numpy()

    def loss_terms(self, batch: TokenBatch, scores: TokenScores) -> dict[str, Term]:
        old_logps = batch.extras.get("old_per_token_logps", scores.logprobs.detach())
        sampler_weights, terms = importance_weights(batch, old_logps, self.args, self._corrects_sampler)
        ratios = batch.sum_by_sequence(scores.logprobs - old_logps).exp()
        losses, clip_metrics = self.clipped_loss(ratios, batch.extras["advantages"], 1, "completions")
        losses = losses * batch.sum_by_sequence(sampler_weights) / batch.lengths
        if self.args.beta:
            terms["kl"] = metric(old_logps - batch.extras["ref_per_token_logps"], per="trained_tokens")
        return terms | clip_metrics | {"loss": Term(losses.sum(), per="completions")}

    def _needs_old_logps(self, round: Round) -> bool:
        # The KL penalty is part of the reward, and TRL always passes `old_logps` to `compute_loss`.
        return super()._needs_old_logps(round) or bool(self.args.beta) or self._is_padded(round)


def leave_one_out_advantages(rewards: RewardArray, normalize: bool) -> RewardArray:
    """Return each reward minus the mean of the others in its group, as [groups, completions]."""
    count = np.isfinite(rewards).sum(1, keepdims=True)
    advantages = center_rewards(rewards) * count / np.where(count > 1, count - 1, np.nan)  # Their mean is 0.
    return np.nan_to_num(advantages / (reward_std(advantages.reshape(1, -1)) + STD_EPSILON if normalize else 1))
