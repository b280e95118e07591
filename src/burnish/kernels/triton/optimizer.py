"""`rounding.round_with_dither` for any number of tensors in one kernel.

A program takes one period of the dither from one tensor, and finds it in a table of addresses. The kernel works on the
bits as integers, so its result does not depend on how a card converts floats.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.rounding import DITHER_PERIOD, DITHER_STEP
from burnish.kernels.triton import Pointer, launch
from burnish.utils.transfers import to_device


def round_with_dither(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    pairs = zip(targets, sources, strict=True)
    table = _table(tuple((out.data_ptr(), values.data_ptr(), out.numel()) for out, values in pairs), targets[0].device)
    if len(table):
        launch(_round_kernel, (len(table),), table, STEP=DITHER_STEP, PERIOD=DITHER_PERIOD, BLOCK=4096, num_warps=8)


@lru_cache(maxsize=1024)
def _table(tensors: tuple[tuple[int, int, int], ...], device: torch.device) -> Tensor:
    """Return [programs, 3]: the target's address, the source's, and the number of values."""
    rows = []
    for target, source, size in tensors:
        starts = np.arange(0, size, DITHER_PERIOD, dtype=np.int64)
        rows.append(np.stack([target + 2 * starts, source + 4 * starts, (size - starts).clip(max=DITHER_PERIOD)], 1))
    return to_device(np.concatenate(rows), device)


@triton.jit
def _round_kernel(table: Pointer, STEP: tl.constexpr, PERIOD: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = table + 3 * tl.program_id(0)
    target = tl.load(row).to(tl.pointer_type(tl.int16))
    source = tl.load(row + 1).to(tl.pointer_type(tl.int32))
    size = tl.load(row + 2).to(tl.int32)
    for start in range(0, size, BLOCK):
        index = start + tl.arange(0, BLOCK)
        # A card's own NaN is 0x7FFFFFFF, which the dither would turn into a zero.
        bits = tl.minimum(tl.load(source + index, mask=index < size), 0x7FC00000) + ((index * STEP) & (PERIOD - 1))
        tl.store(target + index, (bits >> 16).to(tl.int16), mask=index < size)
