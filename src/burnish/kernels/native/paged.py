"""A decoding step's attention in C, over the paged cache."""

from ctypes import Structure, byref, c_double, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.kernels.attention import AttentionParams
from burnish.kernels.native.library import dense_rows, library
from burnish.kernels.paged import PAGE_SIZE


class _Step(Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("output", "keys", "values")),
        *((f"{states}_{part}", c_int64) for states in ("query", "key", "value") for part in ("data", "row", "head")),
        *((name, c_void_p) for name in ("pages", "parts", "bounds", "partial", "sinks")),
        *((name, c_int64) for name in ("rows", "columns", "max_parts", "heads", "key_heads", "width")),
        *((name, c_int64) for name in ("value_width", "padded_width", "window", "is_chunked")),
        *((name, c_double) for name in ("scale", "softcap")),
    ]


def allocate_pages(pages: int, heads: int, widths: tuple[int, int], dtype: torch.dtype) -> list[Tensor]:
    """Return zeroed keys and values, as [pages, heads, PAGE_SIZE, width] but laid out for the kernel."""
    keys = torch.zeros(pages, heads, widths[0], PAGE_SIZE, dtype=dtype, device="cpu")
    values = keys.new_zeros(pages, heads, PAGE_SIZE, widths[1] + -widths[1] % PAGE_SIZE)
    return [keys.mT.detach(), values[..., : widths[1]].detach()]


class NativePagedAttention(NamedTuple):
    """`paged.PagedAttention` over `paged.part_tables` and `allocate_pages`."""

    pages: Tensor
    parts: Tensor
    bounds: Tensor

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        attend = _attend_operator if torch.compiler.is_compiling() else _attend
        window, is_chunked = params.window or (0, False)
        options = params.sinks, params.scale, params.softcap or 0.0, window, is_chunked
        return attend(query, key, value, keys, values, self.pages, self.parts, self.bounds, *options)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor,
    pages: Tensor, parts: Tensor, bounds: Tensor,
    sinks: Tensor | None, scale: float, softcap: float, window: int, is_chunked: bool,
) -> Tensor:  # fmt: skip
    (rows, heads, width), (_, key_heads, value_width) = query.shape, value.shape
    if query.dtype != keys.dtype or keys.shape[1::2] != (key_heads, width) or values.shape[3] != value_width:
        raise ValueError("The layer's keys and values do not match its pages.")
    padded, max_parts = values.stride(2), parts.shape[1]
    output = query.new_empty(rows, heads, value_width)
    partial = query.new_empty(rows * max_parts * heads * (padded + 1), dtype=torch.float32)
    inputs = dense_rows(query), dense_rows(key), dense_rows(value)
    sinks = None if sinks is None else sinks.float().contiguous()
    step = _Step(
        output.data_ptr(), keys.data_ptr(), values.data_ptr(),
        *[number for states in inputs for number in (states.data_ptr(), *states.stride()[:2])],
        pages.data_ptr(), parts.data_ptr(), bounds.data_ptr(), partial.data_ptr(),
        None if sinks is None else sinks.data_ptr(),
        rows, pages.shape[1], max_parts, heads, key_heads, width, value_width, padded, window, is_chunked,
        scale, softcap,
    )  # fmt: skip
    library("paged", query.dtype).attend(byref(step))
    return output


# The operator's writes are not declared. Nothing else in a layer's graph reads the pages, and torch would copy them.
_attend_operator = torch.library.custom_op("burnish::paged_attention", _attend, mutates_args=(), device_types="cpu")
_attend_operator.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
