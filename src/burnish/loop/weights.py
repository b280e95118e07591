"""fp32 masters and gradients for a module that computes in a lower precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from burnish.core.precision import computing_in, substituting


class Weights:
    """Outside `computing`, the module has the precisions that its owner gave it."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module, self._dtype = module, dtype
        self._trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.masters = {name: each.detach().float() for name, each in self._trained.items()}
        self._untouched: set[str] = set()  # those whose gradient buffer still holds the last step's
        self._is_computing = False

    @property
    def device(self) -> torch.device:
        return next(iter(self.masters.values())).device

    @property
    def gradients(self) -> list[Tensor]:
        return [self._gradient(name) for name in self.masters]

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
                    weight.data = self.masters[name].to(self._dtype)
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
        self._untouched = set(self._trained)
        with ExitStack() as hooks:
            for name, weight in self._trained.items():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._collect, name)))
            yield
        for name in self._untouched:
            self._gradient(name).zero_()

    def publish(self) -> None:
        """Bring the module's weights up to date with the masters."""
        for name, weight in self._trained.items():
            if weight.dtype != torch.float32:
                weight.data.copy_(self.masters[name])

    def free_gradients(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def _collect(self, name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        if name in self._untouched:
            self._untouched.remove(name)
            self._gradient(name).copy_(weight.grad)
        else:
            self._gradient(name).add_(weight.grad)
        weight.grad = None

    def _gradient(self, name: str) -> Tensor:
        master = self.masters[name]
        if master.grad is None:  # kept from step to step, because fresh memory is slow
            master.grad = torch.empty_like(master)
        return master.grad

    def _adopt_changes(self) -> None:
        """The owner may have loaded other weights since the masters were made."""
        for name, weight in self._trained.items():
            master = self.masters[name]
            if weight.dtype == torch.float32 or not torch.equal(master.to(weight.dtype), weight):
                master.data = weight.data.float()
