"""The callbacks' events inside an optimizer step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from burnish.distributed import is_sharded, to_local
from burnish.training.callbacks import CallbackHandler
from burnish.training.master_weights import MasterWeights


class StepEvents:
    """Calls what transformers calls during one step that it would split into `substeps` micro-batches."""

    def __init__(self, callbacks: CallbackHandler, weights: MasterWeights, substeps: int) -> None:
        self._callbacks, self._weights, self._substeps, self._ended = callbacks, weights, substeps, 0

    def after_batches(self, done: int, total: int) -> None:
        """Every rank gets as many events, though packed micro-batches go by tokens. The last substep has none."""
        while self._ended < min(done * self._substeps // total, self._substeps - 1):
            self._ended += 1
            self._callbacks.call_event("on_substep_end")

    def with_gradients(self, event: str) -> None:
        """Call an event at which callbacks find the step's clipped gradient in `.grad`."""
        if self._callbacks.is_handled(event):
            with _gradients_in_model(self._weights):
                self._callbacks.call_event(event)


@contextmanager
def _gradients_in_model(weights: MasterWeights) -> Iterator[None]:
    """Put the masters' gradients on the model's parameters inside the block, and take over changes to them."""
    parameters, gradients = list(weights.parameters.values()), weights.gradients
    lent, versions = list(map(_like, parameters, gradients)), [gradient._version for gradient in gradients]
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


def _like(weight: Tensor, gradient: Tensor) -> Tensor:
    local = gradient.to(to_local(weight))
    if not is_sharded(weight):
        return local
    layout = {name: getattr(weight, name) for name in ("device_mesh", "placements", "shape")}
    return weight.from_local(local, **layout, stride=weight.stride())  # type: ignore[attr-defined]
