"""Odds ratio preference optimization (Hong et al., 2024): SFT on the chosen text, and a push from the rejected."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid

from burnish.config import trl_fields
from burnish.config.preference import PairConfig
from burnish.config.settings import NonNegative, option
from burnish.data.preference import DPOPreprocessor, Pair
from burnish.methods.base import PolicyMethod, token_counts
from burnish.methods.dpo import reward_terms
from burnish.models.batch import TokenBatch
from burnish.models.policy import Policy
from burnish.utils.terms import Round, Step, Term, metric


@dataclass(kw_only=True)
class ORPOConfig(PairConfig):
    """Settings of odds ratio preference optimization."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.harmless(padding_value=None, max_completion_length=None)
    trl_only_fields |= trl_fields.refused("Sample in a callback's on_evaluate.", generate_during_eval=False)
    trl_only_fields |= trl_fields.refused("Use a causal model.", is_encoder_decoder=None)

    beta: NonNegative = option(0.1, "Weight of the odds ratio.")


class ORPO(PolicyMethod[Pair]):
    preprocessor = DPOPreprocessor

    def __init__(self, policy: Policy, args: ORPOConfig) -> None:
        super().__init__(policy)
        self.beta, self.uses_dropout = args.beta, not args.disable_dropout

    def prepare(self, rows: list[Pair], round: Round) -> Iterator[Step[TokenBatch]]:
        # As in TRL, the likelihood covers the chosen text's prompt too, and the odds only the answers.
        pairs = [(row.sequences[0].with_loss_from(0), row.sequences[1]) for row in rows]
        parts = self.model.local_micro_batches(pairs)
        for run, batch in parts:
            sides = (zip(row.sequences, pair, strict=True) for row, pair in zip(rows[run], pairs[run], strict=True))
            batch.extras["is_answer"] = self.column(
                [own.loss_mask[scored.loss_mask] for each in sides for own, scored in each]
            )
        counts = token_counts([each for pair in pairs for each in pair])
        counts |= {"pairs": len(pairs), "chosen_tokens": sum(chosen.num_loss_tokens for chosen, _ in pairs)}
        yield self.step([batch for _, batch in parts], counts)

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        (scores, terms), is_answer = self.score(batch), batch.extras["is_answer"]
        logprobs = (batch.sum_by_sequence(scores.logprobs * is_answer) / batch.sum_by_sequence(is_answer)).view(-1, 2)
        chosen, rejected = (logprobs - (-logprobs.clamp(max=-1e-12).expm1()).log()).unbind(1)  # log-odds
        return {
            **terms,
            **reward_terms(logprobs, self.beta * logprobs),
            "nll_loss": Term(-torch.where(batch.sequence_ids % 2 == 0, scores.logprobs, 0).sum(), per="chosen_tokens"),
            "log_odds_ratio": Term(logsigmoid(chosen - rejected).sum(), per="pairs", weight=-self.beta),
            "log_odds_chosen": metric(chosen - rejected, per="pairs"),
        }
