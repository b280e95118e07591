"""The contract between the training loop and a training method.

A method returns sums and names the count that divides each of them. The loop divides by the counts of the whole
optimizer step, so the gradient depends neither on the micro-batch size nor on the number of processes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from burnish.utils.errors import RunError

Example = TypeVar("Example", contravariant=True)
Batch = TypeVar("Batch")

# A metric with one of these in place of a count is logged as its minimum or maximum over the step.
MIN, MAX = "min", "max"


class DivergenceError(RunError):
    """The weights no longer give finite numbers, so the loop must not save them."""


@dataclass(frozen=True)
class Term:
    """A sum over one micro-batch: a part of the loss, or a metric."""

    total: Tensor  # a scalar
    per: str  # the name of the count that divides it, such as "trained_tokens" or "pairs"
    weight: float = 1.0  # its coefficient in the loss; with 0 it is only logged


def metric(values: Tensor, per: str) -> Term:
    """Return a term that logs the mean of `values` and adds nothing to the loss."""
    return Term(values.detach().sum(), per, weight=0)


def weighted_loss(terms: Mapping[str, Term], counts: Mapping[str, float]) -> Tensor | None:
    """Return a micro-batch's share of the step's loss, or None if it has none."""
    parts = (term for term in terms.values() if term.weight and counts[term.per])
    shares = [term.total * (term.weight / counts[term.per]) for term in parts]
    return torch.stack(shares).sum() if shares else None


@dataclass(frozen=True)
class Backward:
    """Normalizes a micro-batch's terms and backpropagates them. The loop makes one for every micro-batch."""

    counts: Mapping[str, float]
    scale: float  # fp16's loss scale, or 0 for a dummy batch

    def __call__(self, terms: Mapping[str, Term]) -> None:
        loss = weighted_loss(terms, self.counts)
        if loss is not None and loss.requires_grad:
            (loss * self.scale).backward()


@dataclass(frozen=True)
class Step(Generic[Batch]):
    """The work of one optimizer step."""

    batches: Sequence[Batch]  # this rank's micro-batches
    counts: dict[str, float]  # totals over all ranks; "tokens" also measures throughput
    metrics: dict[str, float] = field(default_factory=dict)  # those known before the forward pass, such as rewards
    dummy_batches: int = 0  # this many of the last batches have no weight, and only keep the ranks' collectives aligned
    exposes_grads: bool = False  # whether the method must find each micro-batch's gradient in `.grad`
    substeps: int = 1  # the micro-batches per rank that transformers would have, which callbacks count


@dataclass(frozen=True)
class Round:
    """One draw of examples: a step for SFT, a generation batch for GRPO, a buffer of activations for an SAE."""

    index: int
    training: bool = True


@dataclass(frozen=True)
class BatchSchedule:
    """How many examples make a round, and how many optimizer steps the round gives."""

    examples: int
    steps: int = 1
    drop_last: bool = False  # leave out an epoch's last round if it is incomplete
    is_endless: bool = False  # the method gets a range of positions in a stream of epochs, and reads them itself
    is_on_policy: bool = False  # a round's steps depend on its first weights, so resuming inside it is not exact


class TrainingMethod(Protocol[Example, Batch]):
    """All that the loop knows of a trainer."""

    batch_schedule: BatchSchedule

    def set_train_mode(self) -> None:
        """Put the model into training mode, which an evaluation or a callback may have left."""

    def iter_steps(self, examples: Sequence[Example], round: Round) -> Iterable[Step[Batch]]:
        """Yield the steps of one round. The optimizer moves between one and the next."""

    def run_batch(self, batch: Batch, backward: Backward | None) -> dict[str, Term]:
        """Return a micro-batch's terms by their logged names. In training, also pass them to `backward`."""

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the means of the terms, with the metrics that follow from them."""
        return means

    def before_optimizer_step(self, gradients: dict[str, Tensor]) -> None:
        """Change the clipped gradients in place, if the method needs to. They come by parameter name."""
        return

    def after_optimizer_step(self) -> None:
        """React to the new weights."""

    def recover(self) -> None:
        """Clear what a pass that ended in an error has left behind."""
        return

    def reduce_memory(self) -> bool:
        """Plan for less memory after running out of it, and return whether that was possible."""
        return False

    def evaluate(self) -> dict[str, float]:
        """Return and log the metrics of the evaluation sets."""

    def log(self, logs: dict[str, float]) -> None:
        """Record the metrics of the current step."""
