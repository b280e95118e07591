"""Causal attention over a flat row of segments, with no mask over the row.

A segment attends to itself and to its context, the earlier tokens that begin its sequence. Queries go
in tiles, each against only the keys it can see, and the backward pass computes a tile's probabilities
again, so memory is linear in the length of the row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from burnish.utils.imports import recompile_limit_name

_CPU_TILE, _ACCELERATOR_TILE = 256, 1024  # queries; on a CPU, each call costs more than a shorter tile saves
_LONG_ROW = 1024  # from here a CPU takes one key head at a time, whose keys need no copy and whose scores fit its cache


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


def whole_sequences(segments: Sequence[Segment], device: torch.device) -> tuple[Tensor, Tensor]:
    """For the tokens of the segments' sequences, end to end: each one's place in the row, and its segment."""
    row = torch.arange(segments[-1].stop, device=device)
    places = torch.cat([row[each.start : each.stop] if each.path is None else each.path for each in segments])
    reaches = torch.tensor([each.reach for each in segments], device=device)
    return places, torch.repeat_interleave(reaches, output_size=len(places))


@dataclass(frozen=True)
class AttentionParams:
    scale: float
    window: int | None = None  # keys that a query sees, its own included
    softcap: float | None = None
    dropout: float = 0.0


class _Tile(NamedTuple):
    rows: tuple[int | slice, slice]  # key heads, and the grouped queries
    keys: tuple[int | slice, slice]  # key heads, and the segment's sequence
    queries: int


def _tiles(segment: Segment, key: Tensor, group: int, window: int | None) -> Iterator[_Tile]:
    length, size = segment.stop - segment.start, _CPU_TILE if key.is_cpu else _ACCELERATOR_TILE
    heads: Sequence[int | slice]
    if key.is_cpu and segment.reach >= _LONG_ROW:  # whole tiles, so that all rows reuse the same few kernels
        heads, ends = range(len(key)), [*range(0, length, size), length]
    else:
        count = -(-length // size)
        heads, ends = [slice(None)], [length * each // count for each in range(count + 1)]
    for first, last in reversed(list(pairwise(ends))):  # the largest first, so that each fits what the last one freed
        earliest = 0 if window is None else max(segment.context + first + 1 - window, 0)
        rows = slice((segment.start + first) * group, (segment.start + last) * group)
        for each in heads:
            yield _Tile((each, rows), (each, slice(earliest, segment.context + last)), last - first)


@lru_cache(maxsize=8)
def _future(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """-inf where a tile's query meets a later key of the same tile."""
    size = _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE
    mask = torch.full((size, size), -torch.inf, dtype=dtype, device=device).triu(1)
    return mask.repeat_interleave(group, dim=0)


def _probabilities(query: Tensor, key: Tensor, tile: _Tile, params: AttentionParams) -> tuple[Tensor, Tensor | None]:
    """A tile's attention probabilities, and the soft cap's tanh if there is one."""
    scores = query[tile.rows] @ key[tile.keys].mT
    tanh = None
    if params.softcap is not None:
        tanh = scores.div_(params.softcap).tanh_()
        scores = tanh * params.softcap
    rows, keys = scores.shape[-2:]
    group = rows // tile.queries
    scores[..., keys - tile.queries :] += _future(group, scores.dtype, scores.device)[:rows, : tile.queries]
    if params.window is not None and keys > params.window:
        expired = torch.ones(tile.queries, keys, dtype=torch.bool, device=scores.device)
        expired = expired.tril(keys - tile.queries - params.window)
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
        params: AttentionParams,
        known: Tensor | None,
    ) -> Tensor:
        key_heads = key.shape[1]
        group = query.shape[1] // key_heads
        query = _by_key_head(query * params.scale, key_heads).contiguous()
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        output = value.new_empty(value.shape[1], key_heads, group, value.shape[2]) if known is None else known.clone()
        kept = []
        for segment in segments if known is None else ():
            keys, values = segment.sequence(key, 1), segment.sequence(value, 1)
            for tile in _tiles(segment, key, group, params.window):
                probabilities, _ = _probabilities(query, keys, tile, params)
                if params.dropout:
                    kept.append(torch.rand_like(probabilities, dtype=torch.float32) >= params.dropout)
                    probabilities.mul_(kept[-1]).div_(1 - params.dropout)
                heads, rows = tile.rows
                mixed = (probabilities @ values[tile.keys]).unflatten(-2, (-1, group)).movedim(-3, 0)
                output[rows.start // group : rows.stop // group, heads] = mixed
        ctx.segments, ctx.params = segments, params
        ctx.save_for_backward(query, key, value, *kept)
        return output.view(len(output), key_heads * group, -1)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        params: AttentionParams = ctx.params
        key_heads, tokens, _ = key.shape
        of_output = _by_key_head(of_output, key_heads).contiguous()
        of_query = torch.empty_like(query)
        of_key, of_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        masks = iter(kept)
        for segment in ctx.segments:
            keys, values = segment.sequence(key, 1), segment.sequence(value, 1)
            # Views without a context and copies with one: either way they gather the sums.
            of_keys, of_values = segment.sequence(of_key, 1), segment.sequence(of_value, 1)
            for tile in _tiles(segment, key, query.shape[1] // tokens, params.window):
                probabilities, tanh = _probabilities(query, keys, tile, params)
                used = probabilities
                of_used = of_output[tile.rows] @ values[tile.keys].mT
                if params.dropout:
                    mask = next(masks).to(used.dtype).div_(1 - params.dropout)
                    used, of_used = probabilities * mask, of_used.mul_(mask)
                of_scores = torch._softmax_backward_data(of_used, probabilities, -1, probabilities.dtype)
                if tanh is not None:
                    of_scores *= tanh.square_().neg_().add_(1)
                of_values[tile.keys] += used.mT @ of_output[tile.rows]
                of_keys[tile.keys] += of_scores.mT @ query[tile.rows]
                torch.mul(of_scores @ keys[tile.keys], params.scale, out=of_query[tile.rows])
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
    params: AttentionParams,
    known: Tensor | None = None,
) -> Tensor:
    """Attention on tensors of [tokens, heads, width]. The segments cover the tokens in order.

    With `known`, the output of an earlier call without dropout, only the backward pass is computed.
    """
    return _SegmentAttention.apply(query, key, value, segments, params, known)


_BLOCK = 128


@cache
def _compiled() -> Callable[..., Any]:
    compiled = torch.compile(flex_attention, dynamic=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Out of variants, Dynamo would fall back to a form that holds all scores.
        with torch._dynamo.config.patch({recompile_limit_name(): 256}):
            return compiled(*args, **kwargs)

    return call


class FlexAttention:
    """Segments come in depth-first order, so the queries that see a key are the ones up to its `reach`."""

    def __init__(self, segments: Sequence[Segment], positions: Tensor) -> None:
        self._padding = -len(positions) % _BLOCK
        self._positions = F.pad(positions, (0, self._padding))
        self._reach = torch.arange(1, len(self._positions) + 1, device=positions.device)
        places, owners = whole_sequences(segments, positions.device)
        stops = torch.tensor([each.stop for each in segments], device=positions.device)
        self._reach.scatter_reduce_(0, places, stops[owners], "amax")
        self._masks: dict[int | None, BlockMask] = {}

    def mask(self, window: int | None) -> BlockMask:
        """Built from block summaries, since a mask over every pair of tokens would be quadratic."""
        if window in self._masks:
            return self._masks[window]
        reach, positions = self._reach, self._positions

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            seen = (key <= query) & (query < reach[key])
            return seen if window is None else seen & (positions[query] - positions[key] < window)

        starts = torch.arange(0, len(reach), _BLOCK, device=reach.device)[:, None]
        nearest, furthest = reach.view(-1, _BLOCK).aminmax(dim=1)
        some = (starts >= starts.T) & (starts < furthest)
        every = (starts > starts.T) & (starts + _BLOCK <= nearest)
        if window is not None:
            lowest, highest = positions.view(-1, _BLOCK).aminmax(dim=1)
            some &= lowest[:, None] - highest < window
            every &= highest[:, None] - lowest < window
        blocks = (*_listed(some & ~every), *_listed(every))
        self._masks[window] = BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=_BLOCK, mask_mod=sees)
        return self._masks[window]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        tokens, softcap = len(query), params.softcap
        padded = (F.pad(each.transpose(0, 1), (0, 0, 0, self._padding))[None] for each in (query, key, value))
        output = _compiled()(
            *padded,
            score_mod=None if softcap is None else _capped(softcap),
            block_mask=self.mask(params.window),
            scale=params.scale,
            enable_gqa=True,
        )
        return output[0, :, :tokens].transpose(0, 1)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are marked, and their indices first."""
    marks = blocks.int()[None, None]
    return marks.sum(-1, dtype=torch.int32), marks.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _capped(softcap: float) -> Callable[..., Tensor]:
    def cap(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    return cap
