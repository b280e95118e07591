"""Adding up loss terms and metrics over micro-batches, ranks and steps."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from burnish.distributed import Mesh, world_group
from burnish.utils.terms import MAX, MIN, Batch, Step, Term
from burnish.utils.transfers import HostCopy, to_device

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
    """Sums terms over one step, or over all steps of an evaluation. They stay on the device until `all_reduce`."""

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

    def loss_parts(self) -> list[Tensor]:
        """Return this rank's sums so far of the terms that make up the loss."""
        parts = (term for term in self._terms.values() if term.weight)
        return _on_one_device([term.total for term in parts if term.per in _EXTREMES or self._counts[term.per]])

    def all_reduce(self, mesh: Mesh, meanwhile: Callable[[], None] | None = None) -> Self:
        """Bring the terms to the host in one read, and add the other ranks'. The counts cover all ranks already.

        `meanwhile` can queue work on the device, for which the read does not wait.
        """
        totals = _on_one_device([term.total for term in self._terms.values()])
        copy = HostCopy(torch.stack(totals) if totals else torch.empty(0))
        if meanwhile is not None:
            meanwhile()
        pairs = zip(self._terms.items(), copy.read(), strict=True)
        self._terms = local_terms = {name: replace(term, total=total) for (name, term), total in pairs}
        if world_group().size > 1:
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


def _on_one_device(totals: list[Tensor]) -> list[Tensor]:
    """A subclass may make a term on the host."""
    device = next((total.device for total in totals if not total.is_cpu), None)
    return totals if device is None else [to_device(total, device) for total in totals]
