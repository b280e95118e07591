"""Sampling turn by turn, while episodes come and go: in the engine, which keeps their caches, or by new requests."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import groupby

from burnish.rollout.engine import Engine
from burnish.rollout.requests import Completion, SamplingRequest
from burnish.rollout.sequence import SequenceState

Ended = list[tuple[Hashable, Completion]]
_POLL_SECONDS = 0.01


class EngineTurns:
    """`Turns` in the built-in engine, which keeps an episode's cache while its tools run."""

    def __init__(self, engine: Engine, needs_fixed_batches: bool) -> None:
        self._engine, self.needs_fixed_batches = engine, needs_fixed_batches
        self._sequences: dict[Hashable, SequenceState] = {}
        self._keys: dict[SequenceState, Hashable] = {}

    @property
    def is_idle(self) -> bool:
        return self._engine.is_idle

    def submit(self, key: Hashable, request: SamplingRequest) -> None:
        if key in self._sequences:
            self._engine.resume(self._sequences[key], request)
        else:
            (self._sequences[key],) = self._engine.submit(request, pauses=True)
            self._keys[self._sequences[key]] = key

    def release(self, key: Hashable) -> None:
        if key in self._sequences:
            self._engine.release(self._sequences.pop(key))

    def step(self) -> Ended:
        return [(self._keys[sequence], sequence.completion) for sequence in self._engine.step() if sequence.completion]


class WholeTurns:
    """`Turns` without a cache. Each step samples the waiting turns of one prompt to their end."""

    needs_fixed_batches = True

    def __init__(self, sample: Callable[[SamplingRequest], Sequence[Completion]]) -> None:
        self._sample = sample
        self._waiting: list[tuple[Hashable, SamplingRequest]] = []

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def submit(self, key: Hashable, request: SamplingRequest) -> None:
        self._waiting.append((key, request))

    def release(self, key: Hashable) -> None:
        return

    def step(self) -> Ended:
        _, alike = next(groupby(self._waiting, key=lambda pair: _all_but_seeds(pair[1])))
        keys, requests = zip(*alike, strict=True)
        del self._waiting[: len(keys)]
        completions = self._sample(replace(requests[0], seeds=[request.seeds[0] for request in requests]))
        return list(zip(keys, completions, strict=True))


def _all_but_seeds(request: SamplingRequest) -> object:
    return request.prompt.tobytes(), request.max_tokens, request.drawn, tuple(request.images)


class ServerTurns:
    """`Turns` on a server, with a request for each. The server finds their beginnings in its prefix cache."""

    needs_fixed_batches = False

    def __init__(self, pool: ThreadPoolExecutor, sample: Callable[[SamplingRequest], Sequence[Completion]]) -> None:
        self._pool, self._sample = pool, sample
        self._pending: dict[Future[Sequence[Completion]], Hashable] = {}

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def submit(self, key: Hashable, request: SamplingRequest) -> None:
        self._pending[self._pool.submit(self._sample, request)] = key

    def release(self, key: Hashable) -> None:
        return

    def step(self) -> Ended:
        done, _ = wait(self._pending, _POLL_SECONDS, FIRST_COMPLETED)
        return [(self._pending.pop(future), future.result()[0]) for future in done]
