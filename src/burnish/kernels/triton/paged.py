"""`paged.PagedAttention` in three Triton kernels, whose grids depend only on the number of rows.

The first stores the new tokens, the second takes one part of `paged.part_tables` in each program, and the third merges
each row's parts.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.attention import AttentionParams
from burnish.kernels.paged import MAX_PARTS, PAGE_SIZE, PART_ROWS
from burnish.kernels.triton import Number, Pointer, launch


class TritonAttention(NamedTuple):
    pages: Tensor
    parts: Tensor
    bounds: Tensor

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        (rows, heads, width), key_heads, value_width = query.shape, keys.shape[1], values.shape[3]
        sizes = _block_sizes(heads // key_heads, width, value_width, query.element_size())
        partial = query.new_empty(rows, MAX_PARTS, heads, value_width, dtype=torch.float32)
        logsumexp, output = partial.new_empty(rows, MAX_PARTS, heads), query.new_empty(rows, heads, value_width)
        query, key, value = (states if states.stride(2) == 1 else states.contiguous() for states in (query, key, value))
        tables, widths = (self.pages, self.bounds, self.pages.shape[1]), {"WIDTH": width, "VALUE_WIDTH": value_width}
        new = key, *key.stride()[:2], value, *value.stride()[:2]
        blocks = {"KEY_HEADS": key_heads, "PAGE": PAGE_SIZE, "D": sizes["D"], "V": sizes["V"]}
        launch(_store_kernel, (rows, key_heads), keys, values, *new, *tables, **widths | blocks)
        grid = rows, MAX_PARTS, key_heads * triton.cdiv(PART_ROWS * heads // key_heads, sizes["QUERIES"])
        shape = {"HEADS": heads, "PARTS": MAX_PARTS, "VALUE_WIDTH": value_width}
        window, is_chunked = params.window or (0, False)
        options = {"SCALE": params.scale, "SOFTCAP": params.softcap or 0.0, "WINDOW": window, "CHUNKED": is_chunked}
        arguments = logsumexp, query, *query.stride()[:2], keys, values, *self, self.pages.shape[1]
        constants = {"KEY_HEADS": key_heads, "WIDTH": width, "PAGE": PAGE_SIZE, "num_stages": 2}
        launch(_attend_kernel, grid, partial, *arguments, **shape | options | constants | sizes)
        merged = partial, logsumexp, self.bounds, logsumexp if params.sinks is None else params.sinks
        launch(_merge_kernel, (rows, heads), output, *merged, **shape, V=sizes["V"], SINKS=params.sinks is not None)
        return output


@cache
def _block_sizes(group: int, width: int, value_width: int, itemsize: int) -> dict[str, int]:
    """A block of queries, keys or values has at most 16 KiB, so that all fit the smallest card's shared memory."""
    widths = [max(triton.next_power_of_2(size), 16) for size in (width, value_width)]
    tokens = min(max(16_384 // (max(widths) * itemsize), 16), 64)
    return {
        "QUERIES": min(triton.next_power_of_2(PART_ROWS * group), tokens),
        "KEYS": tokens,
        "D": widths[0],
        "V": widths[1],
    }


@triton.jit
def _store_kernel(
    keys: Pointer, values: Pointer, key: Pointer, key_row_stride: Number, key_head_stride: Number,
    value: Pointer, value_row_stride: Number, value_head_stride: Number, pages: Pointer, bounds: Pointer,
    columns: Number, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, KEY_HEADS: tl.constexpr, PAGE: tl.constexpr,
    D: tl.constexpr, V: tl.constexpr,
) -> None:  # fmt: skip
    """Padding rows write to page 0."""
    row, head, across, value_across = tl.program_id(0), tl.program_id(1), tl.arange(0, D), tl.arange(0, V)
    slot = tl.load(bounds + row * 3 + 1)
    place = (tl.load(pages + row * columns + slot // PAGE).to(tl.int64) * KEY_HEADS + head) * PAGE + slot % PAGE
    k = tl.load(key + row * key_row_stride + head * key_head_stride + across, mask=across < WIDTH)
    tl.store(keys + place * WIDTH + across, k, mask=across < WIDTH)
    is_inside = value_across < VALUE_WIDTH
    v = tl.load(value + row * value_row_stride + head * value_head_stride + value_across, mask=is_inside)
    tl.store(values + place * VALUE_WIDTH + value_across, v, mask=is_inside)


@triton.jit
def _attend_kernel(
    partial: Pointer, logsumexp: Pointer, query: Pointer, row_stride: Number, head_stride: Number,
    keys: Pointer, values: Pointer, pages: Pointer, parts: Pointer, bounds: Pointer, columns: Number,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr, PARTS: tl.constexpr,
    CHUNKED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, D: tl.constexpr, V: tl.constexpr,
) -> None:  # fmt: skip
    first_row, part, key_head = tl.program_id(0), tl.program_id(1), tl.program_id(2) % KEY_HEADS
    entry = parts + (first_row * PARTS + part) * 3
    first_query, count = tl.program_id(2) // KEY_HEADS * QUERIES, tl.load(entry) * (HEADS // KEY_HEADS)
    if first_query < count:
        index = first_query + tl.arange(0, QUERIES)
        is_query = index < count
        row = first_row + tl.where(is_query, index // (HEADS // KEY_HEADS), 0)
        head = key_head * (HEADS // KEY_HEADS) + index % (HEADS // KEY_HEADS)
        across, value_across = tl.arange(0, D)[None, :], tl.arange(0, V)[None, :]
        q = tl.load(query + (row * row_stride + head * head_stride)[:, None] + across, mask=across < WIDTH, other=0.0)
        shared, last = tl.load(bounds + row * 3)[:, None], tl.load(bounds + row * 3 + 1)[:, None]
        gap = (PAGE - shared % PAGE) % PAGE
        start, stop = tl.load(entry + 1), tl.load(entry + 2)
        if WINDOW > 0:
            start = tl.maximum(start, tl.min(tl.min(last, 1), 0) - WINDOW - PAGE)
        maximum, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
        output = tl.zeros((QUERIES, V), tl.float32)
        for block in range(start, stop, KEYS):
            slots = block + tl.arange(0, KEYS)
            page = tl.load(pages + first_row * columns + slots // PAGE, mask=slots < stop, other=0).to(tl.int64)
            place = ((page * KEY_HEADS + key_head) * PAGE + slots % PAGE)[:, None]
            k = tl.load(keys + place * WIDTH + across, mask=across < WIDTH, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
            if SOFTCAP > 0:
                decay = tl.exp(-2.0 / SOFTCAP * tl.abs(scores))
                scores = tl.where(scores < 0, -SOFTCAP, SOFTCAP) * (1.0 - decay) / (1.0 + decay)
            slot = slots[None, :]
            distance = last - slot - tl.where(slot < shared, gap, 0)
            is_seen = ((slot < shared) | (slot >= shared + gap)) & (distance >= 0) & (slot < stop)
            if CHUNKED:
                is_seen = is_seen & (distance <= (last - gap) % WINDOW)
            elif WINDOW > 0:
                is_seen = is_seen & (distance < WINDOW)
            scores = tl.where(is_seen, scores, float("-inf"))
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            probs, rescale = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
            v = tl.load(values + place * VALUE_WIDTH + value_across, mask=value_across < VALUE_WIDTH, other=0.0)
            output = output * rescale[:, None] + tl.dot(probs.to(v.dtype), v, input_precision="ieee")
            maximum, total = new_maximum, total * rescale + tl.sum(probs, 1)
        total = tl.where(total == 0, 1.0, total)  # The window may hide a whole part, whose maximum then stays tiny.
        target = (row * PARTS + part) * HEADS + head
        tl.store(logsumexp + target, maximum + tl.log(total), mask=is_query)
        is_stored = is_query[:, None] & (value_across < VALUE_WIDTH)
        tl.store(partial + target[:, None] * VALUE_WIDTH + value_across, output / total[:, None], mask=is_stored)


@triton.jit
def _merge_kernel(
    output: Pointer, partial: Pointer, logsumexp: Pointer, bounds: Pointer, sinks: Pointer,
    HEADS: tl.constexpr, PARTS: tl.constexpr, VALUE_WIDTH: tl.constexpr, V: tl.constexpr, SINKS: tl.constexpr,
) -> None:  # fmt: skip
    row, head, across = tl.program_id(0), tl.program_id(1), tl.arange(0, V)
    is_part = tl.arange(0, PARTS) < tl.load(bounds + row * 3 + 2)
    source = (row * PARTS + tl.arange(0, PARTS)) * HEADS + head
    logs = tl.load(logsumexp + source, mask=is_part, other=-1e30)
    weights = tl.exp(logs - tl.max(logs, 0))
    is_loaded = is_part[:, None] & (across[None, :] < VALUE_WIDTH)
    outputs = tl.load(partial + source[:, None] * VALUE_WIDTH + across[None, :], mask=is_loaded, other=0.0)
    total = tl.sum(weights, 0)
    if SINKS:
        total += tl.exp(tl.minimum(tl.load(sinks + head).to(tl.float32) - tl.max(logs, 0), 80.0))
    merged = tl.sum(outputs * weights[:, None], 0) / total
    tl.store(output + (row * HEADS + head) * VALUE_WIDTH + across, merged, mask=across < VALUE_WIDTH)
