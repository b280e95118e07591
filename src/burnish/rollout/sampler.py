"""The built-in sampler, which decodes with the model that is being trained: in the engine, or else with `generate`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, groupby, islice

import torch

from burnish.distributed import world_group
from burnish.kernels.paged import PAGE_SIZE
from burnish.memory.plan import MAX_SEQUENCES
from burnish.models import CausalLM
from burnish.rollout.decoder import Decoder
from burnish.rollout.engine import Engine, EngineLimits
from burnish.rollout.requests import Completion, SamplingParams, SamplingRequest, Turns
from burnish.rollout.sequence import SequenceState
from burnish.rollout.transformers_sampler import TransformersSampler
from burnish.rollout.turns import EngineTurns, WholeTurns
from burnish.utils.modules import eval_mode

_MIN_STEPS_TO_COPY = 16  # With fewer, copying large weights for decoding costs a CPU more than it saves.
_SMALL_COPY = 1 << 24  # bytes


class LocalSampler:
    """Samples in the training process. `max_num_seqs` sequences decode together, or as many as the plan allows."""

    def __init__(self, model: CausalLM, max_num_seqs: int | None = None, in_background: bool = False) -> None:
        self._model, self._max_num_seqs, self._in_background = model, max_num_seqs, in_background
        self._probed: Decoder | None = None
        self._fallback = TransformersSampler(model)
        self.ranks = model.mesh.tensor

    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        """Return each request's completions. Every rank decodes its share and gets them all."""
        mesh = self._model.mesh
        seeds = [(index, seed) for index, request in enumerate(requests) for seed in request.seeds]
        by_request = groupby(seeds[self.share(len(seeds))], key=lambda pair: pair[0])
        local_requests = [replace(requests[index], seeds=[seed for _, seed in pairs]) for index, pairs in by_request]
        with self._sampling():
            local = [sequence.completion for sequence in self._generate(local_requests, sampling)]
        completions = chain.from_iterable(world_group().all_gather_object(local if mesh.tensor.rank == 0 else []))
        return [list(islice(completions, len(request.seeds))) for request in requests]  # type: ignore[arg-type]

    def push_weights(self, sampling: SamplingParams) -> None:
        return

    def probe(self) -> None:
        """Find the model's fastest forms now, and not at the first sample. That rewinds torch's global generator."""
        with self._sampling():
            _ = self._decoder

    def share(self, count: int) -> slice:
        return self._model.mesh.peers.local_slice(count)

    @contextmanager
    def turns(self, first: Sequence[SamplingRequest], sampling: SamplingParams, go_on: bool) -> Iterator[Turns]:
        runner = self._model.runner
        with self._sampling():
            if not (first and all(map(self._suits_engine, first)) and runner.can_pack_images(go_on)):
                yield WholeTurns(lambda request: [each.completion for each in self._generate([request], sampling)])  # type: ignore[misc]
                return
            with self.engine(first, sampling, go_on) as engine:
                # A GPU repeats its bits only if torch is told to, so otherwise there is no order to keep.
                is_exact = runner.device.type != "cuda" or torch.are_deterministic_algorithms_enabled()
                yield EngineTurns(engine, self.ranks.size > 1 or (is_exact and not engine.is_invariant))

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        runner = self._model.runner
        with (
            torch.no_grad(),
            eval_mode(runner.model),
            runner.sharded.synchronized_passes(lambda: runner.idle_pass([self._model.hook_point])),
        ):
            yield

    @contextmanager
    def engine(
        self, requests: Sequence[SamplingRequest], params: SamplingParams, go_on: bool = False
    ) -> Iterator[Engine]:
        """Yield an engine for the current weights, sized for `requests`, which are not yet submitted.

        If their sequences `go_on` after a pause, it is batch-invariant where it can be.
        """
        runner, budget = self._model.runner, self._model.budget
        with torch.no_grad(), eval_mode(runner.model):
            plan = runner.plan.activations.sampler if runner.plan else None
            count = sum(len(request.seeds) for request in requests)
            rows = min(count, self._max_num_seqs or count, plan.max_rows if plan else MAX_SEQUENCES)
            # A prompt for evaluation may be longer than those that the plan knew.
            longest = max(len(request.prompt) + request.max_tokens for request in requests) + 2 * PAGE_SIZE
            tokens = max(budget.cached, min(longest, plan.max_cache_tokens) if plan else longest)
            is_brief = max(request.max_tokens for request in requests) < _MIN_STEPS_TO_COPY
            is_slow = runner.device.type == "cpu" and not runner.compiled and self._decoder.copied_bytes > _SMALL_COPY
            spare_bytes = plan.copied_bytes if plan else _SMALL_COPY
            if is_brief and is_slow:
                spare_bytes = -1
            limits = EngineLimits(rows, tokens)
            if go_on:  # The plan knew neither the observations, nor how much of a prompt a template would rewrite.
                needed = sum(
                    (len(each.prompt) + each.max_tokens + 3 * PAGE_SIZE) * len(each.seeds) for each in requests
                )
                limits = EngineLimits(rows, max(tokens, min(needed, plan.max_cache_tokens if plan else tokens)))
                if rows == count and needed <= limits.cache_tokens and self._decoder.can_be_invariant(spare_bytes):
                    limits = limits._replace(longest=longest)
            fastest = self._decoder.fastest(None if limits.longest else rows, spare_bytes, requests[0].prompt, params)
            with fastest as logits, Engine(self._decoder, params, limits, logits).running() as engine:
                yield engine

    @property
    def _decoder(self) -> Decoder:
        if self._probed is None or self._probed.is_stale:
            self._probed = Decoder(self._model)
            self._probed.can_capture &= not self._in_background  # A capture would catch the update's random draws.
        return self._probed

    def _generate(self, requests: Sequence[SamplingRequest], params: SamplingParams) -> list[SequenceState]:
        by_index: dict[int, list[SequenceState]] = {}
        if packable := {index: request for index, request in enumerate(requests) if self._suits_engine(request)}:
            with self.engine(list(packable.values()), params) as engine:
                by_index = {index: engine.submit(request) for index, request in packable.items()}
                while not engine.is_idle:
                    engine.step()
        groups = (by_index.get(index) or self._fallback.sample(each, params) for index, each in enumerate(requests))
        return list(chain.from_iterable(groups))

    def _suits_engine(self, request: SamplingRequest) -> bool:
        runner, length = self._model.runner, len(request.prompt)
        can_pack = runner.can_pack and runner.can_pack_images(bool(request.images)) and not runner.virtual_tokens
        ends_in_image = any(span.stop == length for span in request.images)  # A decoding step takes only text.
        is_too_long = length + request.max_tokens > (runner.packed_limit or math.inf)
        return can_pack and not ends_in_image and not is_too_long and self._decoder.suits_engine
