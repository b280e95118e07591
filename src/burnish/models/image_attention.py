"""Attention in both directions among the tokens of one image, as the Gemma families have it."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.kernels.attention import AttentionParams, Segment
from burnish.memory import checkpoint
from burnish.models.batch import TokenBatch
from burnish.models.mixers import UnpackableError


class _Image(NamedTuple):
    segment: Segment
    start: int  # positions in the sequence
    stop: int


@dataclass(frozen=True)
class ImageAttention:
    """Computes the outputs of image tokens again, so that the kernels for the whole row can stay causal."""

    images: list[_Image]
    layers: Collection[int]  # those that attend in both directions

    @classmethod
    def of(cls, batch: TokenBatch, image_token: int, layers: Collection[int]) -> Self:
        images = []
        for segment, sequence in zip(batch.segments, batch.sequences, strict=True):
            edges = np.flatnonzero(np.diff(sequence.ids == image_token, prepend=False, append=False))
            images += [_Image(segment, *ends) for ends in edges.reshape(-1, 2).tolist() if ends[0] >= segment.context]
        return cls(images, layers)

    def correct(
        self, layer: nn.Module, output: Tensor, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        """Return the causal `output` with the images' own in its place. All tensors are [tokens, heads, width]."""
        if layer.layer_idx not in self.layers:
            return output
        if params.softcap is not None or params.sinks is not None:
            raise UnpackableError("its attention within images has a soft cap or sinks")
        parts, done = [], 0
        for image in self.images:
            first, stop = (image.segment.start + place - image.segment.context for place in (image.start, image.stop))
            parts += [output[done:first], checkpoint(_attend, query[first:stop], key, value, image, params)]
            done = stop
        return torch.cat([*parts, output[done:]])


def _attend(query: Tensor, key: Tensor, value: Tensor, image: _Image, params: AttentionParams) -> Tensor:
    key, value = (image.segment.sequence(states)[: image.stop] for states in (key, value))
    mask = None
    if params.window is not None:
        positions = torch.arange(image.stop, device=query.device)
        mask = positions >= params.window.first_keys(positions[image.start :, None])
    group = query.shape[1] // key.shape[1]
    states = (query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1))
    # An accelerator's kernels have fp32 scores by themselves.
    queries, keys, values = ((each.float() if each.is_cpu else each).transpose(0, 1)[None] for each in states)
    output = F.scaled_dot_product_attention(queries, keys, values, mask, params.dropout, scale=params.scale)
    return output[0].transpose(0, 1).to(query.dtype)


@contextmanager
def recording_bidirectional(modules: Collection[nn.Module]) -> Iterator[set[int]]:
    """Yield a set that gets the index of each attention module whose eager mask shows a query a later key."""
    layers: set[int] = set()

    def record(module: Any, args: object, kwargs: dict[str, object]) -> None:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 4 and (mask == 0).triu(1).any():
            layers.add(module.layer_idx)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        yield layers
