"""Running a module in another precision than it is stored in, and leaving it as it was."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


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
            originals.append((weight, weight.data))
            weight.data = values
        yield
    finally:
        for weight, values in originals:
            weight.data = values
