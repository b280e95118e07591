"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), on answers that are labeled desirable or not."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from burnish.config import KTOConfig
from burnish.data.preference import KTOPreprocessor, Pair
from burnish.data.sequence import TokenSequence
from burnish.kernels.lm_head import TokenScores
from burnish.models import TokenBatch
from burnish.trainers import compat
from burnish.trainers.collators import KTOCollator
from burnish.trainers.reference import ReferenceTrainer
from burnish.utils import InputError
from burnish.utils.terms import Round, Step, Term, metric
from burnish.utils.transfers import to_device

# An example holds its own answer, and its prompt with another example's answer.
_ANSWER, _MISMATCHED = slice(0, 1), slice(1, 2)


class KTOTrainer(ReferenceTrainer[KTOConfig]):
    """Kahneman-Tversky optimization on rows of `prompt`, `completion` and `label`, or on pairs.

    A true `label` marks a desirable completion, and a pair gives one example of each kind. `args` is a `KTOConfig`, and
    the other arguments are as for `DPOTrainer`.
    """

    method_id = "KTO"
    config_class = KTOConfig
    preprocessor_class = KTOPreprocessor
    collator_class = KTOCollator
    _unsupported_overrides = ReferenceTrainer._unsupported_overrides + compat.LOADER_METHODS  # The KL needs examples.
    desirable_weight, undesirable_weight = map(compat.setting, ("desirable_weight", "undesirable_weight"))

    def prepare_steps(self, examples: Sequence[Pair], round: Round) -> Iterator[Step[TokenBatch]]:
        batches, device = self.batches_with_ref_logps(examples, _ANSWER, round), self._policy.device
        kl = self._estimate_kl(examples) if self.args.loss_type == "kto" else torch.zeros((), device=device)
        labels = to_device(torch.tensor([bool(example.value) for example in examples]), device)
        for batch in batches:
            batch.extras.update(label=labels[batch.groups], kl=kl)
        counts = self.count_items([example.sequences[0] for example in examples])
        for name, label in (("chosen", True), ("rejected", False)):
            lengths = [example.sequences[0].num_loss_tokens for example in examples if example.value == label]
            counts |= {name: len(lengths), f"{name}_tokens": sum(lengths)}
        yield Step(batches, counts)

    def count_items(self, sequences: Sequence[TokenSequence]) -> dict[str, float]:
        return super().count_items(sequences) | {"examples": len(sequences)}

    def loss_terms(self, batch: TokenBatch, scores: TokenScores) -> dict[str, Term]:
        if "kl" not in batch.extras:
            raise InputError("KTO estimates its KL term over a whole step, so call compute_loss only within a run.")
        args, desirable, kl = self.args, batch.extras["label"], batch.extras["kl"]
        logps, logratios = self.logps_and_logratios(batch, scores.logprobs)
        gain = args.beta * (logratios - kl)
        if_desirable = args.desirable_weight * (-gain).sigmoid()
        losses = torch.where(desirable, if_desirable, args.undesirable_weight * gain.sigmoid())
        terms = {
            "loss": Term(losses.sum(), per="examples"),
            "kl": metric(kl.expand(len(losses)), per="examples"),
            "entropy": metric(scores.entropy, per="trained_tokens"),
        }
        for name, mask in (("chosen", desirable), ("rejected", ~desirable)):
            terms[f"rewards/{name}"] = metric(args.beta * logratios * mask, per=name)
            terms[f"logps/{name}"] = metric(logps * mask, per=name)
            terms[f"logits/{name}"] = metric(scores.mean_logit * mask[batch.sequence_ids], per=f"{name}_tokens")
        return terms

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        if "rewards/chosen" in means and "rewards/rejected" in means:
            return means | {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}
        return means

    @torch.no_grad()
    def _estimate_kl(self, examples: Sequence[Pair]) -> Tensor:
        """Return the mean log-ratio of the mismatched answers over the whole step, and at least 0."""
        logratios = self._gather(
            self.batches_with_ref_logps(examples, _MISMATCHED, None),
            lambda batch: self.logps_and_logratios(batch, self.model_wrapper.score(batch).logprobs)[1],
            [len(examples)],
        )
        return logratios.mean().clamp(min=0)

    def _scored_sides(self) -> list[slice]:
        return [_ANSWER, _MISMATCHED] if self.args.loss_type == "kto" else [_ANSWER]
