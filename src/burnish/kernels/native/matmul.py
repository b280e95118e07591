"""Matrix products in bf16 that can add to an fp32 sum, and that need no preparation for a new shape."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from burnish.kernels.native.library import is_near, is_plain, library, macros, new_empty, passes, pointer
from burnish.utils.seeds import random_tensors

_COLUMNS, _DEPTH = 32, 3072  # as in matmul.c


def suits(left: Tensor, right: Tensor) -> bool:
    """Return whether `matmul` takes these factors on this CPU."""
    is_bf16 = left.dtype is right.dtype is torch.bfloat16
    return is_bf16 and is_plain(left) and is_plain(right) and left.numel() * right.numel() > 0 and _works()


def matmul(
    left: Tensor, right: Tensor, bias: Tensor | None = None,
    out: Tensor | None = None, scale: float = 1.0, adds: bool = False,
) -> Tensor:  # fmt: skip
    """Return scale * left @ right + bias. It is written into `out`, in bf16 or fp32, or with `adds` added to that.

    `left` may have further leading axes.
    """
    (*leading, depth), (right_depth, columns) = left.shape, right.shape
    shape = *leading, columns
    if (
        depth != right_depth
        or (out is not None and out.shape != shape)
        or (bias is not None and bias.shape != (columns,))
    ):
        raise RuntimeError(f"Matrices of {list(left.shape)} and {list(right.shape)} do not fit each other or the rest.")
    if out is None:
        out, is_wide, is_direct = new_empty(left, shape), False, depth <= _DEPTH
    else:
        is_wide = out.dtype is torch.float32
        is_direct = out.is_contiguous() and (is_wide or (depth <= _DEPTH and out.dtype is torch.bfloat16))
    if not is_direct:
        result = matmul(left, right, bias, new_empty(left, shape, torch.float32), scale)
        return out.add_(result) if adds else out.copy_(result)
    if len(leading) != 1 or 1 not in (left_strides := left.stride()):
        left, left_strides = left.contiguous(), (depth, 1)
    if 1 not in (right_strides := right.stride()):
        right, right_strides = right.contiguous(), (columns, 1)
    bias = None if bias is None else bias.float().contiguous()
    library("matmul", torch.bfloat16).matmul(
        out.data_ptr(), left.data_ptr(), right.data_ptr(), pointer(bias),
        math.prod(leading), depth, columns, *left_strides, *right_strides, is_wide, adds, scale,
    )  # fmt: skip
    return out


class PackedLinear:
    """A linear layer for a few rows at a time, with a copy of the weight."""

    def __init__(self, weights: Sequence[Tensor], bias: Tensor | None) -> None:
        """`weights` are the parts of one matrix, which are packed without being joined first where they can be."""
        weights = [torch.cat(list(weights))] if any(len(part) % _COLUMNS for part in weights[:-1]) else weights
        self._outputs, self._width = sum(map(len, weights)), weights[0].shape[1]
        self._packed = weights[0].new_empty(self._outputs + -self._outputs % _COLUMNS, self._width)
        self._bias = self._packed.new_zeros(len(self._packed), dtype=torch.float32)
        self._bias[: self._outputs] = 0 if bias is None else bias
        self._library = library("matmul", self._packed.dtype)
        for start, part in zip(accumulate(map(len, weights), initial=0), map(Tensor.contiguous, weights), strict=False):
            self._library.pack_weight(self._packed[start:].data_ptr(), part.data_ptr(), *part.shape)

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return not weight.shape[1] % 2 and suits(weight, weight)

    def __call__(self, inputs: Tensor) -> Tensor:
        *rows, width = inputs.shape
        if width != self._width or inputs.dtype != torch.bfloat16:
            raise RuntimeError(f"The layer takes {self._width} values in bf16, not {width} in {inputs.dtype}.")
        inputs, output = inputs.contiguous(), inputs.new_empty(*rows, self._outputs)
        pointers = output.data_ptr(), inputs.data_ptr(), self._packed.data_ptr(), self._bias.data_ptr()
        self._library.packed_linear(*pointers, inputs.numel() // width, self._outputs, width // 2)
        return output


@cache
def _works() -> bool:
    return "__AVX512BF16__" in macros() and "__AMX_BF16__" not in macros() and passes("matrix products", _check)


def _check() -> bool:
    inputs, weight, bias = (each.bfloat16() for each in random_tensors((11, 40), (45, 40), (45,)))
    expected = inputs.float() @ weight.float().T + bias
    transposed = matmul(inputs.T.contiguous().T, weight.T.contiguous(), out=bias.float().repeat(11, 1), adds=True)
    results = matmul(inputs, weight.T, bias), transposed, PackedLinear(weight.split(32), bias)(inputs)
    return all(is_near(result, expected) for result in results)
