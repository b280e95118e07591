"""The fp32 sum of a weight's gradients over the micro-batches of a step."""

from torch import Tensor


class GradientSum:
    """The first gradient is copied in, which spares a pass to clear the sum and another to add to it."""

    def __init__(self, memory: Tensor) -> None:
        self._memory, self._is_stale = memory, True

    def total(self) -> Tensor:
        """So far. A kernel may add to it in place."""
        is_stale, self._is_stale = self._is_stale, False
        return self._memory.zero_() if is_stale else self._memory

    def collect(self, weight: Tensor) -> None:
        gradient, weight.grad = weight.grad, None
        if gradient is None:
            return
        gradient = gradient.to(self._memory.device)
        if gradient.is_sparse:
            self.total().index_add_(0, gradient._indices()[0], gradient._values().float())
        elif self._is_stale:
            self._memory.copy_(gradient)
            self._is_stale = False
        else:
            self._memory.add_(gradient)


def total_of(weight: Tensor | None) -> Tensor | None:
    """Where the loop sums this weight's gradient, if a kernel can add to that and so never hold one whole."""
    found = getattr(weight, "gradient_sum", None)
    return None if found is None else found.total()
