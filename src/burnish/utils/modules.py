"""Changing modules for a while, and leaving them as they were."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def override_attributes(modules: Sequence[Any], **values: Any) -> Iterator[None]:
    """Set plain attributes of modules for the length of a block."""
    before = [{name: vars(module)[name] for name in values if name in vars(module)} for module in modules]
    for module in modules:
        vars(module).update(values)
    try:
        yield
    finally:
        for module, own in zip(modules, before, strict=True):
            for name in values:
                del vars(module)[name]
            vars(module).update(own)


@contextmanager
def replace_parameters(model: nn.Module, weights: Mapping[int, nn.Parameter]) -> Iterator[None]:
    """Put other parameters in place of a model's, which are given by `id`."""
    with ExitStack() as stack:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if id(weight) in weights:
                    stack.callback(setattr, module, name, weight)
                    setattr(module, name, weights[id(weight)])
        yield


class GradientBuffer:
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


class GradientBuffers:
    """The `GradientBuffer` of each trained weight, shared by the loop and by the kernels that add to one directly."""

    def __init__(self) -> None:
        self._buffers: dict[int, GradientBuffer] = {}

    @contextmanager
    def offer(self, buffers: Iterable[tuple[Tensor, GradientBuffer]]) -> Iterator[None]:
        """Offer each weight's buffer to the kernels inside the block."""
        self._buffers = {id(weight): buffer for weight, buffer in buffers}
        try:
            yield
        finally:
            self._buffers = {}

    def get(self, weight: Tensor | None) -> GradientBuffer | None:
        """Return the weight's buffer, or None if its gradient must go through autograd."""
        # The loop's own hook is one. Any other expects to see the gradient.
        if weight is None or weight._backward_hooks or len(weight._post_accumulate_grad_hooks or ()) > 1:
            return None
        return self._buffers.get(id(weight))


def total_of(weight: Tensor | None) -> Tensor | None:
    """Where the loop sums this weight's gradient, if a kernel can add to that and so never hold one whole."""
    found = getattr(weight, "gradient_sum", None)
    return None if found is None else found.total()


@cache
def _dither(device: torch.device) -> torch.Tensor:
    """All 16-bit numbers, evenly spread over any short stretch by the golden ratio."""
    size = 1 << (17 if device.type == "cpu" else 24)
    return (torch.arange(size) * 40503 % 65536).to(device, torch.int32)


def round_with_dither(low: torch.Tensor, values: torch.Tensor) -> None:
    """Round fp32 to bf16 without bias, by a fixed pattern. A value that bf16 holds stays as it is.

    Weights that were stored in bf16 start exactly on its grid. Rounding to the nearest would then hide
    every update until it has grown to half a unit, which takes many steps at usual learning rates.
    """
    dither = _dither(values.device)
    for target, part in zip(low.view(-1).split(len(dither)), values.view(-1).split(len(dither)), strict=True):
        target.copy_((part.view(torch.int32) + dither[: len(part)]).bitwise_and_(-65536).view(torch.float32))


@contextmanager
def cast_temporarily(weights: Iterable[nn.Parameter], dtype: torch.dtype) -> Iterator[None]:
    """Cast weights that do not change inside the block. An original is kept only if the cast loses bits."""
    originals = []
    try:
        for weight in weights:
            if weight.is_floating_point() and weight.dtype != dtype:
                original, cast = weight.data, weight.data.to(dtype)
                is_exact = torch.equal(cast.to(original.dtype), original)
                originals.append((weight, original.dtype, cast if is_exact else original))
                weight.data = cast
        yield
    finally:
        while originals:
            weight, stored, values = originals.pop()
            weight.data = values.to(stored)


@contextmanager
def swap_weights(swapped_weights: Iterable[tuple[nn.Parameter, torch.Tensor]]) -> Iterator[None]:
    """Give weights other values for the length of a block."""
    originals = []
    try:
        for weight, values in swapped_weights:
            originals.append((weight, _swap(weight, values)))
        yield
    finally:
        for weight, values in originals:
            _swap(weight, values)


def _swap(weight: nn.Parameter, values: torch.Tensor) -> torch.Tensor:
    """Return the old values. FSDP keeps views of a shard, so that changes in place."""
    if (shard := getattr(weight, "_local_tensor", None)) is None:
        old, weight.data = weight.data, values
        return old
    old = shard.detach().clone()
    shard.detach().copy_(values)
    return values.copy_(old)
