"""The callbacks' events inside an optimizer step or an evaluation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from burnish.distributed import is_sharded, to_local
from burnish.distributed.sharding import as_dtensor
from burnish.training.callbacks import CallbackHandler
from burnish.training.master_weights import MasterWeights


class EvenlySpacedCalls:
    """Calls a function `count` times in the course of some work.

    Packed micro-batches go by tokens, so this gives every rank as many events as transformers' batches would.
    """

    def __init__(self, function: Callable[[], None], count: int, skips_last: bool = False) -> None:
        self._function, self._count = function, count
        self._limit = count - 1 if skips_last else count
        self._calls = 0

    def advance(self, done: int, total: int) -> None:
        """Make the calls that are due after `done` of `total` parts of the work."""
        while self._calls < min(done * self._count // total, self._limit):
            self._calls += 1
            self._function()


class StepEvents:
    """Calls what transformers calls during one step that it would split into `substeps` micro-batches."""

    def __init__(self, callbacks: CallbackHandler, weights: MasterWeights, substeps: int) -> None:
        self._callbacks, self._weights = callbacks, weights
        self.after_batches = EvenlySpacedCalls(
            lambda: callbacks.call_event("on_substep_end"), substeps, skips_last=True
        ).advance

    @property
    def shows_gradients(self) -> bool:
        """Whether any callback gets the step's gradient."""
        return any(map(self._callbacks.is_handled, ("on_pre_optimizer_step", "on_optimizer_step")))

    def with_gradients(self, event: str) -> None:
        """Call an event at which callbacks find the step's clipped gradient in `.grad`."""
        if self._callbacks.is_handled(event):
            with _gradients_in_model(self._weights):
                self._callbacks.call_event(event)


@contextmanager
def _gradients_in_model(weights: MasterWeights) -> Iterator[None]:
    """Put the masters' gradients on the model's parameters inside the block, and take over changes to them."""
    parameters, gradients = list(weights.parameters.values()), weights.gradients
    lent = list(map(_as_grad_of, parameters, gradients))
    versions = [gradient._version for gradient in gradients]
    try:
        for weight, copy in zip(parameters, lent, strict=True):
            weight.grad = copy
        yield
        for weight, gradient, copy, version in zip(parameters, gradients, lent, versions, strict=True):
            if weight.grad is None:
                gradient.zero_()
            elif weight.grad is not copy or gradient._version == version:  # Otherwise the master's itself was changed.
                found = to_local(weight.grad)
                if not torch.equal(found, gradient.to(found)):  # An unchanged gradient keeps its precision.
                    gradient.copy_(found)
    finally:
        for weight in parameters:
            weight.grad = None


def _as_grad_of(weight: Tensor, gradient: Tensor) -> Tensor:
    local = gradient.to(to_local(weight))
    return as_dtensor(local, weight) if is_sharded(weight) else local
