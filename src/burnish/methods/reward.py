"""Reward modelling: the Bradley-Terry likelihood that the chosen text wins."""

from collections.abc import Iterator

import torch
from torch.nn.functional import logsigmoid

from burnish.config.preference import RewardConfig
from burnish.data.preference import Pair, RewardPreprocessor
from burnish.methods.base import ModelMethod
from burnish.models.batch import TokenBatch
from burnish.models.causal_lm import RewardModel
from burnish.models.policy import Policy
from burnish.utils.terms import MAX, MIN, Round, Step, Term, metric


class RewardModelling(ModelMethod[Pair, RewardModel]):
    preprocessor = RewardPreprocessor
    task = "SEQ_CLS"

    def __init__(self, policy: Policy, args: RewardConfig) -> None:
        super().__init__(
            policy, RewardModel(policy.model, policy.dtype, policy.tokenizer.pad_token_id, args, policy.sharded)
        )
        self.args, self.uses_dropout = args, not args.disable_dropout

    def prepare(self, rows: list[Pair], round: Round) -> Iterator[Step[TokenBatch]]:
        parts = self.model.local_micro_batches([self.model.trim_padding(row.sequences) for row in rows])
        for run, batch in parts:
            batch.extras["margin"] = torch.tensor([row.value for row in rows[run]], device=self.policy.device)
        tokens = sum(len(each) for row in rows for each in row.sequences)
        yield self.step([batch for _, batch in parts], {"tokens": tokens, "pairs": len(rows)})

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        rewards, terms = self.forward(batch)
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        losses = -logsigmoid(chosen - rejected - batch.extras["margin"])
        losses = losses + (self.args.center_rewards_coefficient or 0) * (chosen + rejected) ** 2
        return terms | {
            "loss": Term(losses.sum(), per="pairs"),
            "accuracy": metric(chosen > rejected, per="pairs"),
            "margin": metric(chosen - rejected, per="pairs"),
            "min_reward": metric(rewards.min(), per=MIN),
            "mean_reward": metric(rewards / 2, per="pairs"),
            "max_reward": metric(rewards.max(), per=MAX),
        }
