"""Adding up loss terms and metrics over micro-batches, ranks and steps."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from burnish.distributed import Mesh, world_group
from burnish.utils.terms import MAX, MIN, Batch, Step, Term

_EXTREMES = {MIN: torch.minimum, MAX: torch.maximum}


@dataclass
class RunningMean:
    """Weighted means of metrics. A metric is averaged over the times that it was present."""

    sums: dict[str, list[float]] = field(default_factory=dict)  # name: [weighted sum, total weight]

    def add(self, metrics: dict[str, float], weight: float = 1) -> None:
        """Add one value of some metrics."""
        for name, value in metrics.items():
            total, total_weight = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [total + value * weight, total_weight + weight]

    def means(self) -> dict[str, float]:
        """Return the mean of every metric."""
        return {name: total / weight for name, (total, weight) in self.sums.items()}

    def pop_means(self) -> dict[str, float]:
        """Return the means, and start again."""
        means, self.sums = self.means(), {}
        return means


class MetricAccumulator:
    """Sums terms over one step, or over all steps of an evaluation. They stay on the device until `means`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._terms: dict[str, Term] = {}
        self._step_metrics = RunningMean()

    def add_step(self, step: Step[Batch], weight: float = 1) -> None:
        """Add a step's counts and the metrics that came with it."""
        self._counts.update(step.counts)
        self._step_metrics.add(step.metrics, weight)

    def add_terms(self, terms: dict[str, Term]) -> None:
        """Add the terms of one micro-batch."""
        for name, term in terms.items():
            total = term.total.detach().float()
            if name in self._terms:
                total = _EXTREMES.get(term.per, torch.add)(self._terms[name].total, total)
            self._terms[name] = replace(term, total=total)

    def all_reduce(self, mesh: Mesh) -> Self:
        """Add the other ranks' terms. The counts cover all ranks already."""
        if world_group().size > 1:
            local_terms = {name: replace(term, total=term.total.cpu()) for name, term in self._terms.items()}
            self._terms = {}
            reports = mesh.context.rank == mesh.tensor.rank == 0  # Of the ranks that share examples, only one does.
            for terms in world_group().all_gather_object(local_terms if reports else {}):
                self.add_terms(terms)
        return self

    def means(self) -> dict[str, float]:
        """Return every term divided by its count, and their weighted sum as "loss"."""
        totals = torch.stack([term.total for term in self._terms.values()]).tolist() if self._terms else []
        means, loss = {"loss": 0.0} | self._step_metrics.means(), 0.0
        for (name, term), total in zip(self._terms.items(), totals, strict=True):
            count = 1 if term.per in _EXTREMES else self._counts[term.per]
            if count:
                means[name] = total / count
                loss += term.weight * means[name] if term.weight else 0.0
        return means | {"loss": loss}
