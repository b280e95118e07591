"""Online DPO (Guo et al., 2024): the rewards rank two fresh samples of each prompt."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from burnish.config.online import OnlineDPOConfig
from burnish.data.prompts import Prompt
from burnish.methods.dpo import reward_terms
from burnish.methods.dpo_losses import LOSSES, PairLogRatios
from burnish.methods.online import OnlineMethod, Setting
from burnish.models.batch import TokenBatch
from burnish.models.planner import Workload
from burnish.models.policy import Policy
from burnish.models.reference import Reference
from burnish.rollout.generator import count_tokens, join_completion
from burnish.utils.terms import Round, Step, Term, metric


class OnlineDPO(OnlineMethod):
    reference: Reference

    def __init__(self, policy: Policy, args: OnlineDPOConfig, setting: Setting) -> None:
        super().__init__(policy, args, setting)
        self.args, self._state = args, setting.state
        self.reference = Reference.of(policy, self.model, setting.reference)
        self.head_options |= {"temperature": 1.0}  # as in TRL; the loss has no ratio to the sampler

    @property
    def group_size(self) -> int:
        return 2

    def load(self, largest: int) -> Workload:
        load = super().load(largest)
        return replace(load, row_tokens=load.group_tokens)  # a pair is never cut

    @property
    def beta(self) -> float:
        return self.args.beta[min(int(self._state.epoch or 0), len(self.args.beta) - 1)]

    def prepare(self, rows: list[Prompt], round: Round) -> Iterator[Step[TokenBatch]]:
        groups, metrics = self.generator.generate(rows, round, 2)
        for group in groups:
            group.rewards -= [(self.args.missing_eos_penalty or 0) * each.is_truncated for each in group.completions]
        self.generator.report(groups, round)
        ranked = [group for group in groups if not group.is_tied]
        pairs = [[(group.prompt, group.completions[each]) for each in (-group.rewards).argsort()] for group in ranked]
        parts = self.model.local_micro_batches([[join_completion(*each) for each in pair] for pair in pairs])
        for run, batch in parts:
            batch.extras["ref_logprobs"] = self.reference.logprobs(batch, **self.head_options)
            batch.extras["sampler_logprobs"] = self.column([each.logprobs for pair in pairs[run] for _, each in pair])
        metrics |= {
            "skipped_pairs": len(groups) - len(ranked),
            "val/contain_eos_token": 1 - metrics["completions/clipped_ratio"],
            "beta": self.beta,
        }
        if ranked:
            metrics["objective/scores"] = sum(float(group.rewards.mean()) for group in ranked) / len(ranked)
            metrics["objective/scores_margin"] = sum(float(abs(a - b)) for a, b in (g.rewards for g in ranked)) / len(
                ranked
            )
        counts = {"tokens": count_tokens(groups), "pairs": len(pairs)}
        computed = sum(len(each.ids) for pair in pairs for _, each in pair)
        yield self.step([batch for _, batch in parts], {**counts, "computed_tokens": computed}, metrics)

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        hidden, terms = self.forward(batch)
        scores, (weights, gaps) = (
            self.model.score_hidden(batch, hidden, **self.head_options),
            self.weights(batch, hidden),
        )
        weights = (batch.sum_by_sequence(weights) / batch.lengths).view(-1, 2).prod(1)
        logprobs = batch.sum_by_sequence(scores.logprobs).view(-1, 2)
        log_ratios = batch.sum_by_sequence(scores.logprobs - batch.extras["ref_logprobs"]).view(-1, 2)
        pairs = PairLogRatios(
            log_ratios, torch.ones_like(log_ratios), self.beta
        )  # TRL's online ipo does not divide by length
        return (
            terms
            | gaps
            | reward_terms(logprobs, self.beta * log_ratios)
            | {
                "loss": Term((weights * LOSSES[self.args.loss_type](pairs)).sum(), per="pairs"),
                "objective/kl": metric(log_ratios / 2, per="pairs"),
                "objective/entropy": metric(-logprobs / 2, per="pairs"),
            }
        )
