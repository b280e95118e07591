"""Kahneman-Tversky optimization (Ethayarajh et al., 2024): answers labelled desirable or not."""

from collections.abc import Iterator, Sequence

import torch

from burnish.config.preference import KTOConfig
from burnish.data.preference import KTOPreprocessor, Pair
from burnish.methods.anchored import AnchoredMethod
from burnish.methods.base import token_counts
from burnish.models.batch import TokenBatch
from burnish.models.loading import ModelSource
from burnish.models.policy import Policy
from burnish.utils.terms import Round, Step, Term, metric

_OWN, _MISMATCHED = slice(0, 1), slice(1, 2)


class KTO(AnchoredMethod):
    preprocessor = KTOPreprocessor

    def __init__(self, policy: Policy, args: KTOConfig, ref_model: ModelSource | None, rows: Sequence[Pair]) -> None:
        super().__init__(policy, args, ref_model, rows)
        self.args = args

    def batches(self, rows: list[Pair]) -> list[TokenBatch]:
        parts = self.with_reference(rows, _OWN)
        kl = self._kl(rows) if self.args.loss_type == "kto" else torch.zeros((), device=self.policy.device)
        for run, batch in parts:
            batch.extras["desirable"] = torch.tensor([bool(row.value) for row in rows[run]], device=kl.device)
            batch.extras["kl"] = kl
        return [batch for _, batch in parts]

    def _kl(self, rows: list[Pair]) -> torch.Tensor:
        """The mean log-ratio of mismatched answers over the whole step. It has no gradient."""
        parts = self.with_reference(rows, _MISMATCHED)
        log_ratios = self.model.gather_values(parts, lambda batch: self.compared(batch, self.logprobs_now(batch))[1])
        return log_ratios.mean().clamp(min=0).to(self.policy.device)

    def prepare(self, rows: list[Pair], round: Round) -> Iterator[Step[TokenBatch]]:
        counts = token_counts([row.sequences[0] for row in rows]) | {"rows": len(rows)}
        for name, label in (("chosen", True), ("rejected", False)):
            lengths = [row.sequences[0].num_loss_tokens for row in rows if row.value == label]
            counts |= {name: len(lengths), f"{name}_tokens": sum(lengths)}
        yield self.step(self.batches(rows), counts)

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        args, desirable, kl = self.args, batch.extras["desirable"], batch.extras["kl"]
        scores, terms = self.score(batch)
        logprobs, log_ratios = self.compared(batch, scores.logprobs)
        gain = args.beta * (log_ratios - kl)
        losses = torch.where(
            desirable, args.desirable_weight * (-gain).sigmoid(), args.undesirable_weight * gain.sigmoid()
        )
        terms |= {
            "loss": Term(losses.sum(), per="rows"),
            "kl": metric(kl.expand(len(losses)), per="rows"),
            "entropy": metric(scores.entropy, per="trained_tokens"),
        }
        for name, belongs in (("chosen", desirable), ("rejected", ~desirable)):
            terms[f"rewards/{name}"] = metric(args.beta * log_ratios * belongs, per=name)
            terms[f"logps/{name}"] = metric(logprobs * belongs, per=name)
            terms[f"logits/{name}"] = metric(scores.mean_logit * belongs[batch.sequence_ids], per=f"{name}_tokens")
        return terms

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        if "rewards/chosen" in means and "rewards/rejected" in means:
            return means | {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}
        return means
