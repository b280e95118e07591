"""The functions of `sparse_rows` in Triton. Each reads its rows once, and sums in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.triton import Number, Pointer, launch

_TILE = 2048  # The values that a program reads at once.


def sum_rows(out: Tensor, table: Tensor, indices: Tensor, weights: Tensor, offsets: Tensor, adds: bool) -> Tensor:
    """All bags go through one block of columns before the next, so a row that several have is still in the cache."""
    entries = 16 if len(indices) >= 16 * len(out) else 4
    width, block = out.shape[1], min(triton.next_power_of_2(out.shape[1]), _TILE // entries)
    arguments = table.contiguous(), indices, weights.contiguous(), offsets
    launch(_sum_kernel, (len(out), triton.cdiv(width, block)), out, *arguments, adds, width, entries, block)
    return out


def dot_rows(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    out, entries = left.new_empty(len(left_rows)), 8
    arguments = left.contiguous(), left_rows, right.contiguous(), right_rows, len(out)
    launch(_dot_kernel, (triton.cdiv(len(out), entries),), out, *arguments, left.shape[1], entries, _TILE // entries)
    return out


def remove_parallel(gradient: Tensor, rows: Tensor) -> None:
    launch(_parallel_kernel, (len(rows),), gradient, rows, **_whole_row(rows))


def normalize(rows: Tensor) -> None:
    launch(_normalize_kernel, (len(rows),), rows, **_whole_row(rows))


def _whole_row(rows: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(rows.shape[1])
    return {"WIDTH": rows.shape[1], "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def _sum_kernel(
    out: Pointer, table: Pointer, indices: Pointer, weights: Pointer, offsets: Pointer,
    ADDS: tl.constexpr, WIDTH: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    bag, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, stop = tl.load(offsets + bag), tl.load(offsets + bag + 1)
    if start < stop or not ADDS:
        parts = tl.zeros((ENTRIES, BLOCK), tl.float32)
        for first in range(start, stop, ENTRIES):
            entry = first + tl.arange(0, ENTRIES)[:, None]
            row = tl.load(indices + entry, mask=entry < stop, other=0)
            values = tl.load(table + row * WIDTH + column[None, :], (entry < stop) & (column[None, :] < WIDTH), 0.0)
            parts += tl.load(weights + entry, mask=entry < stop, other=0.0) * values
        total = tl.sum(parts, 0)
        if ADDS:
            total += tl.load(out + bag * WIDTH + column, mask=column < WIDTH)
        tl.store(out + bag * WIDTH + column, total, mask=column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _dot_kernel(
    out: Pointer, left: Pointer, left_rows: Pointer, right: Pointer, right_rows: Pointer, count: Number,
    WIDTH: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    first = left + tl.load(left_rows + entry, mask=entry < count, other=0)[:, None] * WIDTH
    second = right + tl.load(right_rows + entry, mask=entry < count, other=0)[:, None] * WIDTH
    parts = tl.zeros((ENTRIES, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        parts += tl.load(first + column, column < WIDTH, 0.0) * tl.load(second + column, column < WIDTH, 0.0)
    tl.store(out + entry, tl.sum(parts, 1), mask=entry < count)


@triton.jit
def _parallel_kernel(gradient: Pointer, rows: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.arange(0, BLOCK)
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    values, row = tl.load(gradient + place, column < WIDTH, 0.0), tl.load(rows + place, column < WIDTH, 0.0)
    tl.store(gradient + place, values - row * tl.sum(values * row, 0), mask=column < WIDTH)


@triton.jit
def _normalize_kernel(rows: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.arange(0, BLOCK)
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(rows + place, column < WIDTH, 0.0)
    tl.store(rows + place, row / tl.sqrt_rn(tl.sum(row * row, 0)), mask=column < WIDTH)
