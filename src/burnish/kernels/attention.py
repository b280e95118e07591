"""Causal attention over a packed row of segments, without an attention mask over the row.

A segment attends to itself and to its context: the earlier tokens of the row that begin its sequence. Queries go in
tiles, against only the keys that they can see. The backward pass recomputes a tile's probabilities, so memory is linear
in the length of the row. Scores are fp32 in any precision: large query and key biases add thousands to all of a query's
scores, and 16 bits would round away the differences between them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.layers import linear

Positions = TypeVar("Positions", int, np.ndarray, Tensor)
_CPU_TILE = 256  # queries in a tile; with fewer, the extra calls cost more than they save
_ACCELERATOR_TILE = 1024
_LONG_ROW = 1024  # From this length a CPU takes one key head at a time, so that the scores fit in its cache.


class Segment(NamedTuple):
    """The tokens `start:stop` of a packed row, which are one sequence or what follows its shared prefix."""

    start: int
    stop: int
    path: Tensor | None = None  # the row indices of the whole sequence, if it has a shared prefix

    @property
    def context(self) -> int:
        """Return the length of the shared prefix."""
        return self.reach - (self.stop - self.start)

    @property
    def reach(self) -> int:
        """Return the length of the whole sequence."""
        return self.stop - self.start if self.path is None else len(self.path)

    def sequence(self, row: Tensor, dim: int = 0) -> Tensor:
        """Return the whole sequence's values from a tensor whose `dim` runs along the row."""
        if self.path is None:
            return row.narrow(dim, self.start, self.stop - self.start)
        return row.index_select(dim, self.path)


def host_paths(segments: Sequence[Segment]) -> Iterator[np.ndarray]:
    """Yield the row indices of each segment's whole sequence. Only sizes are read, so nothing waits for the device."""
    path = np.arange(0)
    for segment in segments:
        path = np.concatenate([path[: segment.context], np.arange(segment.start, segment.stop)])
        yield path


class Window(NamedTuple):
    """How far back a query sees: `size` keys with its own, or with `is_chunked` to the start of its chunk."""

    size: int
    is_chunked: bool = False

    def first_keys(self, positions: Positions) -> Positions:
        """Return the position of the earliest key that each query sees, which may be below 0."""
        return positions - (positions % self.size if self.is_chunked else self.size - 1)


def visibility(segments: Sequence[Segment], window: Window | None, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `first_keys` and `query_stops`, both [length]. Padding after the segments sees only itself.

    A query sees a key if `first_keys[query] <= key <= query < query_stops[key]`. That holds because each segment's
    context begins the sequence before it.
    """
    first_keys, query_stops = np.arange(length), np.arange(1, length + 1)
    for segment, path in zip(segments, host_paths(segments), strict=True):
        earliest = (window or Window(segment.reach)).first_keys(np.arange(segment.context, segment.reach))
        first_keys[segment.start : segment.stop] = path[earliest.clip(min=0)]
        query_stops[path] = segment.stop
    return first_keys, query_stops


@dataclass(frozen=True)
class AttentionParams:
    scale: float
    window: Window | None = None
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = field(default=None, compare=False)  # [heads]; the score of one more key, whose value is 0


class _Tile(NamedTuple):
    rows: tuple[int | slice, slice]  # It indexes the queries, [key heads, tokens x group].
    keys: tuple[int | slice, slice]  # It indexes the keys, [key heads, sequence length].
    size: int  # the number of query tokens


def _tiles(segment: Segment, key: Tensor, group: int, window: Window | None) -> Iterator[_Tile]:
    length = segment.stop - segment.start
    size = _CPU_TILE if key.is_cpu else _ACCELERATOR_TILE
    heads: Sequence[int | slice] = [slice(None)]
    if key.is_cpu and segment.reach >= _LONG_ROW:
        heads = range(len(key))
        bounds = [*range(0, length, size), length]  # Full tiles let all rows reuse the same few oneDNN kernels.
    else:
        count = -(-length // size)
        bounds = [length * index // count for index in range(count + 1)]
    for first, last in reversed(list(pairwise(bounds))):  # Largest first, so a tile fits in what the last one freed.
        earliest = 0 if window is None else max(window.first_keys(segment.context + first), 0)
        rows = slice((segment.start + first) * group, (segment.start + last) * group)
        for head in heads:
            yield _Tile((head, rows), (head, slice(earliest, segment.context + last)), last - first)


@lru_cache(maxsize=8)
def _causal_mask(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE
    return torch.full((size, size), -torch.inf, dtype=dtype, device=device).triu(1).repeat_interleave(group, dim=0)


def _probabilities(
    query: Tensor, key: Tensor, sinks: Tensor | None, tile: _Tile, params: AttentionParams
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return a tile's attention probabilities, the sinks' own, and the soft cap's tanh. The query is scaled."""
    query, key = query[tile.rows], key[tile.keys]
    scores = linear(query, key) if key.ndim == 2 else query @ key.mT
    tanh = None
    if params.softcap is not None:
        tanh = scores.div_(params.softcap).tanh_()
        scores = tanh * params.softcap
    rows, keys = scores.shape[-2:]
    group = rows // tile.size
    scores[..., keys - tile.size :] += _causal_mask(group, scores.dtype, scores.device)[:rows, : tile.size]
    start, stop = tile.keys[1].start, tile.keys[1].stop
    if params.window is not None and params.window.first_keys(stop - 1) > start:
        positions = torch.arange(start, stop, device=scores.device)
        expired = positions < params.window.first_keys(positions[-tile.size :, None])
        scores.masked_fill_(expired.repeat_interleave(group, dim=0), -torch.inf)
    if sinks is None:
        return scores.softmax(-1), None, tanh
    probs = torch.cat([scores, sinks[tile.rows][..., None]], -1).softmax(-1)
    return probs[..., :-1].contiguous(), probs[..., -1], tanh


def _by_query(sinks: Tensor | None, key: Tensor) -> Tensor | None:
    """Repeat the sinks for every token, as [key heads, tokens x group]."""
    return None if sinks is None else _widen(sinks).view(len(key), -1).repeat(1, key.shape[1])


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _regroup(tensor: Tensor, size: int) -> Tensor:
    """Turn [a, size x group, width] into [size, a x group, width], to go between token-major and key-head-major."""
    return tensor.unflatten(1, (size, -1)).transpose(0, 1).flatten(1, 2)


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None,
        segments: Sequence[Segment], params: AttentionParams, saved_output: Tensor | None,
    ) -> Tensor:  # fmt: skip
        tokens, key_heads, width = value.shape
        group = query.shape[1] // key_heads  # The query heads of a group share one matmul.
        query = _regroup(query, key_heads).contiguous()
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        output = value.new_empty(tokens, key_heads, group, width) if saved_output is None else saved_output.clone()
        dropout_masks = []
        scaled_query, sink_scores = _widen(query) * params.scale, _by_query(sinks, key)
        for segment in segments if saved_output is None else ():
            keys, values = _widen(segment.sequence(key, 1)), segment.sequence(value, 1)
            for tile in _tiles(segment, key, group, params.window):
                probs, *_ = _probabilities(scaled_query, keys, sink_scores, tile, params)
                if params.dropout:
                    dropout_masks.append(torch.rand_like(probs, dtype=torch.float32) >= params.dropout)
                    probs.mul_(dropout_masks[-1]).div_(1 - params.dropout)
                heads, rows = tile.rows
                attended = (probs.to(value.dtype) @ values[tile.keys]).unflatten(-2, (-1, group)).movedim(-3, 0)
                output[rows.start // group : rows.stop // group, heads] = attended
        ctx.segments, ctx.params = segments, params
        ctx.save_for_backward(query, key, value, sinks, *dropout_masks)
        return output.view(tokens, key_heads * group, -1)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        query, key, value, sinks, *dropout_masks = ctx.saved_tensors
        params: AttentionParams = ctx.params
        key_heads, tokens, _ = key.shape
        grad_output = _regroup(grad_output, key_heads).contiguous()
        grad_query, scaled_query = torch.empty_like(query), _widen(query) * params.scale
        grad_key, grad_value = torch.zeros_like(key, dtype=torch.float32), torch.zeros_like(value, dtype=torch.float32)
        sink_scores = _by_query(sinks, key)
        grad_sinks = scaled_query.new_empty(query.shape[:2])
        for segment in ctx.segments:
            keys, values = segment.sequence(key, 1), segment.sequence(value, 1)
            wide_keys = _widen(keys)
            # With a shared prefix these are copies, which are written back below. Otherwise they are views.
            grad_keys, grad_values = segment.sequence(grad_key, 1), segment.sequence(grad_value, 1)
            for tile in _tiles(segment, key, query.shape[1] // tokens, params.window):
                wide_probs, sink_probs, tanh = _probabilities(scaled_query, wide_keys, sink_scores, tile, params)
                dropped_probs = probs = wide_probs.to(value.dtype)
                grad_probs = grad_output[tile.rows] @ values[tile.keys].mT
                if params.dropout:
                    mask = dropout_masks.pop(0).to(probs.dtype).div_(1 - params.dropout)
                    dropped_probs, grad_probs = probs * mask, grad_probs.mul_(mask)
                grad_scores = torch._softmax_backward_data(grad_probs, probs, -1, probs.dtype)
                if sink_probs is not None:
                    grad_sinks[tile.rows] = -sink_probs * (wide_probs * grad_probs).sum(-1)
                if tanh is not None:
                    grad_scores *= tanh.square_().neg_().add_(1)
                grad_values[tile.keys] += dropped_probs.mT @ grad_output[tile.rows]
                grad_keys[tile.keys].add_(grad_scores.mT @ query[tile.rows], alpha=params.scale)
                torch.mul(grad_scores @ keys[tile.keys], params.scale, out=grad_query[tile.rows])
            if segment.path is not None:
                grad_key.index_copy_(1, segment.path, grad_keys)
                grad_value.index_copy_(1, segment.path, grad_values)
        grad_key, grad_value = grad_key.to(key.dtype).transpose(0, 1), grad_value.to(value.dtype).transpose(0, 1)
        by_head = None if sinks is None else grad_sinks.view(key_heads, tokens, -1).sum(1).flatten().to(sinks.dtype)
        return _regroup(grad_query, tokens), grad_key, grad_value, by_head, None, None, None


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor,
    segments: Sequence[Segment], params: AttentionParams, saved_output: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return the attention output. All tensors are [tokens, heads, width], and the segments cover the tokens in order.

    With `saved_output`, the result of an earlier call without dropout, only the backward pass is computed.
    """
    return _SegmentAttention.apply(query, key, value, params.sinks, segments, params, saved_output)
