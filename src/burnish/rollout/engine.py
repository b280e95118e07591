"""`Engine` decodes with the model that is being trained, in continuous batches over a paged KV cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from burnish.data.sequence import common_prefix
from burnish.kernels.paged import PAGE_SIZE, PagedAttention, PageTable, fixed_part_tables, part_tables
from burnish.models import attention
from burnish.rollout.decoder import ComputeLogits, Decoder
from burnish.rollout.draw import TokenSampler
from burnish.rollout.graphs import GraphedFunction
from burnish.rollout.kv_cache import Decode, KVCache
from burnish.rollout.prefill import prefill
from burnish.rollout.requests import SamplingParams, SamplingRequest
from burnish.rollout.scheduler import Admission, Scheduler
from burnish.rollout.sequence import SequenceState
from burnish.rollout.states import StateSlots
from burnish.utils import InputError
from burnish.utils.transfers import HostCopy, to_device

_SMALLEST_BUCKET = 8  # rows
_ROWS_PER_PASS = 512  # of appended tokens that go through the kernels of decoding


class EngineLimits(NamedTuple):
    slots: int  # the sequences that decode together
    cache_tokens: int
    longest: int = 0  # If set, no sequence has more tokens, and the engine is batch-invariant.


class Engine:
    """Takes requests at any time, and gives each free slot to a waiting one. The weights must not change meanwhile.

    With Triton's attention, a step has fixed shapes and is queued before the last one's tokens have reached the host.
    A sequence that ends therefore decodes one more token, which is dropped.

    A batch-invariant engine gives a sequence the same bits whatever decodes beside it. It needs the `invariant` form
    of its decoder, and room for all its sequences, which must be submitted before the first step.
    """

    def __init__(self, decoder: Decoder, params: SamplingParams, limits: EngineLimits, logits: ComputeLogits) -> None:
        self._decoder, self._params, self._limits, self._logits = decoder, params, limits, logits
        self._model, self._runner, device = decoder.model, decoder.model.runner, decoder.model.runner.device
        self._eager_runner = replace(self._runner, compiled=None)
        self._scheduler = Scheduler(limits.cache_tokens // PAGE_SIZE, limits.slots)
        self._cache = KVCache(decoder.calls, decoder.kernels.allocate_pages)
        vocab_size = len(self._runner.embeddings.weight) if params.repetition_penalty != 1 else 0
        # Padding rows have the last slot.
        self._sampler = TokenSampler(params, limits.slots + 1, vocab_size, device, self._model.mesh.tensor)
        self._states = StateSlots(decoder.states, limits.slots + 1)
        self._last_tokens = torch.zeros(limits.slots + 1, dtype=torch.long, device=device)
        self._in_flight: tuple[dict[SequenceState, int], HostCopy] | None = None
        self.graphs = GraphedFunction(self._forward_fixed, device, decoder.can_capture)

    @contextmanager
    def running(self) -> Iterator[Self]:
        """Let the engine be used inside the block, and free its memory afterwards."""
        try:
            yield self
        finally:
            self._decoder.can_capture = self.graphs.can_capture
            self.graphs.clear()
            self._cache.free()
            del self.graphs, self._logits, self._states  # The graphs refer back to the engine. The others are large.

    @property
    def is_idle(self) -> bool:
        """Return whether every sequence has finished or paused."""
        return not (self._scheduler.waiting or self._scheduler.running)

    @property
    def is_invariant(self) -> bool:
        return bool(self._limits.longest) and self._decoder.has_copies_of_all

    def submit(self, request: SamplingRequest, pauses: bool = False) -> list[SequenceState]:
        """Queue a sequence for each seed. With `pauses`, each keeps its cache when it ends, for `resume`."""
        sequences = [SequenceState(request, seed, pauses) for seed in request.seeds]
        self._queue(sequences)
        return sequences

    def resume(self, sequence: SequenceState, request: SamplingRequest) -> None:
        """Let a sequence that has ended sample after a new prompt. It keeps its cache as far as the tokens agree."""
        if sequence.completion is None:
            raise ValueError("Only a sequence that has ended can be resumed.")
        kept = min(common_prefix(sequence.tokens, request.prompt), len(request.prompt) - 1)
        new_images = [span.start for span in request.images if span not in sequence.request.images]
        self._scheduler.rewind(sequence, min([kept, *new_images]))
        sequence.begin_turn(request)
        self._queue([sequence])

    def release(self, sequence: SequenceState) -> None:
        """Free the cache of a paused sequence."""
        if sequence.completion is None:
            raise ValueError("Only a sequence that has ended can be released.")
        self._scheduler.release(sequence)

    def step(self) -> list[SequenceState]:
        """Admit waiting sequences, decode a token of each running one, and return those that have ended."""
        admitted, sequences = self._scheduler.schedule()
        self._grow_cache()
        # A prefill's rounding depends on its whole batch, which only in the first turn does not depend on timing.
        appended = [job for job in admitted if self._limits.longest and job.sequence.turns > 1]
        prompts = [job for job in admitted if job not in appended]
        prefill(self._eager_runner, self._model.hook_point, prompts, self._model.budget, self._states)
        self._append_as_rows(appended)
        for sequence, _ in admitted:
            self._sampler.begin(sequence.slot, sequence.tokens)
        launched = self._decode(sorted(sequences, key=lambda sequence: sequence.pages)) if sequences else None
        if self._decoder.kernels.is_triton:
            launched, self._in_flight = self._in_flight, launched
        if launched is None:
            return []
        rows, on_their_way = launched
        results = on_their_way.read().T.tolist()
        for sequence, row in rows.items():
            sequence.record(results[row], self._params)
        ended = [sequence for sequence in rows if sequence.completion is not None]
        for sequence in ended:
            if sequence.pauses and sequence.pages and self._states:  # Its slot goes to another.
                sequence.states = self._states.snapshot(sequence.slot)
            self._scheduler.finish(sequence)
            if self._in_flight is not None:
                self._in_flight[0].pop(sequence, None)
        return ended

    def _queue(self, sequences: Sequence[SequenceState]) -> None:
        request = sequences[0].request
        self._check_fits(sequences[0])
        offset = 0
        if request.images and (vision := self._runner.vision) is not None:
            offset = int(vision.positions(torch.tensor(request.prompt).long(), request.images).max()) + 1
            offset -= len(request.prompt)
        for sequence in sequences:
            sequence.position_offset = offset
            self._scheduler.add(sequence)

    def _check_fits(self, sequence: SequenceState) -> None:
        tokens, max_tokens = len(sequence.request.prompt), sequence.request.max_tokens
        if max_tokens < 1:  # It would never end.
            raise ValueError(f"A turn must sample at least one token, not {max_tokens}.")
        limit = self._runner.packed_limit
        if sequence.pages_for(tokens + max_tokens - 1) > self._scheduler.allocator.capacity:
            problem = f"the sampler's cache holds {self._limits.cache_tokens:,}. Raise memory_budget, or lower"
        elif limit is not None and tokens + max_tokens > limit:
            problem = f"this model's cache is exact only up to {limit:,}. Lower"
        else:
            return
        source = sequence.request.source
        prompt = f"The prompt in {source.row.place}" if source else "The prompt"
        size = f"has {tokens:,} tokens and may get {max_tokens:,} more"
        raise InputError(f"{prompt} {size}, but {problem} max_completion_length.")

    def _grow_cache(self) -> None:
        allocator = self._scheduler.allocator
        if allocator.highest >= self._cache.pages:
            self.graphs.clear()
            # Growing moves the pages, so with graphs the cache takes at once what the known sequences can need.
            known = chain(self._scheduler.running, self._scheduler.waiting) if self.graphs.can_capture else ()
            further = sum(each.pages_for(each.max_length) - len(each.pages) for each in known)
            self._cache.grow(allocator.highest + 1 + further, allocator.capacity + 1)

    def _decode(self, sequences: list[SequenceState]) -> tuple[dict[SequenceState, int], HostCopy]:
        """Queue a step. Return each sequence's row, and the results that are on their way."""
        kernels = self._decoder.kernels
        table = _page_table([(each, each.cached_tokens) for each in sequences])
        # Only a graph needs padding. For a single row, torch.compile has another graph, and torch another way to sum.
        rows = max(len(sequences), 2 if self._runner.compiled or self._limits.longest else 1)
        if kernels.is_triton:
            rows = max(1 << (rows - 1).bit_length(), _SMALLEST_BUCKET)
        padding = [(0, self._limits.slots, 0, 0)] * (rows - len(sequences)) if kernels.attention else []
        inputs = np.array([*map(_row_inputs, sequences), *padding]).T.copy()
        if kernels.attention is None:
            results = self._forward(to_device(inputs, self._runner.device), kernels.tiles(table))
        else:
            results = self.graphs([inputs, *self._part_tables(table, rows)])
        for sequence in sequences:
            sequence.cached_tokens += 1
        return {sequence: row for row, sequence in enumerate(sequences)}, HostCopy(results)

    def _part_tables(self, table: PageTable, rows: int) -> list[np.ndarray]:
        if not self._limits.longest:
            return part_tables(table, rows)
        has_windows = any(call.params.window for call in self._decoder.calls.values())
        return fixed_part_tables(table, rows, self._limits.longest, shares=not has_windows)

    def _append_as_rows(self, jobs: Sequence[Admission]) -> None:
        """Put tokens into the cache with the kernels of decoding, each token as a row."""
        tokens = [(sequence, position) for sequence, start in jobs for position in range(start, sequence.cached_tokens)]
        for first in range(0, len(tokens), _ROWS_PER_PASS):
            assert self._decoder.kernels.attention is not None
            rows = tokens[first : first + _ROWS_PER_PASS]
            tables = map(torch.from_numpy, self._part_tables(_page_table(rows), len(rows)))
            ids, slots, positions = torch.tensor([(each.tokens[at], each.slot, at) for each, at in rows]).T
            self._hidden_states(ids, slots, positions, self._decoder.kernels.attention(*tables))

    def _hidden_states(self, tokens: Tensor, slots: Tensor, positions: Tensor, paged: PagedAttention) -> Tensor:
        backend = Decode(paged, self._states, slots)
        arguments = {"input_ids": tokens[None], "position_ids": positions[None], "burnish_layout": backend}
        name = attention.TRACED_NAME if self._decoder.kernels.is_native else attention.NAME
        with self._decoder.decoding():
            (hidden,) = self._runner.call(name, [self._model.hook_point], arguments, len(tokens))
        return hidden.reshape(len(tokens), -1)

    def _forward_fixed(self, inputs: Tensor, *tables: Tensor) -> Tensor:
        assert self._decoder.kernels.attention is not None
        return self._forward(inputs, self._decoder.kernels.attention(*tables))

    def _forward(self, inputs: Tensor, paged: PagedAttention) -> Tensor:
        """One decoding step, from `_row_inputs` as [4, rows] to what `TokenSampler.draw` returns."""
        tokens, slots, positions, bits = inputs
        tokens = torch.where(tokens < 0, self._last_tokens[slots], tokens)
        results = self._sampler.draw(self._logits(self._hidden_states(tokens, slots, positions, paged)), slots, bits)
        self._last_tokens.index_copy_(0, slots, results[0].long())
        return results


def _row_inputs(sequence: SequenceState) -> tuple[int, ...]:
    """Return a row's token, which is -1 if only the device has it, its slot, its position and its random number."""
    position = sequence.cached_tokens
    token = sequence.tokens[position] if position < len(sequence.tokens) else -1
    return token, sequence.slot, position + sequence.position_offset, sequence.next_bits


def _page_table(rows: Sequence[tuple[SequenceState, int]]) -> PageTable:
    """A row is a sequence and the position of its new token."""
    sequences = [sequence for sequence, _ in rows]
    counts = np.array([len(sequence.pages) for sequence in sequences])
    pages = np.zeros((len(sequences), counts.max()), np.int64)
    in_order = chain.from_iterable(sequence.pages for sequence in sequences)
    pages[np.arange(counts.max()) < counts[:, None]] = np.fromiter(in_order, np.int64, counts.sum())
    bounds = [(sequence.shared_tokens, sequence.slot_of(position)) for sequence, position in rows]
    return PageTable(pages, *np.array(bounds).T)
