"""The contract between the loop and a training method."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

Row = TypeVar("Row")
Batch = TypeVar("Batch")

# In place of a count's name: the term is logged as its extreme over the step.
MIN, MAX = "lowest", "highest"


@dataclass(frozen=True)
class Term:
    """A sum over one micro-batch. The loop divides it by a count of the whole step."""

    total: Tensor
    per: str  # the count that divides it: "trained_tokens", "pairs"
    weight: float = 1.0  # its share of the loss; 0 is logged only


def metric(values: Tensor, per: str) -> Term:
    """A metric: a term without weight."""
    return Term(values.detach().sum(), per, weight=0)


@dataclass(frozen=True)
class Step(Generic[Batch]):
    """The work of one optimizer step."""

    batches: Sequence[Batch]
    counts: dict[str, float]  # what terms are divided by; "tokens" also measures the speed
    metrics: dict[str, float] = field(default_factory=dict)  # known before the loss is
    dummy_batches: int = 0  # so many of the last batches count for nothing, and keep this rank in step with the others


@dataclass(frozen=True)
class Round:
    """Where in the run a group of rows stands."""

    index: int
    training: bool = True


@dataclass(frozen=True)
class BatchSchedule:
    """How many rows make a round, and how many optimizer steps the round gives."""

    examples: int
    steps: int = 1
    drop_last: bool = False  # leave out an epoch's last round if it is short of rows
    is_endless: bool = False  # rounds are ranges of positions in a stream of epochs, which the method reads itself


class Method(ABC, Generic[Row, Batch]):
    """Turns rows into steps and micro-batches into sums.

    It never divides by a count, so its gradient cannot depend on how a step is cut.
    """

    module: nn.Module  # its parameters that require a gradient are trained
    dtype: torch.dtype  # the precision in which the module computes
    batch_schedule: BatchSchedule
    gradient_buffers: Any
    uses_dropout = True

    @abstractmethod
    def prepare(self, rows: list[Row], round: Round) -> Iterable[Step[Batch]]:
        """The steps of one round. The optimizer moves between one and the next."""

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Term]:
        """Terms by the names under which they are logged; `loss` is logged as their weighted sum."""

    @abstractmethod
    def export(self, folder: Path, exact: bool = False) -> None:
        """Write the result in the form that its users open; with `exact`, round no weight."""

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """Add the metrics that follow from the means of others."""
        return means

    def measure(self, rows: Any) -> dict[str, float] | None:
        """Metrics on held-out rows, for a method whose evaluation is not its loss."""
        return None

    def before_update(self, gradients: dict[str, Tensor]) -> None:
        """May change the step's gradients in place, by the names of their weights."""

    def after_update(self) -> None:
        """Runs after the optimizer has moved the weights."""

    def state(self) -> dict[str, Tensor]:
        """Tensors beyond the trained weights that a checkpoint saves and fills in place."""
        return {}

    def identity(self) -> dict[str, str]:
        """Fingerprints of what a checkpoint does not hold and a resumed run needs unchanged."""
        return {}

    def keep_layout(self, saved: dict[str, Any]) -> None:
        """Cut steps as a saved run on this kind of device did, where that still fits."""

    def reduce_memory(self) -> bool:
        """After running out of memory: plan for less, and return whether that was possible."""
        return False

    def layout(self) -> dict[str, int]:
        """How steps are cut. Another cut changes rounding and dropout, so a checkpoint records it."""
        return {}
