"""Causal attention over a flat row of segments, with no mask over the row.

A segment attends to itself and to its context, the earlier tokens that begin its sequence. Queries go
in tiles, each against only the keys it can see, and the backward pass computes a tile's probabilities
again, so memory is linear in the length of the row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Queries in a tile. On a CPU, each call costs more than a short tile saves, until the scores outgrow the cache.
_CPU_TILE, _CPU_TILE_OF_LONG_ROWS, _LONG_ROW = 256, 96, 1024
_ACCELERATOR_TILE = 1024


class Segment(NamedTuple):
    start: int
    stop: int
    path: Tensor | None = None  # where the whole sequence lies in the row, if the segment has a context

    @property
    def context(self) -> int:
        return 0 if self.path is None else len(self.path) - (self.stop - self.start)

    @property
    def reach(self) -> int:
        """The length of the whole sequence."""
        return self.context + self.stop - self.start

    def sequence(self, row: Tensor, dim: int = 0) -> Tensor:
        """The context and the segment, out of a tensor that runs along the row."""
        if self.path is None:
            return row.narrow(dim, self.start, self.stop - self.start)
        return row.index_select(dim, self.path)


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None  # keys that a query sees, its own included
    softcap: float | None = None
    dropout: float = 0.0


class _Tile(NamedTuple):
    rows: slice  # of the grouped queries
    keys: slice  # of the segment's sequence
    queries: int


def _tiles(segment: Segment, group: int, window: int | None, device: torch.device) -> Iterator[_Tile]:
    length = segment.stop - segment.start
    on_cpu = _CPU_TILE if segment.reach < _LONG_ROW else _CPU_TILE_OF_LONG_ROWS
    count = -(-length // (on_cpu if device.type == "cpu" else _ACCELERATOR_TILE))
    for index in reversed(range(count)):  # the largest first, so that each fits the memory that the last one freed
        first, last = length * index // count, length * (index + 1) // count
        earliest = 0 if window is None else max(segment.context + first + 1 - window, 0)
        rows = slice((segment.start + first) * group, (segment.start + last) * group)
        yield _Tile(rows, slice(earliest, segment.context + last), last - first)


@lru_cache(maxsize=8)
def _future(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """-inf where a tile's query meets a later key of the same tile."""
    size = _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE
    mask = torch.full((size, size), -torch.inf, dtype=dtype, device=device).triu(1)
    return mask.repeat_interleave(group, dim=0)


def _probabilities(query: Tensor, key: Tensor, tile: _Tile, scoring: Scoring) -> tuple[Tensor, Tensor | None]:
    """A tile's attention probabilities, and the soft cap's tanh if there is one."""
    scores = query[:, tile.rows] @ key[:, tile.keys].mT
    tanh = None
    if scoring.softcap is not None:
        tanh = scores.div_(scoring.softcap).tanh_()
        scores = tanh * scoring.softcap
    _, rows, keys = scores.shape
    group = rows // tile.queries
    scores[:, :, keys - tile.queries :] += _future(group, scores.dtype, scores.device)[:rows, : tile.queries]
    if scoring.window is not None and keys > scoring.window:
        expired = torch.ones(tile.queries, keys, dtype=torch.bool, device=scores.device)
        expired = expired.tril(keys - tile.queries - scoring.window)
        scores.masked_fill_(expired.repeat_interleave(group, dim=0), -torch.inf)
    return scores.softmax(-1), tanh  # softmax keeps fp32 statistics whatever the dtype


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, width] as [key heads, tokens x group, width], so that a group shares one product."""
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_token(tensor: Tensor, tokens: int) -> Tensor:
    return tensor.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: Sequence[Segment],
        scoring: Scoring,
        known: Tensor | None,
    ) -> Tensor:
        key_heads = key.shape[1]
        group = query.shape[1] // key_heads
        query = _by_key_head(query * scoring.scale, key_heads).contiguous()
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        outputs: list[Tensor] = []
        kept = []
        for segment in segments if known is None else ():
            keys, values = segment.sequence(key, 1), segment.sequence(value, 1)
            place = len(outputs)
            for tile in _tiles(segment, group, scoring.window, query.device):
                probabilities, _ = _probabilities(query, keys, tile, scoring)
                if scoring.dropout:
                    kept.append(torch.rand_like(probabilities, dtype=torch.float32) >= scoring.dropout)
                    probabilities.mul_(kept[-1]).div_(1 - scoring.dropout)
                outputs.insert(place, (probabilities @ values[:, tile.keys]).unflatten(1, (-1, group)).transpose(0, 1))
        ctx.segments, ctx.scoring = segments, scoring
        ctx.save_for_backward(query, key, value, *kept)
        return torch.cat(outputs).flatten(1, 2) if known is None else known.clone()

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        scoring: Scoring = ctx.scoring
        key_heads, tokens, _ = key.shape
        of_output = _by_key_head(of_output, key_heads).contiguous()
        of_query = torch.empty_like(query)
        of_key, of_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        masks = iter(kept)
        for segment in ctx.segments:
            keys, values = segment.sequence(key, 1), segment.sequence(value, 1)
            # Views without a context and copies with one: either way they gather the sums.
            of_keys, of_values = segment.sequence(of_key, 1), segment.sequence(of_value, 1)
            for tile in _tiles(segment, query.shape[1] // tokens, scoring.window, query.device):
                probabilities, tanh = _probabilities(query, keys, tile, scoring)
                used = probabilities
                of_used = of_output[:, tile.rows] @ values[:, tile.keys].mT
                if scoring.dropout:
                    mask = next(masks).to(used.dtype).div_(1 - scoring.dropout)
                    used, of_used = probabilities * mask, of_used.mul_(mask)
                of_scores = torch._softmax_backward_data(of_used, probabilities, -1, probabilities.dtype)
                if tanh is not None:
                    of_scores *= tanh.square_().neg_().add_(1)
                of_values[:, tile.keys] += used.mT @ of_output[:, tile.rows]
                of_keys[:, tile.keys] += of_scores.mT @ query[:, tile.rows]
                torch.mul(of_scores @ keys[:, tile.keys], scoring.scale, out=of_query[:, tile.rows])
            if segment.path is not None:
                of_key.index_copy_(1, segment.path, of_keys)
                of_value.index_copy_(1, segment.path, of_values)
        of_key, of_value = of_key.to(key.dtype).transpose(0, 1), of_value.to(value.dtype).transpose(0, 1)
        return _by_token(of_query, tokens), of_key, of_value, None, None, None


def segment_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Sequence[Segment],
    scoring: Scoring,
    known: Tensor | None = None,
) -> Tensor:
    """Attention on tensors of [tokens, heads, width]. The segments cover the tokens in order.

    With `known`, the output of an earlier call without dropout, only the backward pass is computed.
    """
    return _SegmentAttention.apply(query, key, value, segments, scoring, known)
