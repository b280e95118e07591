"""Attention over a packed row in C. It gives what `attention.segment_attention` does, but has no dropout."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.kernels.attention import AttentionParams, Segment, Window, segment_attention, visibility
from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.native.library import is_near, is_plain, library, macros, new_empty, passes, pointer
from burnish.utils.seeds import random_tensors

_PADDING = 32  # Tokens and widths are padded to this, which is a multiple of the columns of any CPU's tile.
_TENSORS = (
    "query", "key", "value", "grad_output", "output", "grad_query", "grad_key", "grad_value",
    "logsumexp", "sinks", "first_keys", "query_stops", "copies", "sums",
)  # fmt: skip
_SIZES = ("tokens", "length", "heads", "key_heads", "width", "value_width", "padded", "value_padded", "threads")


class _Row(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in _TENSORS),
        *((name, ctypes.c_int64) for name in _SIZES),
        *((name, ctypes.c_double) for name in ("scale", "softcap")),
    ]


class NativeAttention:
    """The attention of one packed row. All layers share its tables."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._tables: dict[Window | None, Tensor] = {}
        self._logsumexps: dict[object, Tensor] = {}

    @staticmethod
    def suits(query: Tensor, params: AttentionParams) -> bool:
        return not params.dropout and is_plain(query) and _works(query.dtype)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams,
        layer: object = None, saved_output: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Return the attention output. All tensors are [tokens, heads, width].

        A call with a `layer` may be repeated with its result as `saved_output`. That then computes only backward.
        """
        if params.window not in self._tables:
            tables = visibility(self._segments, params.window, _padded(self._segments[-1].stop))
            self._tables[params.window] = torch.from_numpy(np.stack(tables).astype(np.int32))
        saved = None if saved_output is None else (saved_output, self._logsumexps.pop(layer))
        output, logsumexp = _Attention.apply(
            query, key, value, params.sinks, self._tables[params.window], params, saved
        )
        if layer is not None and saved is None:
            self._logsumexps[layer] = logsumexp
        return output


def _padded(size: int) -> int:
    return size + -size % _PADDING


def _run(name: str, tables: Tensor, params: AttentionParams, given: dict[str, Tensor | None]) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in given.items() if tensor is not None}
    query, key, value = tensors["query"], tensors["key"], tensors["value"]
    (tokens, heads, width), (_, key_heads, value_width), length = query.shape, value.shape, tables.shape[1]
    is_alike = key.shape == (len(value), key_heads, width) and query.dtype == key.dtype == value.dtype
    if not is_alike or len(value) != tokens or _padded(tokens) != length or heads % key_heads:
        raise ValueError("The layer's queries, keys and values do not match each other or the row.")
    threads = min(torch.get_num_threads(), length // _PADDING) if name == "backward" else 0
    both = _padded(width) + _padded(value_width)
    tensors |= {"first_keys": tables[0], "query_stops": tables[1]}
    tensors["copies"] = new_empty(key, (key_heads, 2, length, both)).zero_()
    tensors["sums"] = new_empty(key, (threads, length, both), torch.float32)
    sizes = tokens, length, heads, key_heads, width, value_width, _padded(width), _padded(value_width), threads
    row = _Row(*(pointer(tensors.get(name)) for name in _TENSORS), *sizes, params.scale, params.softcap or 0.0)
    getattr(library("attention", query.dtype), name)(ctypes.byref(row))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None,
        tables: Tensor, params: AttentionParams, saved: tuple[Tensor, Tensor] | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        if saved is None:
            output = new_empty(query, (*query.shape[:2], value.shape[2]))
            logsumexp = query.new_empty(query.shape[:2], dtype=torch.float32)
            tensors = {"query": query, "key": key, "value": value, "output": output, "logsumexp": logsumexp}
            _run("forward", tables, params, tensors | {"sinks": None if sinks is None else sinks.float()})
        else:
            output, logsumexp = saved[0].clone(), saved[1]
        ctx.tables, ctx.params = tables, params
        ctx.save_for_backward(query, key, value, output, logsumexp, sinks)
        ctx.mark_non_differentiable(logsumexp)
        return output, logsumexp

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> Gradients:
        query, key, value, output, logsumexp, sinks = ctx.saved_tensors
        inputs = {"query": query, "key": key, "value": value}
        gradients = {f"grad_{name}": new_empty(states) for name, states in inputs.items()}
        results = {"output": output, "logsumexp": logsumexp, "grad_output": grad_output}
        _run("backward", ctx.tables, ctx.params, {**inputs, **gradients, **results})
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((sinks.float() - logsumexp).exp() * (grad_output.float() * output).sum(2)).sum(0)
        return *gradients.values(), grad_sinks, None, None, None


@cache
def _works(dtype: torch.dtype) -> bool:
    has_instructions = dtype == torch.float32 or (dtype == torch.bfloat16 and "__AVX512BF16__" in macros())
    return has_instructions and passes("attention", partial(_check, dtype))


def _check(dtype: torch.dtype) -> bool:
    path = torch.cat([torch.arange(30, device="cpu"), torch.arange(90, 100, device="cpu")])
    segments, params = (
        [Segment(0, 90), Segment(90, 100, path), Segment(100, 107)],
        AttentionParams(0.2, Window(80), 5.0),
    )
    *inputs, upstream = (
        each.to(dtype) for each in random_tensors((107, 4, 40), (107, 2, 40), (107, 2, 8), (107, 4, 8))
    )
    query, key, value = (each.requires_grad_() for each in inputs)
    outputs = (
        NativeAttention(segments).attend(query, key, value, params),
        segment_attention(query, key, value, segments, params),
    )
    return all(map(is_near, *((output, *torch.autograd.grad(output, inputs, upstream)) for output in outputs)))
