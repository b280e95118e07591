"""Direct preference optimization (Rafailov et al., 2023) and its variants."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from burnish.config.preference import SMOOTHED_LOSSES, SORTED_LOSSES, DPOConfig
from burnish.data.preference import DPOPreprocessor, Pair
from burnish.kernels.lm_head import TokenScores
from burnish.models import TokenBatch
from burnish.trainers import compat
from burnish.trainers.collators import DPOCollator
from burnish.trainers.preference_losses import LOSSES, PairLogRatios, f_divergence_derivative, preference_metrics
from burnish.trainers.reference import BOTH_SIDES, ReferenceTrainer
from burnish.utils import logger
from burnish.utils.terms import Round, Step, Term, metric


class DPOTrainer(ReferenceTrainer[DPOConfig]):
    """Direct preference optimization on rows of `chosen` and `rejected`, with or without a `prompt`.

    `ref_model` is the reference, as a name or a loaded model. Without one, the reference is the model as it was before
    training. `args` is a `DPOConfig`, and the other arguments are as for `SFTTrainer`.
    """

    method_id = "DPO"
    config_class = DPOConfig
    preprocessor_class = DPOPreprocessor
    collator_class = DPOCollator
    is_paired = True
    loss_types, label_smoothing = compat.setting("loss_type"), compat.setting("label_smoothing")
    loss_weights = compat.setting("loss_weights", default=lambda args: [1.0] * len(args.loss_type))

    def prepare_steps(self, examples: Sequence[Pair], round: Round) -> Iterator[Step[TokenBatch]]:
        batches = self.batches_with_ref_logps(examples, BOTH_SIDES, round)
        if self._couples_pairs and (len(batches) > 1 or self.model_wrapper.mesh.data.size > 1):
            packed = self.batches_with_ref_logps(examples, BOTH_SIDES, None) if self._is_padded(round) else batches
            from_step = _relate_pairs(self._gather(packed, self._score_pairs, (len(examples), 4)))
            for batch in batches:
                batch.extras["from_step"] = from_step[batch.groups]
        counts = self.count_items([tokens for pair in examples for tokens in pair.sequences])
        yield Step(batches, counts)

    def compute_scores(self, batch: TokenBatch, hidden: Tensor, **head_options: object) -> TokenScores:
        scores = super().compute_scores(batch, hidden, **head_options)
        if self.args.use_weighting:
            # WPO needs p / sum(p^2) for each token. At half the temperature, the probability is p^2 / sum(p^2).
            with torch.no_grad():
                aligned = super().compute_scores(batch, hidden, **head_options, temperature=0.5).logprobs
                means = batch.sum_by_sequence(aligned - scores.logprobs) / batch.lengths.clamp(min=1)
            batch.extras["pair_weights"] = means.view(-1, 2).sum(1).exp()
        return scores

    def loss_terms(self, batch: TokenBatch, scores: TokenScores) -> dict[str, Term]:
        args, is_chosen = self.args, batch.sequence_ids % 2 == 0
        logps, logratios = (values.view(-1, 2) for values in self.logps_and_logratios(batch, scores.logprobs))
        transformed = f_divergence_derivative(logratios, args.f_divergence_type, args.f_alpha_divergence_coef)
        lengths = batch.lengths.view(-1, 2)
        pairs = PairLogRatios(transformed, lengths, args.beta, args.label_smoothing, args.discopop_tau)
        pair_weights = batch.extras.get("pair_weights", 1.0)
        mean_weight: Tensor | float = 1.0
        if self._couples_pairs:
            from_step = batch.extras.get("from_step")  # It is missing if this micro-batch is the whole step.
            from_step = _relate_pairs(self._pair_values(batch, logratios.detach())) if from_step is None else from_step
            pairs.reference_gap, pairs.rejected_partner, pairs.chosen_partner = (args.beta * from_step[:, :3]).unbind(1)
            mean_weight = from_step[0, 3]

        terms: dict[str, Term] = {}
        for loss_type, weight in zip(args.loss_type, self.loss_weights, strict=True):
            name = "loss" if len(args.loss_type) == 1 else f"loss/{loss_type}"
            weight += terms[name].weight if name in terms else 0  # A loss may be listed twice.
            if loss_type == "sft":
                terms[name] = Term(-(scores.logprobs * is_chosen).sum() * mean_weight, "chosen_tokens", weight)
            else:
                terms[name] = Term((pair_weights * LOSSES[loss_type](pairs)).sum(), "pairs", weight)

        terms |= preference_metrics(logps, args.beta * logratios)
        return terms | {
            "entropy": metric(scores.entropy, per="trained_tokens"),
            "mean_token_accuracy": metric(scores.correct * is_chosen, per="chosen_tokens"),
            "logits/chosen": metric(scores.mean_logit * is_chosen, per="chosen_tokens"),
            "logits/rejected": metric(scores.mean_logit * ~is_chosen, per="rejected_tokens"),
        }

    @property
    def _couples_pairs(self) -> bool:
        """AOT sorts the pairs of a step, and TRL scales a weighted sft loss by their mean weight."""
        losses = set(self.args.loss_type)
        return bool(losses & SORTED_LOSSES) or (self.args.use_weighting and "sft" in losses)

    @torch.no_grad()
    def _score_pairs(self, batch: TokenBatch) -> Tensor:
        scores = self.compute_scores(batch, *self.model_wrapper.read(batch))
        return self._pair_values(batch, self.logps_and_logratios(batch, scores.logprobs)[1].view(-1, 2))

    def _pair_values(self, batch: TokenBatch, logratios: Tensor) -> Tensor:
        """Return [pairs, 4]: the two log-ratios, the reference's margin, and the pair's weight."""
        margins = torch.sub(*batch.extras["ref_logps"].view(-1, 2, 2).unbind(1)).sum(1)
        return torch.column_stack([logratios, margins, batch.extras.get("pair_weights", torch.ones_like(margins))])

    def _load_other_models(self) -> None:
        if self.args.label_smoothing and not SMOOTHED_LOSSES & set(losses := self.args.loss_type):
            logger.warning(f"label_smoothing has no effect on the {losses[0]} loss, as in TRL. robust uses it.")
        super()._load_other_models()

    def checkpoint_identity(self) -> dict[str, str]:
        return super().checkpoint_identity() | {"ld_alpha": str(self.args.ld_alpha)}  # The stored sums depend on it.

    def _sum_logps(self, batch: TokenBatch, logprobs: Tensor) -> Tensor:
        if self.args.ld_alpha is not None:  # LD-DPO discounts the tokens by which one answer outgrows the other.
            shorter = batch.lengths.view(-1, 2).amin(1).repeat_interleave(2)
            tail_starts = batch.lengths.cumsum(0) - batch.lengths + shorter
            is_tail = torch.arange(len(logprobs), device=logprobs.device) >= tail_starts[batch.sequence_ids]
            logprobs = torch.where(is_tail, self.args.ld_alpha * logprobs, logprobs)
        return super()._sum_logps(batch, logprobs)


def _relate_pairs(values: Tensor) -> Tensor:
    """Return what each pair's loss takes from the others, as [pairs, 4], given the `_pair_values` of a whole step.

    The columns are the pair's reference margin minus the one whose rank its policy margin has, the rejected log-ratio
    whose rank its chosen one has, the reverse of that, and the mean weight.
    """
    chosen, rejected, margins, weights = values.unbind(1)

    def same_rank(own: Tensor, others: Tensor) -> Tensor:
        return others.sort().values[own.argsort(stable=True).argsort()]

    gaps = margins - same_rank(chosen - rejected + margins, margins)
    columns = gaps, same_rank(chosen, rejected), same_rank(rejected, chosen), weights.mean().expand_as(weights)
    return torch.column_stack(columns)
