"""`AheadGenerator` samples later rounds in other threads, with the weights that the round's number prescribes."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile

import torch
from torch import nn

from burnish.config import AsyncGRPOConfig
from burnish.models import CausalLM, Policy
from burnish.rollout.agents import EpisodeGenerator, Rollout
from burnish.rollout.generator import Prompts
from burnish.rollout.groups import ScoredGroups
from burnish.rollout.requests import Sampler
from burnish.rollout.sampler import LocalSampler
from burnish.rollout.vllm import VLLMSampler
from burnish.rollout.weight_history import WeightHistory, Weights
from burnish.utils import RunError, first_line, logger
from burnish.utils.cores import SharedCores, release_openmp_threads
from burnish.utils.terms import Round
from burnish.utils.threads import Worker

_POLL_SECONDS, _SECONDS_TO_STOP = 0.1, 30


class Replica:
    """A copy of the policy's modules, with a sampler that runs beside the update."""

    def __init__(self, model: CausalLM, dtype: torch.dtype) -> None:
        self._policy, self._model = model, model.replica(dtype)
        self._parameters: dict[str, nn.Parameter] = dict(self._model.runner.model.named_parameters())
        self._sampler = LocalSampler(self._model, in_background=True)
        self._sampler.probe()  # In the sampler's thread, it would undo draws of the update's dropout or of a reset.

    @contextmanager
    def sampling_with(self, weights: Weights) -> Iterator[Sampler]:
        """Yield the sampler, with these values for the trained weights."""
        model, runner = self._model, self._model.runner
        model.runner, model.budget = replace(runner, plan=self._policy.runner.plan), self._policy.budget
        with torch.cuda.stream(torch.cuda.Stream(runner.device) if runner.device.type == "cuda" else None):
            for name, values in weights.items():
                self._parameters[name].data = values.to(runner.device)
            if runner.vision is not None:
                runner.vision.clear_cache()
            yield self._sampler


@dataclass
class _PendingRound:
    """A round that has begun. Without a `future`, it is played when it is needed."""

    rollout: Rollout
    weights: Weights
    step: int  # the one after which the model had those weights
    future: Future[None] | None = None
    last_progress: float = field(default_factory=time.monotonic)


class AheadGenerator(EpisodeGenerator):
    """Samples the next rounds in other threads while the present one is trained.

    Resets and rewards stay on the main thread. How many rounds are in flight changes the speed alone.
    """

    history: WeightHistory | None = None
    _policy: Policy
    _args: AsyncGRPOConfig

    def start(self, model: CausalLM, rounds_in_flight: int) -> None:
        """Get ready for a run, and for a checkpoint to fill `history`."""
        self.history = WeightHistory(self._policy, self._args)
        self._model, self._rounds_in_flight = model, rounds_in_flight
        self._pending: dict[int, _PendingRound] = {}
        # The C library keeps freed memory for each thread, so the rounds share these.
        self._workers = [Worker() for _ in range(rounds_in_flight)]
        self._replicas: list[Replica] | None = None
        self._last: tuple[int, ScoredGroups] | None = None
        self._is_stopping = threading.Event()
        is_crowded = self._policy.device.type == "cpu" and 2 * torch.get_num_threads() > (os.cpu_count() or 1)
        self.cores = SharedCores(is_crowded and isinstance(self.sampler, LocalSampler))

    def stop(self) -> None:
        """Drop the episodes in flight."""
        if self.history is not None:
            self._is_stopping.set()
            # Python aborts at its exit if a thread is still inside torch, if only to free a tensor.
            deadline = time.monotonic() + _SECONDS_TO_STOP
            for worker in self._workers:
                worker.close(max(deadline - time.monotonic(), 0))
            self.history, self._pending, self._replicas, self._last = None, {}, None, None

    def generate(self, prompts: Prompts, round: Round, size: int, attempt: int = 0) -> ScoredGroups:
        """Sample with the current weights, for an evaluation or for dynamic sampling."""
        if self.history is not None and isinstance(self.sampler, VLLMSampler):  # A server has one set of weights.
            for pending in self._pending.values():
                self._wait_for(pending)
        return super().generate(prompts, round, size, attempt)

    def take(self, rounds: Iterator[tuple[Round, Prompts]], size: int) -> ScoredGroups:
        """Return the groups of the first of `rounds`, and keep as many of the others in flight as may be."""
        args, history = self._args, self.history
        round, prompts = next(rounds)
        assert history is not None
        if self._last is None or self._last[0] != round.index:  # Otherwise it is tried again with less memory.
            history.record(round.index)
            upcoming = [(round, prompts), *takewhile(lambda pair: pair[0].index <= round.index + args.lag, rounds)]
            for later, later_prompts in upcoming[: self._rounds_in_flight]:
                self._start_round(later, later_prompts, size, round.index)
            self._last = round.index, self._finish_round(round.index)
            for later, later_prompts in upcoming[self._rounds_in_flight : self._rounds_in_flight + 1]:
                self._start_round(later, later_prompts, size, round.index)
        groups, metrics = self._last[1]
        return list(groups), dict(metrics)

    def _start_round(self, round: Round, prompts: Prompts, size: int, now: int) -> None:
        assert self.history is not None
        if round.index in self._pending:
            return
        step = self._args.sampled_after(round.index) * self._args.steps_per_round
        pending = _PendingRound(self.begin(prompts, round, size), self.history.for_round(round.index, now), step)

        def note_progress() -> None:
            pending.last_progress = time.monotonic()
            if self._is_stopping.is_set():
                raise CancelledError

        def on_step(waits: bool) -> None:
            note_progress()
            if waits:
                leave_cores()
            else:
                self.cores.take(note_progress)

        def leave_cores() -> None:
            release_openmp_threads()
            self.cores.give_back()

        def play_on(replica: Replica) -> None:
            try:
                self.cores.take(note_progress)
                with replica.sampling_with(pending.weights) as sampler:
                    self.play(pending.rollout, sampler, on_step)
            finally:
                leave_cores()

        worker = self._workers[round.index % self._rounds_in_flight]
        if isinstance(self.sampler, VLLMSampler) and self._args.tool_threads:
            with self.history.swapped_in(pending.weights):
                self.sampler.push_weights(self.sampling, pending.step)
            pending.future = worker.submit(lambda: self.play(pending.rollout, self.sampler, on_step))
        elif replicas := self._get_replicas():
            pending.future = worker.submit(lambda: play_on(replicas[round.index % self._rounds_in_flight]))
        pending.last_progress = time.monotonic()
        self._pending[round.index] = pending

    def _finish_round(self, round: int) -> ScoredGroups:
        assert self.history is not None
        if self._pending[round].future is not None:  # An interrupt must leave it where `stop` finds it.
            self._wait_for(self._pending[round])
        pending = self._pending.pop(round)
        if pending.future is None:
            with self.history.swapped_in(pending.weights):
                if isinstance(self.sampler, VLLMSampler):
                    self.sampler.push_weights(self.sampling, pending.step)
                self.play(pending.rollout, self.sampler)
        else:
            pending.future.result()
        return self.finish(pending.rollout)

    def _wait_for(self, pending: _PendingRound) -> None:
        assert pending.future is not None
        release_openmp_threads()
        while not wait([pending.future], _POLL_SECONDS).done:
            if time.monotonic() - pending.last_progress > (limit := self._args.rollout_worker_timeout):
                raise RunError(
                    f"Sampling has made no progress for {limit:g} s. If it is slow, raise rollout_worker_timeout."
                )

    def _get_replicas(self) -> list[Replica]:
        """They are made inside the run, where the frozen weights that they share have the compute precision."""
        if self._replicas is None:
            self._replicas = []
            reason = why_no_overlap(self._model, self._args)
            if not reason and not isinstance(self.sampler, LocalSampler):
                reason = "of its sampler"
            try:
                if not reason:
                    self._replicas = [Replica(self._model, self._policy.dtype) for _ in range(self._rounds_in_flight)]
            except (TypeError, RuntimeError) as error:  # A hook may hold what cannot be copied.
                reason = f"the model cannot be copied ({first_line(error)})"
            if reason:
                advice = " With a vLLM server it does." if self._args.tool_threads else ""
                logger.warning(f"Sampling does not overlap the updates, because {reason}.{advice}")
        return self._replicas


def why_no_overlap(model: CausalLM, args: AsyncGRPOConfig) -> str:
    """Return why the built-in sampler cannot run beside the update, or "" if it can."""
    if not args.tool_threads:
        return "tool_threads=0 keeps the tools in the main thread"
    if model.runner.sharded.is_sharded:
        return "the model is sharded"
    return "MPS takes work from one thread only" if model.runner.sharded.device.type == "mps" else ""
