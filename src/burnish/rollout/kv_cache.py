"""Keys and values for decoding: one copy of each prompt's, and room for each sample's own, allocated once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from burnish.kernels.attention import AttentionParams, whole_sequences
from burnish.models.attention import PackedAttention

_SLOTS_AT_ONCE = 32  # that a step reads more; a CPU compiles a kernel for each new shape


@dataclass
class _Layer:
    """Keys and values, each as [prompts or samples, key heads, tokens, width]."""

    prompts: tuple[Tensor, Tensor]
    samples: tuple[Tensor, Tensor]


class KVCache:
    """The attention layout of a decoding step, in which the flat row holds one token of each sample.

    With `fixed_shapes` a step reads the whole cache under a mask and depends on no Python number that changes.
    """

    def __init__(
        self, lengths: Sequence[int], sizes: Sequence[int], steps: int, device: torch.device, fixed_shapes: bool
    ) -> None:
        self._layers: dict[nn.Module, _Layer] = {}
        self._longest, self._size, self._steps, self._fixed_shapes = max(lengths), max(sizes), steps, fixed_shapes
        self._lengths = torch.tensor(lengths, device=device)
        # A prompt's samples attend to it in one product, for which each has a seat in a [prompts, size] grid.
        seats = [prompt * self._size + sample for prompt, size in enumerate(sizes) for sample in range(size)]
        self._seats = torch.tensor(seats, device=device)
        self._is_full = min(sizes) == self._size  # every seat is taken, in order
        self._step = torch.zeros(1, dtype=torch.long, device=device)
        self._read = 0  # how many of a sample's own slots a step reads
        self._biases: dict[int | None, Tensor] = {}

    def store(self, layer: nn.Module, prompts: Tensor, slots: Tensor, keys_and_values: Sequence[Tensor]) -> None:
        """Keep keys and values, each as [tokens, key heads, width], at each token's prompt and slot."""
        if layer not in self._layers:
            key, value = keys_and_values

            def pair(count: int, tokens: int) -> tuple[Tensor, Tensor]:
                shape = (count, key.shape[1], tokens)
                return key.new_zeros(*shape, key.shape[2]), value.new_zeros(*shape, value.shape[2])

            self._layers[layer] = _Layer(pair(len(self._lengths), self._longest), pair(len(self._seats), self._steps))
        for kept, new in zip(self._layers[layer].prompts, keys_and_values, strict=True):
            kept[prompts, :, slots] = new

    def advance(self, step: int) -> Tensor:
        """Make ready for each sample's token number `step`, and return their positions."""
        self._step.fill_(step)
        filled = (step // _SLOTS_AT_ONCE + 1) * _SLOTS_AT_ONCE
        self._read = self._steps if self._fixed_shapes else min(filled, self._steps)
        self._biases.clear()
        return self._lengths[self._seats // self._size] + step

    def keep(self, goes_on: Tensor) -> Tensor:
        """Drop finished samples by moving the last ones into their places, and return the old place of each."""
        count = int(goes_on.sum())
        holes, movers = (~goes_on[:count]).nonzero()[:, 0], goes_on[count:].nonzero()[:, 0] + count
        for layer in self._layers.values():
            for own in layer.samples:
                own[holes, :, : self._read] = own[movers, :, : self._read]
        order = torch.arange(count, device=goes_on.device).index_copy_(0, holes, movers)
        self._seats, self._is_full = self._seats[order], False
        return order

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        kept, rows = self._layers[layer], len(query)
        for own, new in zip(kept.samples, (key, value), strict=True):
            own[:rows].index_copy_(2, self._step, new[:, :, None])
        own_keys, own_values = (each[:rows, :, : self._read] for each in kept.samples)
        query = (query * params.scale).unflatten(1, (key.shape[1], -1))  # [rows, key heads, group, width]
        scores = torch.cat([self._by_prompt(query, kept.prompts[0].mT), query @ own_keys.mT], dim=3)
        if params.softcap is not None:
            scores = scores.div_(params.softcap).tanh_().mul_(params.softcap)
        weights = scores.add_(self._bias(params.window, scores.dtype)).softmax(3)
        on_prompt, on_own = weights.split_with_sizes([self._longest, self._read], 3)
        return (self._by_prompt(on_prompt, kept.prompts[1]) + on_own @ own_values).flatten(1, 2)

    def _by_prompt(self, values: Tensor, matrices: Tensor) -> Tensor:
        """Each sample's [key heads, group, n] times its prompt's [key heads, n, m]."""
        (_, heads, group, width), prompts, size = values.shape, len(matrices), self._size
        if not self._is_full:
            values = values.new_zeros(prompts * size, heads, group, width).index_copy_(0, self._seats, values)
        grid = values.view(prompts, size, heads, group, width).transpose(1, 2).reshape(prompts, heads, -1, width)
        product = (grid @ matrices).view(prompts, heads, size, group, -1).transpose(1, 2).flatten(0, 1)
        return product if self._is_full else product.index_select(0, self._seats)

    def _bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """-inf at the slots that a sample does not see: the unfilled ones and those beyond its window."""
        if window not in self._biases:
            lengths, device = self._lengths[self._seats // self._size, None], self._step.device
            before_end = lengths - torch.arange(self._longest, device=device)
            in_prompt = torch.where(before_end > 0, before_end + self._step, -1)
            in_sample = (self._step - torch.arange(self._read, device=device)).expand(len(lengths), -1)
            distances = torch.cat([in_prompt, in_sample], dim=1)[:, None, None]
            unseen = distances < 0 if window is None else (distances < 0) | (distances >= window)
            self._biases[window] = torch.zeros_like(distances, dtype=dtype).masked_fill_(unseen, -torch.inf)
        return self._biases[window]


class Prefill:
    """The layout of a packed row of prompts, which leaves their keys and values in a cache."""

    def __init__(self, row: PackedAttention, cache: KVCache, first: int) -> None:
        """`first` is the cache's number for the row's first prompt."""
        self._row, self._cache = row, cache
        self._places, owners = whole_sequences(row.batch.segments, row.batch.input_ids.device)
        self._prompts, self._slots = owners + first, row.batch.positions[self._places]
        self.layers: list[nn.Module] = []

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        self.layers.append(layer)
        self._cache.store(layer, self._prompts, self._slots, (key[self._places], value[self._places]))
        return self._row.attend(layer, query, key, value, params)
