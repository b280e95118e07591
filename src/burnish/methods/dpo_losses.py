"""DPO's losses, each a function from the log-ratios of some pairs to one loss a pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class PairLogRatios:
    """Tensors are [pairs, 2], the chosen answer first."""

    log_ratios: Tensor  # of the policy to the reference, passed through the f-divergence's slope
    lengths: Tensor
    beta: float
    smoothing: float = 0.0
    tau: float = 1.0

    @property
    def chosen(self) -> Tensor:
        return self.beta * self.log_ratios[:, 0]

    @property
    def rejected(self) -> Tensor:
        return self.beta * self.log_ratios[:, 1]

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected

    @property
    def gap_per_token(self) -> Tensor:
        chosen, rejected = (self.log_ratios / self.lengths).unbind(1)
        return chosen - rejected


def robust(pairs: PairLogRatios) -> Tensor:
    flipped = pairs.smoothing
    return (flipped * logsigmoid(-pairs.margin) - (1 - flipped) * logsigmoid(pairs.margin)) / (1 - 2 * flipped)


def udpo(pairs: PairLogRatios) -> Tensor:
    odds = pairs.smoothing / (1 - pairs.smoothing)
    likelihood = logsigmoid(pairs.margin)
    if odds:
        likelihood = likelihood.logaddexp(math.log(odds) + logsigmoid(-pairs.margin))
    return -(1 + odds**0.5) / (1 - odds**0.5) * likelihood


def exo_pair(pairs: PairLogRatios) -> Tensor:
    """The KL from the model's preference to the smoothed label."""
    right, wrong = logsigmoid(pairs.margin), logsigmoid(-pairs.margin)
    return right.exp() * (right - math.log1p(-pairs.smoothing)) + wrong.exp() * (wrong - math.log(pairs.smoothing))


def discopop(pairs: PairLogRatios) -> Tensor:
    # In log space, because a gate near 0 meets an exponential that overflows.
    margin, gate = pairs.margin, pairs.margin / pairs.tau
    return (logsigmoid(gate) - margin).exp() - (-gate).sigmoid() * logsigmoid(margin)


LOSSES: dict[str, Callable[[PairLogRatios], Tensor]] = {
    "sigmoid": lambda p: -logsigmoid(p.margin),
    "sigmoid_norm": lambda p: -logsigmoid(p.beta * p.gap_per_token),
    "hinge": lambda p: (1 - p.margin).relu(),
    "ipo": lambda p: (p.gap_per_token - 0.5 / p.beta) ** 2,
    "robust": robust,
    "udpo": udpo,
    "exo_pair": exo_pair,
    "nca_pair": lambda p: -logsigmoid(p.chosen) - (logsigmoid(-p.chosen) + logsigmoid(-p.rejected)) / 2,
    "bco_pair": lambda p: -logsigmoid(p.chosen) - logsigmoid(-p.rejected),
    "sppo_hard": lambda p: ((p.chosen - 0.5) ** 2 + (p.rejected + 0.5) ** 2) / p.beta**2,
    "apo_zero": lambda p: (-p.chosen).sigmoid() + p.rejected.sigmoid(),
    "apo_down": lambda p: p.chosen.sigmoid() + (-p.margin).sigmoid(),
    "discopop": discopop,
}


def divergence_slope(log_ratios: Tensor, kind: str, alpha: float) -> Tensor:
    """f'(ratio) of an f-divergence, shifted to be 0 at a ratio of 1."""
    if kind == "js_divergence":
        return math.log(2) + logsigmoid(log_ratios)
    power = {"reverse_kl": 0.0, "forward_kl": -1.0}.get(kind, alpha - 1)
    return log_ratios if abs(power) < 1e-6 else (power * log_ratios).clamp(max=80).expm1() / power
