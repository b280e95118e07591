"""Direct preference optimization (Rafailov et al., 2023) and its variants."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from burnish.config.preference import SMOOTHED_LOSSES, DPOConfig
from burnish.data.preference import DPOPreprocessor, Pair
from burnish.methods.anchored import AnchoredMethod
from burnish.methods.base import token_counts
from burnish.methods.dpo_losses import LOSSES, PairLogRatios, divergence_slope
from burnish.models.batch import TokenBatch
from burnish.models.loading import ModelSource
from burnish.models.policy import Policy
from burnish.utils.logging import get_logger
from burnish.utils.terms import Round, Step, Term, metric

logger = get_logger(__name__)


class DPO(AnchoredMethod):
    preprocessor = DPOPreprocessor

    def __init__(self, policy: Policy, args: DPOConfig, ref_model: ModelSource | None, rows: Sequence[Pair]) -> None:
        super().__init__(policy, args, ref_model, rows)
        self.args = args
        if args.label_smoothing and not SMOOTHED_LOSSES & set(args.loss_type):
            logger.info(
                f"label_smoothing has no effect on the {args.loss_type[0]} loss, as in TRL. The robust loss uses it."
            )

    def batches(self, rows: list[Pair]) -> list[TokenBatch]:
        return [batch for _, batch in self.with_reference(rows, slice(0, 2))]

    def prepare(self, rows: list[Pair], round: Round) -> Iterator[Step[TokenBatch]]:
        counts = token_counts([each for row in rows for each in row.sequences]) | {"pairs": len(rows)}
        counts["chosen_tokens"] = sum(row.sequences[0].num_loss_tokens for row in rows)
        counts["rejected_tokens"] = counts["trained_tokens"] - counts["chosen_tokens"]
        yield self.step(self.batches(rows), counts)

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        args = self.args
        scores, terms = self.score(batch)
        logprobs, log_ratios = (each.view(-1, 2) for each in self.compared(batch, scores.logprobs))
        slopes = divergence_slope(log_ratios, args.f_divergence_type, args.f_alpha_divergence_coef)
        pairs = PairLogRatios(slopes, batch.lengths.view(-1, 2), args.beta, args.label_smoothing, args.discopop_tau)
        is_chosen = batch.sequence_ids % 2 == 0

        for name, weight in zip(args.loss_type, args.loss_weights or [1.0] * len(args.loss_type), strict=True):
            key = "loss" if len(args.loss_type) == 1 else f"loss/{name}"
            weight += terms[key].weight if key in terms else 0
            if name == "sft":
                terms[key] = Term(-(scores.logprobs * is_chosen).sum(), "chosen_tokens", weight)
            else:
                terms[key] = Term(LOSSES[name](pairs).sum(), "pairs", weight)

        return (
            terms
            | reward_terms(logprobs, args.beta * log_ratios)
            | {
                "entropy": metric(scores.entropy, per="trained_tokens"),
                "mean_token_accuracy": metric(scores.correct * is_chosen, per="chosen_tokens"),
                "logits/chosen": metric(scores.mean_logit * is_chosen, per="chosen_tokens"),
                "logits/rejected": metric(scores.mean_logit * ~is_chosen, per="rejected_tokens"),
            }
        )

    def weighted(self, batch: TokenBatch, logprobs: Tensor) -> Tensor:
        if self.args.ld_alpha is not None:
            shorter = batch.lengths.view(-1, 2).amin(1).repeat_interleave(2)
            tails = batch.lengths.cumsum(0) - batch.lengths + shorter  # where each outgrows the other
            is_tail = torch.arange(len(logprobs), device=logprobs.device) >= tails[batch.sequence_ids]
            logprobs = torch.where(is_tail, self.args.ld_alpha * logprobs, logprobs)
        return logprobs

    def identity(self) -> dict[str, str]:
        return super().identity() | {"ld_alpha": str(self.args.ld_alpha)}  # it is part of the stored log-probs


def reward_terms(logprobs: Tensor, rewards: Tensor) -> dict[str, Term]:
    """The metrics of pairs, from tensors of [pairs, 2]."""
    chosen, rejected = rewards.unbind(1)
    return {
        "rewards/chosen": metric(chosen, per="pairs"),
        "rewards/rejected": metric(rejected, per="pairs"),
        "rewards/accuracies": metric(chosen > rejected, per="pairs"),
        "rewards/margins": metric(chosen - rejected, per="pairs"),
        "logps/chosen": metric(logprobs[:, 0], per="pairs"),
        "logps/rejected": metric(logprobs[:, 1], per="pairs"),
    }
