"""fp32 masters and gradients for a module that computes in a lower precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from burnish.core.precision import computing_in, dither_into, substituting


class Weights:
    """Outside `computing`, the module has the precisions that its owner gave it."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module, self._dtype = module, dtype
        self._trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.masters = {name: each.detach().float() for name, each in self._trained.items()}
        self._is_computing = False
        on_grid = (name for name, each in self.masters.items() if torch.equal(each.bfloat16().float(), each))
        self._dithered = {name for name in on_grid if self.masters[name].is_contiguous()}

    @property
    def device(self) -> torch.device:
        return next(iter(self.masters.values())).device

    @property
    def gradients(self) -> list[Tensor]:
        """Kept from step to step, because fresh memory is slow."""
        for master in self.masters.values():
            if master.grad is None:
                master.grad = torch.empty_like(master)
        return [each.grad for each in self.masters.values() if each.grad is not None]

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Put the module into the compute precision."""
        if self._is_computing:
            yield
            return
        self._adopt_changes()
        stored = {name: each.data for name, each in self._trained.items()}
        frozen = (each for each in self._module.parameters() if not each.requires_grad)
        try:
            self._is_computing = True
            for name, weight in self._trained.items():
                weight.grad = None
                if weight.dtype != self._dtype:
                    weight.data = self._round(name, torch.empty_like(weight, dtype=self._dtype))
            with computing_in(frozen, self._dtype):
                yield
        finally:
            self._is_computing = False
            for name, weight in self._trained.items():
                weight.grad, weight.data = None, stored[name]
            self.publish()

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Put the masters into the module, to be saved."""
        if not self._is_computing:
            self._adopt_changes()
        with substituting(zip(self._trained.values(), self.masters.values(), strict=True)):
            yield

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Sum the gradients of the block's backward passes into those of the masters."""
        with ExitStack() as stack:
            for weight, total in zip(self._trained.values(), self.gradients, strict=True):
                weight.main_grad = total.zero_()  # type: ignore[attr-defined]  # a kernel may add to it directly
                stack.callback(delattr, weight, "main_grad")
                stack.enter_context(weight.register_post_accumulate_grad_hook(_collect))
            yield

    def publish(self) -> None:
        """Bring the module's weights up to date with the masters."""
        for name, weight in self._trained.items():
            if weight.dtype != torch.float32:
                self._round(name, weight.data)

    def free_gradients(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def _round(self, name: str, low: Tensor) -> Tensor:
        if low.dtype == torch.bfloat16 and name in self._dithered:
            dither_into(low, self.masters[name])
            return low
        return low.copy_(self.masters[name])

    def _adopt_changes(self) -> None:
        """The owner may have loaded other weights since the masters were made."""
        for name, weight in self._trained.items():
            if weight.dtype == torch.float32 or not torch.equal(self._round(name, torch.empty_like(weight)), weight):
                self.masters[name].data = weight.data.float()


def _collect(weight: Any) -> None:
    gradient, weight.grad = weight.grad, None
    if gradient is None:
        return
    if gradient.is_sparse:
        weight.main_grad.index_add_(0, gradient._indices()[0], gradient._values().float())
    else:
        weight.main_grad.add_(gradient)
