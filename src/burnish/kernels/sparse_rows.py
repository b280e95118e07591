"""What an SAE does with the rows of its contiguous fp32 matrices, in torch, and the choice between that and Triton."""

import sys
from collections.abc import Iterator
from functools import cache
from itertools import product
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.devices import checked_triton, has_triton
from burnish.utils.seeds import random_tensors

_CPU_TILE = 1 << 19  # This many values stay in a CPU's cache between two passes.


def sum_rows(out: Tensor, table: Tensor, indices: Tensor, weights: Tensor, offsets: Tensor, adds: bool) -> Tensor:
    """Write or add to each row of `out` a weighted sum of rows of `table`. `offsets` [bags + 1] bounds the bags."""
    size = _tile_rows(out)
    # To find the tiles' entries on an accelerator, the host would have to wait for it.
    bounds = [*(offsets[:-1:size].tolist() if out.is_cpu else [0]), len(indices)]
    table = table.contiguous()
    for index, tile in enumerate(out.split(size)):
        entries = slice(bounds[index], bounds[index + 1])
        starts = offsets[index * size :][: len(tile)] - entries.start
        sums = F.embedding_bag(indices[entries], table, starts, mode="sum", per_sample_weights=weights[entries])
        (tile.add_ if adds else tile.copy_)(sums)
    return out


def dot_rows(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    """Return `(left[left_rows] * right[right_rows]).sum(1)`, without the copies of the rows."""
    # The operator reads its offsets only if it is not given each entry's row.
    return torch.ops.aten._embedding_bag_per_sample_weights_backward(left, right, right_rows, left_rows, left_rows, 0)


def remove_parallel(gradient: Tensor, rows: Tensor) -> None:
    """Subtract from each row of `gradient` its part along that one of `rows`, which have unit norm."""
    size = _tile_rows(rows)
    for tile, units in zip(gradient.split(size), rows.split(size), strict=True):
        tile.addcmul_(units, (tile * units).sum(1, keepdim=True), value=-1)


def normalize(rows: Tensor) -> None:
    """Scale the rows to unit norm."""
    rows.div_(rows.norm(dim=1, keepdim=True))


def _tile_rows(matrix: Tensor) -> int:
    return max(_CPU_TILE // matrix.shape[1] if matrix.is_cpu else len(matrix), 1)


def select_backend(device: torch.device) -> ModuleType:
    """Return the module of Triton's kernels, if they match torch on the device, and else this one."""
    return (has_triton(device) and _triton_backend(device)) or sys.modules[__name__]


@cache
def _triton_backend(device: torch.device) -> ModuleType | None:
    def matches_torch(backend: ModuleType) -> bool:
        results = zip(_probe(backend, device), _probe(sys.modules[__name__], device), strict=True)
        return all(torch.allclose(actual, expected, rtol=1e-4, atol=1e-4) for actual, expected in results)

    return checked_triton("sparse", device, matches_torch)


def _probe(backend: ModuleType, device: torch.device) -> Iterator[Tensor]:
    """Yield the results of every kernel on rows of several blocks. Long and short bags have kernels of their own."""
    table, out, weights = (values.to(device) for values in random_tensors((3, 600), (3, 600), (51,)))
    indices = torch.arange(51, device=device) % 3
    for count, adds in product((11, 51), (False, True)):
        offsets = torch.tensor([0, count - 2, count - 2, count], device=device)
        yield backend.sum_rows(out.clone(), table, indices[:count], weights[:count], offsets, adds)
    backend.normalize(table)  # This also keeps the rounding of the long sums below small.
    yield backend.dot_rows(out, indices.flip(0), table, indices)
    backend.remove_parallel(out, table)
    yield from (table, out)
