"""Reward modelling: the Bradley-Terry likelihood that the chosen text wins."""

from collections.abc import Iterator

import torch
from torch.nn.functional import logsigmoid

from burnish.config.preference import RewardConfig
from burnish.core.method import HIGHEST, LOWEST, Round, Step, Term, logged
from burnish.data.preference import Pair, RewardEncoder
from burnish.lm.batch import TokenBatch
from burnish.lm.policy import Policy
from burnish.lm.reward_model import RewardModel
from burnish.methods.base import ModelMethod


class RewardModelling(ModelMethod[Pair, RewardModel]):
    encoder = RewardEncoder
    task = "SEQ_CLS"

    def __init__(self, policy: Policy, args: RewardConfig) -> None:
        super().__init__(
            policy, RewardModel(policy.model, policy.dtype, policy.tokenizer.pad_token_id, args, policy.spread)
        )
        self.args, self.uses_dropout = args, not args.disable_dropout

    def prepare(self, rows: list[Pair], round: Round) -> Iterator[Step[TokenBatch]]:
        parts = self.model.deal([self.model.trimmed(row.sequences) for row in rows])
        for run, batch in parts:
            batch.columns["margin"] = torch.tensor([row.value for row in rows[run]], device=self.policy.device)
        tokens = sum(len(each) for row in rows for each in row.sequences)
        yield self.step([batch for _, batch in parts], {"tokens": tokens, "pairs": len(rows)})

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        rewards, terms = self.forward(batch)
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        losses = -logsigmoid(chosen - rejected - batch.columns["margin"])
        losses = losses + (self.args.center_rewards_coefficient or 0) * (chosen + rejected) ** 2
        return terms | {
            "loss": Term(losses.sum(), per="pairs"),
            "accuracy": logged(chosen > rejected, per="pairs"),
            "margin": logged(chosen - rejected, per="pairs"),
            "min_reward": logged(rewards.min(), per=LOWEST),
            "mean_reward": logged(rewards / 2, per="pairs"),
            "max_reward": logged(rewards.max(), per=HIGHEST),
        }
