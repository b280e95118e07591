"""TopK selection, sparse decoding and sparse weight gradients, so that an SAE's only dense matmul is the encoder's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.layers import linear
from burnish.kernels.native import topk as native
from burnish.kernels.sparse_rows import select_backend
from burnish.utils.modules import GradientBuffer

_GROUP_SIZE = 16
_CPU_TILE = 1 << 22  # This many pre-activations are computed at once.
_ACCELERATOR_TILE = 1 << 28


@dataclass(frozen=True)
class Selection:
    """The selected entries of a [rows, latents] matrix of pre-activations, sorted by row."""

    rows: Tensor
    latents: Tensor
    values: Tensor  # fp32, without a gradient
    shape: tuple[int, int]

    @cached_property
    def _by_latent(self) -> tuple[Tensor, Tensor, Tensor]:
        """The order that sorts the entries by latent, their rows in that order, and each latent's bounds."""
        order = self.latents.int().argsort(stable=True)
        return order, self.rows[order], _bag_offsets(self.latents, self.shape[1])

    def weight_gradient(self, values: Tensor, dense: Tensor, buffer: GradientBuffer | None) -> Tensor | None:
        """Return S.T @ `dense` [rows, width], where S has `values` at these entries, or add it to `buffer`."""
        order, rows, offsets = self._by_latent
        total, has_sum = buffer.claim() if buffer is not None and buffer.is_open() else (None, False)
        out = dense.new_empty(self.shape[1], dense.shape[1]) if total is None else total
        select_backend(dense.device).sum_rows(out, dense, rows, values[order], offsets, has_sum)
        return out if total is None else None

    def latent_sums(self, values: Tensor) -> Tensor:
        """Return each latent's sum of `values`. On a GPU, `index_add_` would sum in another order in each run."""
        order, _, offsets = self._by_latent
        return F.embedding_bag(order, values[:, None], offsets[:-1], mode="sum")[:, 0]

    def products(self, dense: Tensor, weight: Tensor) -> Tensor:
        """Return these entries of `dense @ weight.T`. In the order of the latents, each of their rows is read once."""
        order, rows, _ = self._by_latent
        products = select_backend(dense.device).dot_rows(dense, rows, weight, self.latents[order])
        return torch.empty_like(products).index_copy_(0, order, products)


def count_values(values: Tensor, size: int) -> Tensor:
    """Return how often each of `range(size)` occurs in `values`. `bincount` would make the host wait for a GPU."""
    if values.is_cpu:
        return torch.bincount(values, minlength=size)
    return values.new_zeros(size).index_add_(0, values, torch.ones_like(values))


def _bag_offsets(bags: Tensor, count: int) -> Tensor:
    return F.pad(count_values(bags, count).cumsum(0), (1, 0))


def _pre_activations(inputs: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype, size: int) -> Iterator[Tensor]:
    """Yield tiles of [rows, group size, groups]. A group's latents are strided, so that its maximum vectorises."""
    padding = -len(weight) % _GROUP_SIZE
    weight = F.pad(weight.to(dtype), (0, 0, 0, padding)) if padding else weight.to(dtype)
    bias = F.pad(bias.to(dtype), (0, padding), value=-torch.inf)
    for tile in inputs.to(dtype).split(max(size // len(weight), 1)):
        yield linear(tile, weight, bias).unflatten(1, (_GROUP_SIZE, -1))


@torch.no_grad()
def topk(inputs: Tensor, weight: Tensor, bias: Tensor, k: int, dtype: torch.dtype) -> Selection:
    """Select the `k` largest of every row of `inputs @ weight.T + bias`, with the matmul in `dtype`."""
    tiles = _pre_activations(inputs, weight, bias, dtype, _CPU_TILE if inputs.is_cpu else _ACCELERATOR_TILE)
    values, latents = zip(*(_tile_topk(tile, k) for tile in tiles), strict=True)
    rows = torch.arange(len(inputs), device=inputs.device).repeat_interleave(k)
    selected = torch.cat(latents).flatten().clamp_(max=len(weight) - 1)  # With a NaN in its row, padding can win.
    return Selection(rows, selected, torch.cat(values).flatten(), (len(inputs), len(weight)))


def _tile_topk(tile: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if native.suits(tile.flatten(1), k):
        return native.topk(tile.flatten(1), k)
    num_groups = tile.shape[2]
    # The k largest values lie in the k groups with the largest maxima.
    groups = tile.amax(1).float().topk(min(k, num_groups), sorted=False).indices
    top = tile.gather(2, groups[:, None].expand(-1, _GROUP_SIZE, -1)).flatten(1).float().topk(k, sorted=False)
    return top.values, top.indices // groups.shape[1] * num_groups + groups.gather(1, top.indices % groups.shape[1])


@torch.no_grad()
def batch_topk(inputs: Tensor, weight: Tensor, bias: Tensor, count: int, dtype: torch.dtype) -> Selection:
    """Select the `count` largest of all of `inputs @ weight.T + bias`, sorted by row and then by latent."""
    # All tiles are kept anyway. With only one, the host need not wait to learn how many entries each has.
    size = _CPU_TILE if inputs.is_cpu else len(inputs) * (len(weight) + _GROUP_SIZE)
    tiles = list(_pre_activations(inputs, weight, bias, dtype, size))
    tile_rows, _, num_groups = tiles[0].shape
    maxima = torch.cat([tile.amax(1) for tile in tiles]).float()
    best = maxima.flatten().topk(min(count, maxima.numel()), sorted=False).indices.sort().values
    rows, groups = best // num_groups, best % num_groups
    counts = count_values(rows // tile_rows, len(tiles)).tolist() if len(tiles) > 1 else [len(rows)]
    by_tile = zip(tiles, (rows % tile_rows).split(counts), groups.split(counts), strict=True)
    candidates = torch.cat([tile[row, :, group] for tile, row, group in by_tile])
    values, indices = candidates.flatten().float().topk(count, sorted=False)
    rows, latents = rows[indices // _GROUP_SIZE], indices % _GROUP_SIZE * num_groups + groups[indices // _GROUP_SIZE]
    latents.clamp_(max=len(weight) - 1)
    order = (rows * len(weight) + latents).argsort()
    return Selection(rows[order], latents[order], values[order], (len(inputs), len(weight)))


class SparseEncode(torch.autograd.Function):
    """Gives `selection.values` gradients for `weight`, `bias` and the `shift` already subtracted from `inputs`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, shift: Tensor | None, weight: Tensor, bias: Tensor, selection: Selection,
        weight_grad: GradientBuffer | None,
    ) -> Tensor:  # fmt: skip
        ctx.selection, ctx.weight, ctx.weight_grad = selection, weight, weight_grad
        ctx.save_for_backward(inputs)
        return selection.values.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        grad_bias = ctx.selection.latent_sums(grad_output)
        grad_shift = -(grad_bias @ ctx.weight) if ctx.needs_input_grad[1] else None
        grad_weight = ctx.selection.weight_gradient(grad_output, *ctx.saved_tensors, ctx.weight_grad)
        return None, grad_shift, grad_weight, grad_bias, None, None


class SparseDecode(torch.autograd.Function):
    """S @ `weight` [latents, width], where S has `values` at the selected entries."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, selection: Selection, buffer: GradientBuffer | None
    ) -> Tensor:
        ctx.selection, ctx.buffer = selection, buffer
        ctx.save_for_backward(values, weight)
        out = weight.new_empty(selection.shape[0], weight.shape[1])
        offsets = _bag_offsets(selection.rows, len(out))
        return select_backend(out.device).sum_rows(out, weight, selection.latents, values, offsets, adds=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        values, weight = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_weight = ctx.selection.weight_gradient(values, grad_output, ctx.buffer)
        return ctx.selection.products(grad_output, weight), grad_weight, None, None
