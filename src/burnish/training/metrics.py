"""Adding up terms and metrics."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from burnish.distributed.mesh import Mesh
from burnish.distributed.world import world_group
from burnish.utils import io
from burnish.utils.terms import MAX, MIN, Step, Term

_EXTREMES = {MIN: torch.minimum, MAX: torch.maximum}


def objective(terms: dict[str, Term], counts: dict[str, float]) -> Tensor | None:
    """A micro-batch's share of the step's loss."""
    shares = [
        each.total * (each.weight / counts[each.per]) for each in terms.values() if each.weight and counts[each.per]
    ]
    return torch.stack(shares).sum() if shares else None


@dataclass
class MetricAccumulator:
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
        if world_group().size > 1:
            own = {
                name: replace(each, total=each.total.cpu()) for name, each in self.terms.items() if mesh.reports_metrics
            }
            self.terms = {}
            for terms in world_group().all_gather_object(own):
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


class MetricsFile:
    def __init__(self, folder: Path, history: Iterable[dict[str, Any]]) -> None:
        """The file begins again from `history`, so that a resumed run has no step twice."""
        self._path = folder / "metrics.jsonl"
        self._last: dict[str, Any] = {}
        self._last_start = self._end = 0
        with io.report_write_errors(str(self._path)):
            self._path.write_bytes(b"")
        for entry in history:
            self.log(entry, entry["step"])

    def log(self, metrics: dict[str, Any], step: int) -> None:
        if self._last.get("step") != step:
            self._last, self._last_start = {"step": step}, self._end
        for name, value in metrics.items():  # JSON has no NaN
            self._last[name] = None if isinstance(value, float) and not math.isfinite(value) else value
        with io.report_write_errors(str(self._path), "Earlier checkpoints are whole."), self._path.open("r+b") as file:
            file.seek(self._last_start)
            file.write(json.dumps(self._last, default=str).encode() + b"\n")
            self._end = file.truncate()
