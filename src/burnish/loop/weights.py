"""fp32 masters and gradients for a module that computes in a lower precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from burnish.core.errors import InputError
from burnish.core.precision import computing_in, dither_into


class Weights:
    """Outside `computing`, the module has the precisions that its owner gave it."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, on_host: bool = False) -> None:
        """With `on_host`, the masters and all that the optimizer builds on them stay off the device."""
        self._module, self._dtype = module, dtype
        self._trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.device = next(iter(self._trained.values())).device
        self.home = torch.device("cpu") if on_host else self.device
        self.masters = {name: each.detach().to(self.home).float() for name, each in self._trained.items()}
        self._is_computing = False
        on_grid = (name for name, each in self.masters.items() if torch.equal(each.bfloat16().float(), each))
        self._dithered = {name for name in on_grid if self.masters[name].is_contiguous()}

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
                    is_master = self._dtype == torch.float32 and self.home == self.device
                    weight.data = self.masters[name] if is_master else self._rounded(name, self._dtype)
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
        masters = {id(weight): nn.Parameter(self.masters[name]) for name, weight in self._trained.items()}
        with ExitStack() as stack:
            for module in self._module.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    if id(weight) in masters:
                        stack.callback(setattr, module, name, weight)
                        setattr(module, name, masters[id(weight)])
            yield

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Sum the gradients of the block's backward passes into those of the masters."""
        with ExitStack() as stack:
            for weight, total in zip(self._trained.values(), self.gradients, strict=True):
                stack.enter_context(weight.register_post_accumulate_grad_hook(partial(_collect, total.zero_())))
                if self.home == self.device:
                    weight.main_grad = total  # type: ignore[attr-defined]  # a kernel may add to it directly
                    stack.callback(delattr, weight, "main_grad")
            yield

    def check_unchanged(self) -> None:
        if {name for name, each in self._module.named_parameters() if each.requires_grad} != self._trained.keys():
            raise InputError("Weights were frozen or unfrozen after the trainer was made. Do that before making it.")

    def publish(self) -> None:
        """Bring the module's weights up to date with the masters."""
        for name, weight in self._trained.items():
            if not self._is_own_master(weight):
                self._round_into(name, weight.data)

    def free_gradients(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def _is_own_master(self, weight: Tensor) -> bool:
        return weight.dtype == torch.float32 and weight.device == self.home

    def _rounded(self, name: str, dtype: torch.dtype) -> Tensor:
        return self._round_into(name, torch.empty_like(self._trained[name], dtype=dtype))

    def _round_into(self, name: str, low: Tensor) -> Tensor:
        master = self.masters[name]
        if low.dtype != torch.bfloat16 or name not in self._dithered:
            return low.copy_(master)
        beside = low if low.device == self.home else torch.empty_like(master, dtype=low.dtype)
        dither_into(beside, master)
        return low.copy_(beside)

    def _adopt_changes(self) -> None:
        """The owner may have loaded other weights since the masters were made."""
        for name, weight in self._trained.items():
            if self._is_own_master(weight) or not torch.equal(self._rounded(name, weight.dtype), weight):
                self.masters[name].data = weight.data.to(self.home).float()


def _collect(total: Tensor, weight: Tensor) -> None:
    gradient, weight.grad = weight.grad, None
    if gradient is None:
        return
    gradient = gradient.to(total.device)
    if gradient.is_sparse:
        total.index_add_(0, gradient._indices()[0], gradient._values().float())
    else:
        total.add_(gradient)
