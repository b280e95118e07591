"""Attention over a packed row through torch's SDPA with a mask, for accelerators where FlexAttention cannot run."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.attention import AttentionParams, Segment, Window, visibility
from burnish.memory import checkpoint
from burnish.utils.transfers import indices_to_device

_CHUNK = 2048  # the most queries in a call; a longer row would mostly compute scores that its mask hides


class MaskedAttention:
    """Makes one call for each chunk of the row, however many segments it has.

    Backward repeats the call, because some devices' SDPA would save all scores, and every one saves the mask.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._chunks: dict[Window | None, list[list[Tensor]]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return the attention output. All tensors are [tokens, heads, width]."""
        if params.window not in self._chunks:
            self._chunks[params.window] = self._split(params.window)
        chunks = self._chunks[params.window]
        if len(chunks) == 1:
            return checkpoint(_attend, query, key, value, chunks[0], params)
        key, value = key.float(), value.float()  # The chunks' gradients are summed in this precision.
        pairs = zip(query.split(_CHUNK), chunks, strict=True)
        return torch.cat([checkpoint(_attend, part, key, value, chunk, params) for part, chunk in pairs])

    def _split(self, window: Window | None) -> list[list[Tensor]]:
        """Return each chunk's queries and the keys that they may see, as row indices, each with its `visibility`."""
        length = self._segments[-1].stop
        first_keys, query_stops = visibility(self._segments, window, length)
        arrays = []
        for start in range(0, length, _CHUNK):
            queries = np.arange(start, min(start + _CHUNK, length))
            keys = np.arange(first_keys[queries].min(), queries[-1] + 1)
            keys = keys[query_stops[keys] > start]
            arrays += [queries, first_keys[queries], keys, query_stops[keys]]
        tensors = indices_to_device(arrays, self._device)
        return [tensors[index : index + 4] for index in range(0, len(tensors), 4)]


def _attend(query: Tensor, key: Tensor, value: Tensor, chunk: list[Tensor], params: AttentionParams) -> Tensor:
    queries, first_keys, keys, query_stops = chunk
    mask = (first_keys[:, None] <= keys) & (keys <= queries[:, None]) & (queries[:, None] < query_stops)
    if len(query) < len(key):
        key, value = (states.index_select(0, keys).to(query.dtype) for states in (key, value))
    if (group := query.shape[1] // key.shape[1]) > 1:  # With a mask, no fused kernel takes grouped queries.
        key, value = (states.repeat_interleave(group, 1) for states in (key, value))
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, mask, params.dropout, scale=params.scale)
    return output.squeeze(0).transpose(0, 1)
