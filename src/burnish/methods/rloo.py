"""REINFORCE with a leave-one-out baseline (Ahmadian et al., 2024): a whole sample is one action."""

import numpy as np
import torch

from burnish.config.online import RLOOConfig
from burnish.methods.groups import GroupMethod, Placed
from burnish.methods.online import Setting
from burnish.models.batch import TokenBatch
from burnish.models.policy import Policy
from burnish.rollout.advantages import RewardArray, leave_one_out_advantages
from burnish.utils.terms import Term, metric


class RLOO(GroupMethod):
    def __init__(self, policy: Policy, args: RLOOConfig, setting: Setting) -> None:
        super().__init__(policy, args, setting)
        self.args = args
        self.needs_old_logprobs |= bool(args.beta)  # the KL is part of the reward

    def advantages(self, rewards: RewardArray, placed: list[Placed]) -> RewardArray:
        args, kl = self.args, np.zeros(rewards.size)
        if args.reward_clip_range is not None:
            rewards = rewards.clip(args.reward_clip_range[0], args.reward_clip_range[1])
        for each in (each for each in placed if args.beta and not each.batch.is_dummy):
            columns = each.batch.extras
            kl[each.samples] = each.batch.sum_by_sequence(columns["old_logprobs"] - columns["ref_logprobs"]).tolist()
        kl = self.model.mesh.data.all_sum(torch.from_numpy(kl)).numpy()
        return leave_one_out_advantages(rewards - args.beta * kl.reshape(rewards.shape), args.normalize_advantages)

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        _, log_ratios, weights, terms = self.log_ratios(batch)
        losses, clipping = self.clipped(
            batch.sum_by_sequence(log_ratios).exp(), batch.extras["advantages"], 1, "samples"
        )
        if self.args.beta:
            terms["kl"] = metric(batch.extras["old_logprobs"] - batch.extras["ref_logprobs"], per="trained_tokens")
        return (
            terms
            | clipping
            | {"loss": Term((losses * batch.sum_by_sequence(weights) / batch.lengths).sum(), per="samples")}
        )
