"""A decoding step's kernels in C, compiled for this CPU at their first use. None of them has a gradient.

A decoding step's tensors are so small that each of torch's operations costs more to call than to run.
"""

import ctypes
import os
import shlex
import subprocess
from ctypes import c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.kernels.attention import AttentionParams
from burnish.kernels.paged import PAGE_SIZE
from burnish.kernels.plain import Activation

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_COLUMNS = 32  # as in linear.c
_FLAGS = "-O3 -march=native -fopenmp -fno-math-errno -fno-trapping-math -shared -fPIC"


class _Step(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("output", "keys", "values")),
        *((f"{states}_{part}", c_int64) for states in ("query", "key", "value") for part in ("data", "row", "head")),
        *((name, c_void_p) for name in ("pages", "parts", "bounds", "partial", "sinks")),
        *((name, c_int64) for name in ("rows", "columns", "max_parts", "heads", "key_heads", "width")),
        *((name, c_int64) for name in ("value_width", "padded_width", "window", "is_chunked")),
        *((name, c_double) for name in ("scale", "softcap")),
    ]


@cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    """Compile and load the kernels. That takes about a second, so nothing is cached that another CPU could get."""
    with TemporaryDirectory(prefix="burnish-", ignore_cleanup_errors=True) as folder:
        sources, target = Path(__file__).parent.glob("*.c"), f"{folder}/decoding.so"
        command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS.split(), f"-DDTYPE={_DTYPES.index(dtype)}"]
        process = subprocess.run([*command, *sources, "-o", target, "-lm"], capture_output=True, text=True)
        if process.returncode:
            raise OSError(process.stderr)
        loaded = ctypes.CDLL(target)
    loaded.rms_norm.argtypes = [*[c_void_p] * 3, c_int64, c_int64, c_double, c_double]
    loaded.rotate.argtypes = [*[c_void_p] * 4, *[c_int64] * 6]
    loaded.gated.argtypes = [*[c_void_p] * 3, *[c_int64] * 5]
    loaded.attend.argtypes = [ctypes.POINTER(_Step)]
    if hasattr(loaded, "linear"):
        loaded.pack.argtypes = [c_void_p, c_void_p, c_int64, c_int64]
        loaded.linear.argtypes = [*[c_void_p] * 4, *[c_int64] * 3]
    return loaded


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Return `inputs` [..., width] over their root mean square, times `offset + weight`, which has their dtype."""
    inputs, width = inputs.contiguous(), inputs.shape[-1]
    output = torch.empty_like(inputs)
    pointers = output.data_ptr(), inputs.data_ptr(), weight.data_ptr()
    library(inputs.dtype).rms_norm(*pointers, inputs.numel() // width, width, epsilon, offset)
    return output


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first values of `states` [1, heads, tokens, width] by contiguous `cos` and `sin` [1, tokens, n]."""
    states = _dense_rows(states)
    (_, heads, tokens, width), (_, head_stride, token_stride, _) = states.shape, states.stride()
    output = states.new_empty_strided(states.shape, (tokens * heads * width, width, heads * width, 1))
    pointers = output.data_ptr(), states.data_ptr(), cos.data_ptr(), sin.data_ptr()
    library(states.dtype).rotate(*pointers, token_stride, head_stride, tokens, heads, width, cos.shape[2])
    return output


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Return activation(gate) * up. Both are [1, tokens, width] or [tokens, width]."""
    gate, up, output = _dense_rows(gate), _dense_rows(up), gate.new_empty(gate.shape)
    pointers = output.data_ptr(), gate.data_ptr(), up.data_ptr()
    library(gate.dtype).gated(*pointers, gate.stride(-2), up.stride(-2), *gate.shape[-2:], activation != "silu")
    return output


class PackedLinear:
    """A linear layer for a few rows at a time, with a copy of the weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        weight, (self._outputs, self._width) = weight.contiguous(), weight.shape
        self._packed = weight.new_empty(self._outputs + -self._outputs % _COLUMNS, self._width)
        self._bias = weight.new_zeros(len(self._packed), dtype=torch.float32)
        self._bias[: self._outputs] = 0 if bias is None else bias
        self._library = library(weight.dtype)
        self._library.pack(self._packed.data_ptr(), weight.data_ptr(), self._outputs, self._width // 2)

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return weight.dtype == torch.bfloat16 and not weight.shape[1] % 2 and hasattr(library(weight.dtype), "linear")

    def __call__(self, inputs: Tensor) -> Tensor:
        *rows, width = inputs.shape
        if width != self._width or inputs.dtype != torch.bfloat16:
            raise RuntimeError(f"The layer takes {self._width} values in bf16, not {width} in {inputs.dtype}.")
        inputs, output = inputs.contiguous(), inputs.new_empty(*rows, self._outputs)
        pointers = output.data_ptr(), inputs.data_ptr(), self._packed.data_ptr(), self._bias.data_ptr()
        self._library.linear(*pointers, inputs.numel() // width, self._outputs, width // 2)
        return output


def allocate_pages(pages: int, heads: int, widths: tuple[int, int], dtype: torch.dtype) -> list[Tensor]:
    """Return zeroed keys and values, as [pages, heads, PAGE_SIZE, width] but laid out for the kernel."""
    keys = torch.zeros(pages, heads, widths[0], PAGE_SIZE, dtype=dtype, device="cpu")
    values = keys.new_zeros(pages, heads, PAGE_SIZE, widths[1] + -widths[1] % PAGE_SIZE)
    return [keys.mT.detach(), values[..., : widths[1]].detach()]


class NativeAttention(NamedTuple):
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
    inputs = _dense_rows(query), _dense_rows(key), _dense_rows(value)
    sinks = None if sinks is None else sinks.float().contiguous()
    step = _Step(
        output.data_ptr(), keys.data_ptr(), values.data_ptr(),
        *[number for states in inputs for number in (states.data_ptr(), *states.stride()[:2])],
        pages.data_ptr(), parts.data_ptr(), bounds.data_ptr(), partial.data_ptr(),
        None if sinks is None else sinks.data_ptr(),
        rows, pages.shape[1], max_parts, heads, key_heads, width, value_width, padded, window, is_chunked,
        scale, softcap,
    )  # fmt: skip
    library(query.dtype).attend(step)
    return output


# The operator's writes are not declared. Nothing else in a layer's graph reads the pages, and torch would copy them.
_attend_operator = torch.library.custom_op("burnish::paged_attention", _attend, mutates_args=(), device_types="cpu")
_attend_operator.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
