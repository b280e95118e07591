"""A KV cache that is allocated once, and holds one copy of each prompt for all of its completions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from burnish.kernels.attention import AttentionParams, whole_sequences
from burnish.models.attention import PackedAttention

_READ_BLOCK = 32  # The slots that a step reads grow in blocks, because a CPU compiles a kernel for every new shape.


class KVCache:
    """The attention layout of a decoding step, whose packed row holds one token of each completion.

    If it is `static`, a step reads the whole cache under a mask and depends on no Python number that changes.
    """

    def __init__(self, lengths: list[int], sizes: list[int], steps: int, device: torch.device, static: bool) -> None:
        """Prompt i has `lengths[i]` tokens and `sizes[i]` completions, which are decoded for up to `steps` steps."""
        # Each layer's keys and values, both [prompts or completions, kv_heads, tokens, head_dim].
        self._prompt_kv: dict[nn.Module, list[Tensor]] = {}
        self._completion_kv: dict[nn.Module, list[Tensor]] = {}
        self._max_length, self._group_size = max(lengths), max(sizes)
        self._max_steps, self._fixed_shapes = steps, static
        self._lengths = torch.tensor(lengths, device=device)
        # A prompt's completions attend to it in one matmul, for which each has a cell in a [prompts, group_size] grid.
        cells = [prompt * self._group_size + index for prompt, size in enumerate(sizes) for index in range(size)]
        self._cells = torch.tensor(cells, device=device)
        self._grid_is_full = min(sizes) == self._group_size
        self._step = torch.zeros(1, dtype=torch.long, device=device)
        self._slots_read = 0
        self._masks: dict[int | None, Tensor] = {}

    def store(self, layer: nn.Module, prompts: Tensor, slots: Tensor, keys_and_values: Sequence[Tensor]) -> None:
        """Store the prompts' keys and values, both [tokens, kv_heads, head_dim], at each token's prompt and slot."""

        def allocate(rows: int, tokens: int) -> list[Tensor]:
            return [states.new_zeros(rows, states.shape[1], tokens, states.shape[2]) for states in keys_and_values]

        if layer not in self._prompt_kv:
            self._prompt_kv[layer] = allocate(len(self._lengths), self._max_length)
            self._completion_kv[layer] = allocate(len(self._cells), self._max_steps)
        for cached, states in zip(self._prompt_kv[layer], keys_and_values, strict=True):
            cached[prompts, :, slots] = states

    def advance(self, step: int) -> Tensor:
        """Prepare for token number `step` of every completion, and return those tokens' positions, [rows]."""
        self._step.fill_(step)
        block_end = (step // _READ_BLOCK + 1) * _READ_BLOCK
        self._slots_read = self._max_steps if self._fixed_shapes else min(block_end, self._max_steps)
        self._masks.clear()
        return self._lengths[self._cells // self._group_size] + step

    def drop_finished(self, unfinished: Tensor) -> Tensor:
        """Move the last unfinished rows into the finished ones' places, and return each remaining row's old index."""
        count = int(unfinished.sum())
        holes = (~unfinished[:count]).nonzero()[:, 0]
        moved = unfinished[count:].nonzero()[:, 0] + count
        for keys_and_values in self._completion_kv.values():
            for cached in keys_and_values:
                cached[holes, :, : self._slots_read] = cached[moved, :, : self._slots_read]
        order = torch.arange(count, device=unfinished.device).index_copy_(0, holes, moved)
        self._cells = self._cells[order]
        self._grid_is_full = False
        return order

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Cache one step's `key` and `value`, and return the attention output, [rows, heads, head_dim]."""
        for cached, states in zip(self._completion_kv[layer], (key, value), strict=True):
            cached[: len(query)].index_copy_(2, self._step, states[:, :, None])
        prompt_keys, prompt_values = self._prompt_kv[layer]
        keys, values = (cached[: len(query), :, : self._slots_read] for cached in self._completion_kv[layer])
        # Scores are fp32, as in training. In 16 bits, large query and key biases would round their differences away.
        query = (query.float() * params.scale).unflatten(1, (key.shape[1], -1))  # [rows, kv_heads, group, head_dim]
        scores = torch.cat([self._prompt_matmul(query, prompt_keys.float().mT), query @ keys.float().mT], dim=3)
        if params.softcap is not None:
            scores = scores.div_(params.softcap).tanh_().mul_(params.softcap)
        weights = scores.add_(self._mask(params.window)).softmax(3).to(value.dtype)
        on_prompt, on_completion = weights.split_with_sizes([self._max_length, self._slots_read], 3)
        return (self._prompt_matmul(on_prompt, prompt_values) + on_completion @ values).flatten(1, 2)

    def _prompt_matmul(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each completion's [kv_heads, queries, n] by its prompt's [kv_heads, n, m]."""
        _, heads, queries, width = rows.shape
        prompts, size = len(matrices), self._group_size
        if not self._grid_is_full:
            rows = rows.new_zeros(prompts * size, heads, queries, width).index_copy_(0, self._cells, rows)
        grid = rows.view(prompts, size, heads, queries, width).transpose(1, 2).reshape(prompts, heads, -1, width)
        output = (grid @ matrices).view(prompts, heads, size, queries, -1).transpose(1, 2).flatten(0, 1)
        return output if self._grid_is_full else output.index_select(0, self._cells)

    def _mask(self, window: int | None) -> Tensor:
        """Return the additive mask, which is -inf at unfilled slots and at those beyond the sliding window."""
        if window not in self._masks:
            device = self._step.device
            lengths = self._lengths[self._cells // self._group_size, None]
            before_end = lengths - torch.arange(self._max_length, device=device)
            to_prompt = torch.where(before_end > 0, before_end + self._step, -1)
            to_completion = (self._step - torch.arange(self._slots_read, device=device)).expand(len(lengths), -1)
            distances = torch.cat([to_prompt, to_completion], dim=1)[:, None, None]
            masked = distances < 0 if window is None else (distances < 0) | (distances >= window)
            self._masks[window] = torch.zeros_like(distances, dtype=torch.float32).masked_fill_(masked, -torch.inf)
        return self._masks[window]


class Prefill:
    """The attention layout of packed prompts, which stores them in `cache` from its prompt `first_prompt` on."""

    def __init__(self, attention: PackedAttention, cache: KVCache, first_prompt: int) -> None:
        self._attention, self._cache = attention, cache
        self._indices, sequence_ids = whole_sequences(attention.batch.segments, attention.batch.input_ids.device)
        self._prompts = sequence_ids + first_prompt
        self._slots = attention.batch.positions[self._indices]
        self.layers: list[nn.Module] = []

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Cache `key` and `value`, and return the attention output, [tokens, heads, head_dim]."""
        self.layers.append(layer)
        self._cache.store(layer, self._prompts, self._slots, (key[self._indices], value[self._indices]))
        return self._attention.attend(layer, query, key, value, params)
