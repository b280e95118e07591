"""The losses and metrics of preference pairs, which DPO, online DPO and ORPO share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.utils.terms import Term, metric


def preference_metrics(logps: Tensor, rewards: Tensor) -> dict[str, Term]:
    """Return TRL's metrics of pairs, from log-probabilities and implicit rewards of [pairs, 2]."""
    chosen, rejected = rewards.unbind(1)
    return {
        "rewards/chosen": metric(chosen, per="pairs"),
        "rewards/rejected": metric(rejected, per="pairs"),
        "rewards/accuracies": metric(chosen > rejected, per="pairs"),
        "rewards/margins": metric(chosen - rejected, per="pairs"),
        "logps/chosen": metric(logps[:, 0], per="pairs"),
        "logps/rejected": metric(logps[:, 1], per="pairs"),
    }


def f_divergence_derivative(logratios: Tensor, kind: str, alpha: float) -> Tensor:
    """Return f'(ratio) for an f-divergence, shifted to be 0 at a ratio of 1. For reverse KL, that is the log-ratio."""
    if kind == "js_divergence":
        return math.log(2) + logsigmoid(logratios)
    power = {"reverse_kl": 0.0, "forward_kl": -1.0}.get(kind, alpha - 1)
    return logratios if abs(power) < 1e-6 else (power * logratios).clamp(max=80).expm1() / power


class PairLogRatios:
    """The input of every loss, from log-ratios and lengths of [pairs, 2] with the chosen answer first."""

    # AOT's losses also need the first columns of `_relate_pairs` in dpo.py, times beta.
    reference_gap: Tensor
    rejected_partner: Tensor
    chosen_partner: Tensor

    def __init__(self, logratios: Tensor, lengths: Tensor, beta: float, smoothing: float = 0, tau: float = 1) -> None:
        self.beta, self.label_smoothing, self.tau = beta, smoothing, tau
        self.chosen, self.rejected = (beta * logratios).unbind(1)  # the implicit rewards, [pairs]
        self.margin = self.chosen - self.rejected
        self.gap_per_token = torch.sub(*(logratios / lengths).unbind(1))


def _robust(pairs: PairLogRatios) -> Tensor:
    flipped = pairs.label_smoothing
    return (flipped * logsigmoid(-pairs.margin) - (1 - flipped) * logsigmoid(pairs.margin)) / (1 - 2 * flipped)


def _udpo(pairs: PairLogRatios) -> Tensor:
    odds = pairs.label_smoothing / (1 - pairs.label_smoothing)
    likelihood = logsigmoid(pairs.margin)
    if odds:
        likelihood = likelihood.logaddexp(math.log(odds) + logsigmoid(-pairs.margin))
    return -(1 + odds**0.5) / (1 - odds**0.5) * likelihood


def _exo_pair(pairs: PairLogRatios) -> Tensor:
    """The KL divergence from the model's preference to the smoothed label."""
    right, wrong, smoothing = logsigmoid(pairs.margin), logsigmoid(-pairs.margin), pairs.label_smoothing
    return right.exp() * (right - math.log1p(-smoothing)) + wrong.exp() * (wrong - math.log(smoothing))


def _smoothed(margin: Tensor, pairs: PairLogRatios) -> Tensor:
    return -logsigmoid(margin).lerp(logsigmoid(-margin), pairs.label_smoothing)


def _aot_unpaired(pairs: PairLogRatios) -> Tensor:
    # Answers of equal rank may lie in different micro-batches. Each gives its own gradient, and one gives the value.
    of_rejected = _smoothed(pairs.chosen_partner - pairs.rejected, pairs)
    return _smoothed(pairs.chosen - pairs.rejected_partner, pairs) + (of_rejected - of_rejected.detach())


def _discopop(pairs: PairLogRatios) -> Tensor:
    # This is computed in log space, because a gate near 0 meets an exponential that overflows.
    margin, gate = pairs.margin, pairs.margin / pairs.tau
    return (logsigmoid(gate) - margin).exp() - (-gate).sigmoid() * logsigmoid(margin)


LOSSES: dict[str, Callable[[PairLogRatios], Tensor]] = {
    "sigmoid": lambda p: -logsigmoid(p.margin),
    "sigmoid_norm": lambda p: -logsigmoid(p.beta * p.gap_per_token),
    "hinge": lambda p: (1 - p.margin).relu(),
    "ipo": lambda p: (p.gap_per_token - 0.5 / p.beta) ** 2,
    "robust": _robust,
    "udpo": _udpo,
    "exo_pair": _exo_pair,
    "nca_pair": lambda p: -logsigmoid(p.chosen) - (logsigmoid(-p.chosen) + logsigmoid(-p.rejected)) / 2,
    "bco_pair": lambda p: -logsigmoid(p.chosen) - logsigmoid(-p.rejected),
    "sppo_hard": lambda p: ((p.chosen - 0.5) ** 2 + (p.rejected + 0.5) ** 2) / p.beta**2,
    "apo_zero": lambda p: (-p.chosen).sigmoid() + p.rejected.sigmoid(),
    "apo_down": lambda p: p.chosen.sigmoid() + (-p.margin).sigmoid(),
    "discopop": _discopop,
    "aot": lambda p: _smoothed(p.margin + p.reference_gap, p),
    "aot_unpaired": _aot_unpaired,
}
