"""Adding up terms and metrics."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from burnish.core.method import HIGHEST, LOWEST, Step, Term
from burnish.parallel.mesh import Mesh
from burnish.parallel.world import everyone

_EXTREMES = {LOWEST: torch.minimum, HIGHEST: torch.maximum}


def objective(terms: dict[str, Term], counts: dict[str, float]) -> Tensor | None:
    """A micro-batch's share of the step's loss."""
    shares = [
        each.total * (each.weight / counts[each.per]) for each in terms.values() if each.weight and counts[each.per]
    ]
    return torch.stack(shares).sum() if shares else None


@dataclass
class Tally:
    """Sums over one step, or over all the steps of an evaluation. They stay on the device until `means`."""

    counts: Counter[str] = field(default_factory=Counter)
    terms: dict[str, Term] = field(default_factory=dict)
    known: "Average" = field(default_factory=lambda: Average())

    def add_step(self, step: Step[Any], weight: float = 1) -> None:
        self.counts.update(step.counts)
        self.known.add(step.metrics, weight)

    def add_terms(self, terms: dict[str, Term]) -> None:
        for name, term in terms.items():
            total = term.total.detach().float()
            if name in self.terms:
                total = _EXTREMES.get(term.per, torch.add)(self.terms[name].total, total)
            self.terms[name] = Term(total, term.per, term.weight)

    def over_ranks(self, mesh: Mesh) -> Self:
        """Add the other ranks' terms. Counts are of the whole step already."""
        if everyone().size > 1:
            own = {name: replace(each, total=each.total.cpu()) for name, each in self.terms.items() if mesh.speaks}
            self.terms = {}
            for terms in everyone().objects(own):
                self.add_terms(terms)
        return self

    def means(self) -> dict[str, float]:
        totals = torch.stack([each.total for each in self.terms.values()]).tolist() if self.terms else []
        means, loss = {}, 0.0
        for (name, term), total in zip(self.terms.items(), totals, strict=True):
            if count := 1 if term.per in _EXTREMES else self.counts[term.per]:
                means[name] = total / count
                loss += term.weight * means[name] if term.weight else 0.0
        return {"loss": loss} | self.known.means() | means | {"loss": loss}


@dataclass
class Average:
    """Weighted means of metrics, each over the times that it was present."""

    sums: dict[str, list[float]] = field(default_factory=dict)  # name: [weighted sum, weight]

    def add(self, metrics: dict[str, float], weight: float = 1) -> None:
        for name, value in metrics.items():
            total, seen = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [total + value * weight, seen + weight]

    def means(self) -> dict[str, float]:
        return {name: total / seen for name, (total, seen) in self.sums.items()}
