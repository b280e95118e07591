"""The pages of keys and values, and the backends that write and read them and the mixers' states."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from burnish.kernels.attention import AttentionParams, Segment, segment_attention
from burnish.kernels.paged import PAGE_SIZE, PagedAttention
from burnish.models.attention import PackedAttention
from burnish.models.mixers import Mixer
from burnish.models.probes import AttentionCall
from burnish.rollout.states import StateSlots

Allocate = Callable[[AttentionCall, int], list[Tensor]]  # New pages are zeroed, because a masked value must be finite.
_GROWTH = 1.5  # Growing copies each layer's pages once.
_ATTRIBUTE = "burnish_pages"


class Slots(NamedTuple):
    """Where some tokens are in the cache. Both are [tokens]."""

    pages: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, slots: Tensor) -> "Slots":
        return cls(slots // PAGE_SIZE, slots % PAGE_SIZE)


class KVCache:
    """Gives each attention layer its keys and values, both [pages, key heads, PAGE_SIZE, width].

    They are an attribute of the layer, since torch.compile would otherwise make a graph for each layer.
    """

    def __init__(self, calls: Mapping[nn.Module, AttentionCall], allocate: Allocate) -> None:
        self._calls, self._allocate, self.pages = calls, allocate, 0

    def grow(self, pages: int, limit: int) -> None:
        """Have at least so many pages."""
        pages = min(max(pages, int(self.pages * _GROWTH)), limit)
        for layer, call in self._calls.items():
            old, new = vars(layer).get(_ATTRIBUTE, ()), self._allocate(call, pages)
            for source, target in zip(old, new, strict=False):
                target[: self.pages] = source
            vars(layer)[_ATTRIBUTE] = new
        self.pages = pages

    def free(self) -> None:
        for layer in self._calls:
            vars(layer).pop(_ATTRIBUTE, None)
        self.pages = 0


def _store(layer: Any, slots: Slots, key: Tensor, value: Tensor) -> list[Tensor]:
    keys, values = pages = layer.burnish_pages
    keys[slots.pages, :, slots.offsets], values[slots.pages, :, slots.offsets] = key, value
    return pages


@dataclass
class Decode:
    """The backend of a decoding step, whose packed row has one token of each sequence."""

    attention: PagedAttention
    states: StateSlots
    state_slots: Tensor  # [rows]

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        keys, values = layer.burnish_pages
        return self.attention.attend(query, key, value, keys, values, params)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        return self.states.step(mixer, hidden, self.state_slots)


@dataclass
class Prefill:
    """The backend of a packed batch that reads nothing from the cache. It stores the row's tokens at `indices`."""

    attention: PackedAttention
    indices: Tensor
    slots: Slots
    states: StateSlots
    state_slots: Sequence[int]  # of each segment

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        _store(layer, self.slots, key[self.indices], value[self.indices])
        return self.attention.attend(layer, query, key, value, params)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        assert self.attention.recurrence is not None
        output, kept = self.attention.recurrence.run(mixer, hidden)
        for segment, slot in zip(self.attention.batch.segments, self.state_slots, strict=True):
            self.states.write(mixer.module, slot, kept[segment.stop - 1])
        return output


@dataclass
class Extend:
    """The backend of tokens that follow cached ones. `slots` has the row's tokens, and then those that they follow."""

    segments: Sequence[Segment]
    slots: Slots
    states: StateSlots
    state_slots: Sequence[int]  # of each segment

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        pages = _store(layer, Slots(*(indices[: len(query)] for indices in self.slots)), key, value)
        key, value = (states[self.slots.pages, :, self.slots.offsets] for states in pages)
        return segment_attention(query, key, value, self.segments, params)[: len(query)]

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        pairs = zip(self.segments, self.state_slots, strict=True)
        return torch.cat([self.states.extend(mixer, hidden[start:stop], slot) for (start, stop, _), slot in pairs])
