"""Group relative policy optimization (Shao et al., 2024), with the losses of the papers that followed it."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.config import GRPOConfig
from burnish.kernels.lm_head import TokenScores
from burnish.models import TokenBatch
from burnish.rollout.groups import STD_EPSILON, CompletionGroup, RewardArray, center_rewards, reward_std
from burnish.trainers import compat
from burnish.trainers.entropy import EntropyBonus, first_with_same_prefix, spread_over
from burnish.trainers.group import GroupTrainer
from burnish.trainers.importance_sampling import importance_weights
from burnish.utils import logger
from burnish.utils.modules import eval_mode
from burnish.utils.terms import Round, Term, metric
from burnish.utils.transfers import to_device

LossesAndMetrics = tuple[Tensor, dict[str, Term]]
# The losses differ mainly in the count that divides the sum over tokens.
_DENOMINATORS = {"bnpo": "trained_tokens", "dr_grpo": "max_tokens"}
_DENOMINATORS |= dict.fromkeys(("grpo", "sapo", "luspo"), "completions")
_DENOMINATORS |= dict.fromkeys(("dapo", "cispo", "vespo"), "mean_trained_tokens")
_CISPO_MAX_RATIO = 5.0
_VESPO_LOG_RANGE = (math.log(1e-8), 20.0)
_BONUS = "entropy_bonus"  # the term's name, which is not logged


class GRPOTrainer(GroupTrainer[GRPOConfig]):
    """Group relative policy optimization on rows with a `prompt`. Other columns go to the reward functions.

    `reward_funcs` is a function, a reward model or a list of them. A function gets `prompts`, `completions`,
    `completion_ids` and the other columns as keyword arguments. It returns a number for each completion, or None to
    abstain.

    `tools` are functions that the model can call, with type hints and a docstring. `environment_factory` makes an
    object with a `reset` method, whose other public methods are tools and whose `get_reward` gives a reward.
    `rollout_func(prompts, trainer)` replaces the sampling, and returns `prompt_ids`, `completion_ids` and `logprobs`.
    `args` is a `GRPOConfig`, and the other arguments are as for `SFTTrainer`.
    """

    method_id = "GRPO"
    config_class = GRPOConfig
    loss_is_scaled_for_ga = True
    top_entropy_quantile = compat.setting("top_entropy_quantile")
    off_policy_mask_threshold = compat.setting("off_policy_mask_threshold")
    use_adaptive_entropy = compat.setting("use_adaptive_entropy", is_fixed=True)

    def setup_data(self) -> None:
        for notice in self.args.notices():
            logger.warning(notice)
        super().setup_data()

    # Advantages

    def _combined_rewards(self, groups: Sequence[CompletionGroup]) -> RewardArray:
        rewards = super()._combined_rewards(groups)
        if self.args.multi_objective_aggregation == "sum_then_normalize":
            return rewards
        assert self._reward_functions is not None
        by_function = np.stack([group.scores for group in groups]).transpose(2, 0, 1)
        normalized = [group_relative_advantages(scores, "group") for scores in by_function]
        weighted = np.tensordot(self._reward_functions.weights, normalized, axes=1)
        return np.where(np.isnan(rewards), np.nan, weighted)

    def compute_advantages(self, rewards: RewardArray, batches: Sequence[TokenBatch]) -> RewardArray:
        is_normalized = self.args.multi_objective_aggregation == "normalize_then_sum"
        return group_relative_advantages(rewards, "batch" if is_normalized else self.args.scale_rewards)

    def _needs_every_completion(self, round: Round) -> bool:
        return super()._needs_every_completion(round) or self._bonus.is_enabled or self.top_entropy_quantile < 1

    # The loss

    def loss_terms(self, batch: TokenBatch, scores: TokenScores) -> dict[str, Term]:
        args, logps = self.args, scores.logprobs
        old_logps = batch.extras.get("old_per_token_logps", logps.detach())
        logratios = logps - old_logps
        losses, terms = self._policy_losses(batch, scores, old_logps)
        if args.off_policy_mask_threshold is not None:
            losses = losses * self._off_policy_mask(batch, logps, old_logps)
        entropy_weights = self._entropy_weights(batch, scores.entropy.detach())
        losses = losses * (entropy_weights > 0)

        if args.beta:
            ref_logratios = batch.extras["ref_per_token_logps"] - logps
            kl = ref_logratios.expm1() - ref_logratios  # Schulman's k3 estimator
            kl = kl * logratios.exp() if args.use_bias_correction_kl else kl
            losses = losses + args.beta * kl
            terms["kl"] = metric(kl, per="trained_tokens")

        losses = losses / batch.lengths[batch.sequence_ids] if args.loss_type in ("grpo", "sapo") else losses
        loss = Term(losses.sum(), per=_DENOMINATORS[args.loss_type])
        if not self._bonus.is_enabled:
            return terms | {"loss": loss}
        bonus = Term((scores.entropy * entropy_weights).sum(), "trained_tokens", -self._bonus.weight)
        return terms | {"policy_loss": loss, _BONUS: bonus, "entropy": metric(scores.entropy, per="trained_tokens")}

    def _policy_losses(self, batch: TokenBatch, scores: TokenScores, old_logps: Tensor) -> LossesAndMetrics:
        """Return the losses [targets] that follow the advantages, weighted for the sampler."""
        logps = scores.logprobs
        weights, terms = importance_weights(batch, old_logps, self.args, self._corrects_sampler)
        if self.args.loss_type == "vespo":
            losses, metrics = self._vespo_losses(batch, logps, logps - old_logps, weights)
            return losses, terms | metrics
        losses, metrics = self._ratio_losses(batch, logps, logps - old_logps)
        return losses * weights, terms | metrics

    def _ratio_losses(self, batch: TokenBatch, logps: Tensor, logratios: Tensor) -> LossesAndMetrics:
        """Return the losses [targets] that bound the ratio of each token or each sequence."""
        args, advantages = self.args, batch.extras["advantages"][batch.sequence_ids]
        inverse_lengths = 1 / batch.lengths[batch.sequence_ids]
        if args.importance_sampling_level == "sequence":
            ratios = batch.sum_by_sequence(logratios * inverse_lengths).exp()[batch.sequence_ids]
            weights, per = inverse_lengths, "completions"
        else:
            ratios, weights, per = logratios.exp(), inverse_lengths.new_ones(()), "trained_tokens"
        if args.loss_type == "sapo":  # A sigmoid with a slope of 1 at a ratio of 1 takes the place of the clip.
            temperatures = torch.where(advantages > 0, args.sapo_temperature_pos, args.sapo_temperature_neg)
            return -4 * advantages * (temperatures * (ratios - 1)).sigmoid() / temperatures, {}
        if args.loss_type == "cispo":
            max_ratio = _CISPO_MAX_RATIO if args.epsilon_high is None else args.epsilon_high
            clipped = metric(((ratios > max_ratio) & (advantages > 0)) * weights, per)
            return -ratios.detach().clamp(max=max_ratio) * advantages * logps, {"cispo_clip_ratio": clipped}

        def by_completion(mask: Tensor) -> Tensor:
            return batch.sum_by_sequence(mask * inverse_lengths)

        return self.clipped_loss(ratios, advantages, weights, per, args.delta, by_completion)

    def _vespo_losses(self, batch: TokenBatch, logps: Tensor, logratios: Tensor, weights: Tensor) -> LossesAndMetrics:
        """The sampler's `weights` are part of a sequence's ratio here, and a token that they mask is left out."""
        args, advantages, is_kept = self.args, batch.extras["advantages"], weights > 0
        logratios, mask, weights = _as_rows(batch, logratios.detach(), is_kept.float(), weights)
        shape = args.vespo_k_pos, args.vespo_lambda_pos, args.vespo_k_neg, args.vespo_lambda_neg
        sampler_ratios = weights if self._corrects_sampler else None
        phi = self.get_gamma_weights(advantages[:, None], logratios, mask, sampler_ratios, *shape)[:, 0]
        losses = -(phi * advantages)[batch.sequence_ids] * logps * is_kept
        return losses, {"vespo/phi_seq_mean": metric(phi, per="computed_completions")}

    @staticmethod
    def get_gamma_weights(
        advantages: Tensor, log_ratio_per_token: Tensor, mask: Tensor, importance_sampling_ratio: Tensor | None,
        k_pos: float = 2.0, lambda_pos: float = 3.0, k_neg: float = 3.0, lambda_neg: float = 2.0,
    ) -> Tensor:  # fmt: skip
        """Return VESPO's weights [rows, 1], which are w^k exp(lambda (1 - w)) for a whole sequence's ratio w.

        `advantages` is [rows, 1], and the other tensors are [rows, length].
        """
        logs = log_ratio_per_token.detach().clamp(-20, 20)
        if importance_sampling_ratio is not None:
            logs = logs + importance_sampling_ratio.log().clamp(*_VESPO_LOG_RANGE)
        log_w = (logs * mask).sum(1, keepdim=True).clamp(*_VESPO_LOG_RANGE)
        k, rate = torch.where(advantages < 0, k_neg, k_pos), torch.where(advantages < 0, lambda_neg, lambda_pos)
        return (k * log_w - rate.clamp(min=1e-4) * log_w.expm1()).exp().nan_to_num(posinf=0.0)

    def _off_policy_mask(self, batch: TokenBatch, logps: Tensor, old_logps: Tensor) -> Tensor:
        """Return [targets]. The built-in sampler is the old policy itself, while a server may differ from it."""
        sampled = batch.extras["sampling_per_token_logps"] if self._samples_from_other_policy else old_logps
        logps, sampled, mask = _as_rows(batch, logps.detach(), sampled, torch.ones_like(sampled))
        advantages, threshold = batch.extras["advantages"][:, None], self.args.off_policy_mask_threshold
        return self.get_off_policy_mask(advantages, logps, sampled, mask, threshold or 0)[batch.sequence_ids, 0]

    @staticmethod
    def get_off_policy_mask(
        advantages: Tensor, per_token_logps: Tensor, sampling_per_token_logps: Tensor, mask: Tensor,
        off_policy_threshold: float,
    ) -> Tensor:  # fmt: skip
        """Return [rows, 1], with 0 where the advantage is negative and the mean KL to the sampler passes the threshold.

        `advantages` is [rows, 1], and the other tensors are [rows, length].
        """
        gaps = (sampling_per_token_logps - per_token_logps.detach()).nan_to_num() * mask  # NaN was not scored.
        has_drifted = gaps.sum(1, keepdim=True) > off_policy_threshold * mask.sum(1, keepdim=True)
        return (~(has_drifted & (advantages < 0))).to(mask.dtype)

    # Entropy

    def get_high_entropy_mask(self, entropies: Tensor, mask: Tensor, threshold: float) -> Tensor:
        """Return which tokens in `mask` have an entropy of at least the quantile `threshold` of those in it."""
        mask = mask.bool()
        if not mask.numel():
            return mask
        # No token lies between two ranks, so the next rank stands for the interpolated quantile. Only the device knows
        # how many tokens the mask has, so it gets the rank for every count.
        ranks = np.ceil((threshold * np.arange(-1, mask.numel())).round(6)).clip(min=0).astype(np.int64)
        ranked = entropies.masked_fill(~mask, math.inf).flatten().sort().values
        return mask & (entropies >= ranked[to_device(ranks, mask.device)[mask.sum()[None]]])

    def _before_step(
        self, groups: Sequence[CompletionGroup], indices: list[int], batches: Sequence[TokenBatch], round: Round
    ) -> None:
        """The quantile is that of the whole step, so several micro-batches first need a pass without gradients."""
        ranks = self.model_wrapper.mesh.data
        if self.top_entropy_quantile == 1 or not indices or (len(batches) <= 1 and ranks.size == 1):
            return
        firsts, bounds = first_with_same_prefix(groups, indices)
        places = [slice(bounds[batch.groups.start], bounds[batch.groups.stop]) for batch in batches]
        entropies = torch.zeros(len(firsts), dtype=torch.float32, device=self._policy.device)
        for batch, place in zip(batches, places, strict=True):
            with eval_mode(self.model):
                values = self._current_scores(batch, round).entropy
            if not batch.is_dummy:
                entropies[place] = values
        weights = self._top_weights(ranks.all_sum(entropies)[to_device(firsts, entropies.device)])
        for batch, place in zip(batches, places, strict=True):
            batch.extras["entropy_weights"] = weights[place]

    def _entropy_weights(self, batch: TokenBatch, entropies: Tensor) -> Tensor:
        """Return each target's weight in the entropy bonus, which is 0 if `top_entropy_quantile` leaves it out."""
        if self.top_entropy_quantile == 1:
            return entropies.new_ones(())
        return batch.extras["entropy_weights"] if "entropy_weights" in batch.extras else self._top_weights(entropies)

    def _top_weights(self, entropies: Tensor) -> Tensor:
        mask = self.get_high_entropy_mask(entropies, torch.ones_like(entropies), 1 - self.top_entropy_quantile)
        return spread_over(mask)

    @cached_property
    def _bonus(self) -> EntropyBonus:
        return EntropyBonus(self.args)

    @property
    def entropy_coef(self) -> float:
        """The present weight of the entropy bonus, which `use_adaptive_entropy` changes after every step."""
        return self._bonus.coef

    @entropy_coef.setter
    def entropy_coef(self, value: float) -> None:
        if hasattr(self, "args"):  # TRL's constructor would overwrite an earlier value too.
            self.args.entropy_coef = self._bonus.state[0] = value

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        entropy = means.pop(_BONUS, None)
        if self._bonus.is_enabled and self.model.training:
            means["entropy_coef"] = self._bonus.observe(entropy)
        return means

    def after_optimizer_step(self) -> None:
        if self.use_adaptive_entropy:
            self._bonus.commit()
        super().after_optimizer_step()

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        adaptive = {"use_adaptive_entropy": self._bonus.state} if self.use_adaptive_entropy else {}
        return super().checkpoint_tensors() | adaptive


def group_relative_advantages(rewards: RewardArray, scale: str) -> RewardArray:
    """Return advantages [groups, completions], divided by the deviation that `scale` names: group, batch or none."""
    std = reward_std(rewards if scale == "group" else rewards.reshape(1, -1))
    return np.nan_to_num(center_rewards(rewards)) / (1 if scale == "none" else std + STD_EPSILON)


def _as_rows(batch: TokenBatch, *values: Tensor) -> list[Tensor]:
    """Return each of `values` [targets] as [sequences, longest], padded with zeros."""
    lengths = list(batch.joined_lengths or (tokens.num_loss_tokens for tokens in batch.sequences))
    return [pad_sequence(list(flat.split(lengths)), batch_first=True) for flat in values]
