"""An autoencoder whose only dense product is the encoder's: selection, decoding and both weight gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.layers import linear
from burnish.utils.modules import GradientBuffer

_GROUP = 16
_CPU_TILE = 1 << 22  # values of a product, and of a gradient, that exist at once
_ACCELERATOR_TILE = 1 << 28


@dataclass(frozen=True)
class Selection:
    """Entries of a [rows, latents] matrix, in the order of their rows."""

    rows: Tensor
    latents: Tensor
    values: Tensor  # fp32, without a gradient
    shape: tuple[int, int]

    @cached_property
    def _by_latent(self) -> tuple[Tensor, Tensor]:
        return self.latents.int().argsort(stable=True), _offsets(self.latents, self.shape[1])

    def sum_by_latent(self, weights: Tensor, by_row: Tensor, buffer: GradientBuffer | None) -> Tensor | None:
        """For each latent, its entries' `weights` times their rows of `by_row`: the gradient of `weight`.

        If the loop has a sum for that, the gradient is added there in tiles and None is returned.
        """
        order, offsets = self._by_latent
        rows, weights, by_row = self.rows[order], weights[order], by_row.contiguous()
        if buffer is None:
            return F.embedding_bag(rows, by_row, offsets[:-1], mode="sum", per_sample_weights=weights)
        size = max(_tile(by_row) // 8 // by_row.shape[1], 1)
        bounds = [*offsets[:-1:size].tolist(), len(rows)]
        for index, tile in enumerate(buffer.total().split(size)):
            part, starts = slice(bounds[index], bounds[index + 1]), offsets[index * size :][: len(tile)] - bounds[index]
            tile += F.embedding_bag(rows[part], by_row, starts, mode="sum", per_sample_weights=weights[part])
        return None


def _tile(like: Tensor) -> int:
    return _CPU_TILE if like.is_cpu else _ACCELERATOR_TILE


def _offsets(bags: Tensor, count: int) -> Tensor:
    return F.pad(torch.bincount(bags, minlength=count).cumsum(0), (1, 0))


def _products(inputs: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Tiles of rows of the pre-activations, each as [rows, members, groups].

    Group g has the latents g, g + groups, ...: a maximum across strides is vectorised, and one along them is not.
    """
    padding = -len(weight) % _GROUP
    weight = F.pad(weight.to(dtype), (0, 0, 0, padding)) if padding else weight.to(dtype)
    bias, size = F.pad(bias.to(dtype), (0, padding), value=-torch.inf), max(_tile(inputs) // len(weight), 1)
    for tile in inputs.to(dtype).split(size):
        yield linear(tile, weight, bias).unflatten(1, (_GROUP, -1))


@torch.no_grad()
def top_of_rows(inputs: Tensor, weight: Tensor, bias: Tensor, k: int, dtype: torch.dtype) -> Selection:
    """Each row's `k` largest of `inputs @ weight.T + bias`. They lie in its `k` groups with the largest maxima."""
    values, latents = [], []
    for tile in _products(inputs, weight, bias, dtype):
        count = tile.shape[2]
        groups = tile.amax(1).float().topk(min(k, count), sorted=False).indices
        found, places = tile.gather(2, groups[:, None].expand(-1, _GROUP, -1)).flatten(1).float().topk(k, sorted=False)
        values.append(found)
        latents.append(places // groups.shape[1] * count + groups.gather(1, places % groups.shape[1]))
    rows = torch.arange(len(inputs), device=inputs.device).repeat_interleave(k)
    return Selection(rows, torch.cat(latents).flatten(), torch.cat(values).flatten(), (len(inputs), len(weight)))


@torch.no_grad()
def top_of_batch(inputs: Tensor, weight: Tensor, bias: Tensor, count: int, dtype: torch.dtype) -> Selection:
    """The `count` largest of the whole matrix, whatever the tiles; within a row, in the order of their latents."""
    tiles = list(_products(inputs, weight, bias, dtype))
    peaks = torch.cat([tile.amax(1) for tile in tiles]).float()
    width = peaks.shape[1]
    chosen = peaks.flatten().topk(min(count, peaks.numel()), sorted=False).indices.sort().values
    rows, groups = chosen // width, chosen % width
    size = len(tiles[0])
    counts = torch.bincount(rows // size, minlength=len(tiles)).tolist()
    parts = zip(tiles, (rows % size).split(counts), groups.split(counts), strict=True)
    values, places = (
        torch.cat([tile[row, :, group] for tile, row, group in parts]).flatten().float().topk(count, sorted=False)
    )
    rows, latents = rows[places // _GROUP], places % _GROUP * width + groups[places // _GROUP]
    order = (rows * len(weight) + latents).argsort()
    return Selection(rows[order], latents[order], values[order], (len(inputs), len(weight)))


class _Encoded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        shift: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        selection: Selection,
        weight_grad: GradientBuffer | None,
    ) -> Tensor:
        ctx.selection, ctx.weight, ctx.weight_grad = selection, weight, weight_grad
        ctx.save_for_backward(inputs)
        return selection.values.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        selection, weight = ctx.selection, ctx.weight
        of_bias = upstream.new_zeros(len(weight)).index_add_(0, selection.latents, upstream)
        of_shift = -(of_bias @ weight) if ctx.needs_input_grad[1] else None
        return (
            None,
            of_shift,
            selection.sum_by_latent(upstream, *ctx.saved_tensors, ctx.weight_grad),
            of_bias,
            None,
            None,
        )


def encoded(
    inputs: Tensor,
    shift: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    selection: Selection,
    weight_grad: GradientBuffer | None = None,
) -> Tensor:
    """The selection's values, with the gradients of `inputs @ weight.T + bias`. `shift` was taken off the inputs."""
    return _Encoded.apply(inputs.detach(), shift, weight, bias, selection, weight_grad)


class _DecoderGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        weight: Tensor,
        values: Tensor,
        selection: Selection,
        weight_grad: GradientBuffer | None,
    ) -> Tensor:
        ctx.selection, ctx.weight, ctx.weight_grad = selection, weight, weight_grad
        ctx.save_for_backward(values)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, ctx.selection.sum_by_latent(*ctx.saved_tensors, upstream, ctx.weight_grad), None, None, None


def decoded(values: Tensor, weight: Tensor, selection: Selection, weight_grad: GradientBuffer | None = None) -> Tensor:
    """The sparse matrix with these values at the selection's entries, times `weight`."""
    offsets = _offsets(selection.rows, selection.shape[0])[:-1]
    output = F.embedding_bag(selection.latents, weight.detach(), offsets, mode="sum", per_sample_weights=values)
    return _DecoderGradient.apply(output, weight, values.detach(), selection, weight_grad)
