"""Running a module in another precision than it is stored in, and leaving it as it was."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import nn


@cache
def _dither(device: torch.device) -> torch.Tensor:
    """All 16-bit numbers, evenly spread over any short stretch by the golden ratio."""
    size = 1 << (17 if device.type == "cpu" else 24)
    return (torch.arange(size) * 40503 % 65536).to(device, torch.int32)


def dither_into(low: torch.Tensor, values: torch.Tensor) -> None:
    """Round fp32 to bf16 without bias, by a fixed pattern. A value that bf16 holds stays as it is.

    Weights that were stored in bf16 start exactly on its grid. Rounding to the nearest would then hide
    every update until it has grown to half a unit, which takes many steps at usual learning rates.
    """
    dither = _dither(values.device)
    for target, part in zip(low.view(-1).split(len(dither)), values.view(-1).split(len(dither)), strict=True):
        target.copy_((part.view(torch.int32) + dither[: len(part)]).bitwise_and_(-65536).view(torch.float32))


@contextmanager
def computing_in(weights: Iterable[nn.Parameter], dtype: torch.dtype) -> Iterator[None]:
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
def substituting(stand_ins: Iterable[tuple[nn.Parameter, torch.Tensor]]) -> Iterator[None]:
    """Give weights other values for the length of a block."""
    originals = []
    try:
        for weight, values in stand_ins:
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
