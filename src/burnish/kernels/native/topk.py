"""The selection of a TopK SAE in C."""

from functools import cache, partial

import torch
from torch import Tensor

from burnish.kernels.native.library import DTYPES, is_plain, library, passes
from burnish.utils.seeds import random_tensors

_GROUP = 16  # as in topk.c


def suits(matrix: Tensor, k: int) -> bool:
    """Return whether `topk` takes this matrix [rows, width]."""
    has_shape = matrix.is_contiguous() and not matrix.shape[1] % _GROUP and 0 < k <= matrix.shape[1]
    return is_plain(matrix) and has_shape and matrix.dtype in DTYPES and _works(matrix.dtype)


def topk(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` largest values of each row in fp32 and their columns, unsorted. NaN becomes infinity."""
    values, indices = (matrix.new_empty(len(matrix), k, dtype=dtype) for dtype in (torch.float32, torch.long))
    library("topk", matrix.dtype).topk(values.data_ptr(), indices.data_ptr(), matrix.data_ptr(), *matrix.shape, k)
    return values, indices


@cache
def _works(dtype: torch.dtype) -> bool:
    return passes("an SAE's selection", partial(_check, dtype))


def _check(dtype: torch.dtype) -> bool:
    matrix = random_tensors((3, 5 * _GROUP))[0].to(dtype)
    values, indices = topk(matrix, 6)
    are_largest = torch.equal(values.sort(descending=True).values, matrix.float().topk(6).values)
    return are_largest and torch.equal(matrix.gather(1, indices).float(), values)
