"""REINFORCE with a leave-one-out baseline (Ahmadian et al., 2024): a whole sample is one action."""

import numpy as np
import torch

from burnish.config.online import RLOOConfig
from burnish.core.method import Term, logged
from burnish.lm.batch import TokenBatch
from burnish.lm.policy import Policy
from burnish.methods.groups import GroupMethod, Placed
from burnish.methods.online import Setting
from burnish.rollout.advantages import Table, leave_one_out


class RLOO(GroupMethod):
    def __init__(self, policy: Policy, args: RLOOConfig, setting: Setting) -> None:
        super().__init__(policy, args, setting)
        self.args = args
        self.needs_old_logprobs |= bool(args.beta)  # the KL is part of the reward

    def advantages(self, rewards: Table, placed: list[Placed]) -> Table:
        args, kl = self.args, np.zeros(rewards.size)
        if args.reward_clip_range is not None:
            rewards = rewards.clip(args.reward_clip_range[0], args.reward_clip_range[1])
        for each in (each for each in placed if args.beta and not each.batch.is_filler):
            columns = each.batch.columns
            kl[each.samples] = each.batch.sum_by_sequence(columns["old_logprobs"] - columns["ref_logprobs"]).tolist()
        kl = self.model.mesh.data.sum(torch.from_numpy(kl)).numpy()
        return leave_one_out(rewards - args.beta * kl.reshape(rewards.shape), args.normalize_advantages)

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        _, log_ratios, weights, terms = self.log_ratios(batch)
        losses, clipping = self.clipped(
            batch.sum_by_sequence(log_ratios).exp(), batch.columns["advantages"], 1, "samples"
        )
        if self.args.beta:
            terms["kl"] = logged(batch.columns["old_logprobs"] - batch.columns["ref_logprobs"], per="trained_tokens")
        return (
            terms
            | clipping
            | {"loss": Term((losses * batch.sum_by_sequence(weights) / batch.lengths).sum(), per="samples")}
        )
