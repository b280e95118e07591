"""Group relative policy optimization (Shao et al., 2024), with the losses of DAPO, Dr. GRPO, GSPO and CISPO."""

from collections.abc import Sequence

import numpy as np

from burnish.config import GRPOConfig
from burnish.kernels.lm_head import TokenScores
from burnish.models import TokenBatch
from burnish.rollout.rewards import STD_EPSILON, RewardArray, center_rewards, reward_std
from burnish.trainers.online import GroupTrainer, importance_weights
from burnish.utils.terms import Term, metric

# The losses differ mainly in the count that divides the sum over tokens.
_DENOMINATORS = {"grpo": "completions", "bnpo": "trained_tokens", "dr_grpo": "max_tokens"}
_DENOMINATORS |= {"dapo": "mean_trained_tokens", "cispo": "mean_trained_tokens"}
_CISPO_MAX_RATIO = 5.0


class GRPOTrainer(GroupTrainer[GRPOConfig]):
    """Group relative policy optimization on rows with a `prompt`. Other columns go to the reward functions."""

    method_id = "GRPO"
    config_class = GRPOConfig
    loss_is_scaled_for_ga = True

    def compute_advantages(self, rewards: RewardArray, batches: Sequence[TokenBatch]) -> RewardArray:
        return group_relative_advantages(rewards, self.args.scale_rewards)

    def loss_terms(self, batch: TokenBatch, scores: TokenScores) -> dict[str, Term]:
        args, logps = self.args, scores.logprobs
        old_logps = batch.extras.get("old_per_token_logps", logps.detach())
        sampler_weights, terms = importance_weights(batch, old_logps, args, self._corrects_sampler)
        logratios = logps - old_logps
        advantages = batch.extras["advantages"][batch.sequence_ids]
        inverse_lengths = 1 / batch.lengths[batch.sequence_ids]
        if args.importance_sampling_level == "sequence":
            ratios = batch.sum_by_sequence(logratios * inverse_lengths).exp()[batch.sequence_ids]
            clip_weights, clip_per = inverse_lengths, "completions"
        else:
            ratios = logratios.exp()
            clip_weights, clip_per = inverse_lengths.new_ones(()), "trained_tokens"

        if args.loss_type == "cispo":
            max_ratio = _CISPO_MAX_RATIO if args.epsilon_high is None else args.epsilon_high
            losses = -ratios.detach().clamp(max=max_ratio) * advantages * logps
            terms["cispo_clip_ratio"] = metric(((ratios > max_ratio) & (advantages > 0)) * clip_weights, clip_per)
        else:
            losses, clip_metrics = self.clipped_loss(ratios, advantages, clip_weights, clip_per, args.delta)
            terms |= clip_metrics

        losses = losses * sampler_weights
        if args.beta:
            ref_logratios = batch.extras["ref_per_token_logps"] - logps
            kl = ref_logratios.expm1() - ref_logratios  # Schulman's k3 estimator
            kl = kl * logratios.exp() if args.use_bias_correction_kl else kl
            losses = losses + args.beta * kl
            terms["kl"] = metric(kl, per="trained_tokens")

        losses = losses * inverse_lengths if args.loss_type == "grpo" else losses
        return terms | {"loss": Term(losses.sum(), per=_DENOMINATORS[args.loss_type])}


def group_relative_advantages(rewards: RewardArray, scale: str) -> RewardArray:
    """Return advantages [groups, completions], divided by the deviation that `scale` names: group, batch or none."""
    std = reward_std(rewards if scale == "group" else rewards.reshape(1, -1))
    return np.nan_to_num(center_rewards(rewards)) / (1 if scale == "none" else std + STD_EPSILON)
