"""Putting the keys, values and states of prompts, and of tokens appended to a paused sequence, into the cache."""

from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np

from burnish.data.sequence import TokenSequence
from burnish.kernels.attention import Segment, host_paths
from burnish.models import TokenBatch
from burnish.models.batch import TokenBudget, split_into_micro_batches
from burnish.models.hooks import HookPoint
from burnish.models.runner import ModelRunner
from burnish.rollout.kv_cache import Extend, Prefill, Slots
from burnish.rollout.scheduler import Admission
from burnish.rollout.sequence import SequenceState
from burnish.rollout.states import StateSlots
from burnish.utils.grouping import group_by_size
from burnish.utils.transfers import indices_to_device


def prefill(
    runner: ModelRunner, last: HookPoint, admitted: Sequence[Admission], budget: TokenBudget, states: StateSlots
) -> None:
    """Compute what the admitted sequences do not find in the cache. One may follow pages that an earlier one fills."""
    pending, twins = _find_states(admitted, states) if states else (list(filter(_lacks_tokens, admitted)), {})
    can_extend = not runner.mixer_traits.fork_problem
    whole = [job for job in pending if _needs_whole_pass(job) or (states and not (job.sequence.states and can_extend))]
    groups = [[TokenSequence.from_ids(job.sequence.tokens[:-1], 0, job.sequence.request.images)] for job in whole]
    for part in split_into_micro_batches(groups, budget, runner.can_share_prefixes):
        batch = TokenBatch.from_groups(groups, part, runner.device, runner.can_share_prefixes)
        runner.run_batch(batch, _whole_backend(runner, batch, whole[part], states), [last])
    following = (job for job in pending if job not in whole)
    for jobs in group_by_size(following, lambda job: job.sequence.cached_tokens - job.start, budget.preferred):
        _extend(runner, last, jobs, states)
    for slot, source in twins.items():
        states.restore(slot, states.snapshot(source))
    for sequence, _ in admitted:
        sequence.states = None
    if states and admitted:
        states.last_prompt = {_contents(admitted[-1].sequence): states.snapshot(admitted[-1].sequence.slot)}


def _find_states(admitted: Sequence[Admission], states: StateSlots) -> tuple[list[Admission], dict[int, int]]:
    """Put saved states into their slots. Return the jobs to compute, and the slots that then copy another's state.

    A state stands for all tokens so far, so pages that match only the beginning of a prompt are of no use to it.
    """
    pending, twins = [], {}
    computed: dict[Hashable, int] = {}  # the slot that gets the state after these tokens
    for job in admitted:
        sequence, contents = job.sequence, _contents(job.sequence)
        saved = sequence.states or (states.last_prompt.get(contents) if sequence.cached_tokens else {})
        if saved is not None:
            states.restore(sequence.slot, saved)
        if _lacks_tokens(job) or (saved is None and contents not in computed):
            pending.append(job)
            computed[contents] = sequence.slot
        elif saved is None:
            twins[sequence.slot] = computed[contents]
    return pending, twins


def _contents(sequence: SequenceState) -> Hashable:
    return *sequence.tokens[:-1], *sequence.request.images


def _lacks_tokens(job: Admission) -> bool:
    return job.start < job.sequence.cached_tokens


def _needs_whole_pass(job: Admission) -> bool:
    """Only a pass from the first token on can place images."""
    return not job.start or any(span.stop > job.start for span in job.sequence.request.images)


def _whole_backend(runner: ModelRunner, batch: TokenBatch, jobs: Sequence[Admission], states: StateSlots) -> Prefill:
    indices, slots = [], []
    for (sequence, start), path in zip(jobs, host_paths(batch.segments), strict=True):
        indices.append(path[start:])
        slots.append(sequence.cache_slots(len(path))[start:])
    row_indices, cache_slots = indices_to_device([np.concatenate(indices), np.concatenate(slots)], runner.device)
    row = runner.row(batch, keeps_ends=True)
    return Prefill(row, row_indices, Slots.of(cache_slots), states, [job.sequence.slot for job in jobs])


def _extend(runner: ModelRunner, last: HookPoint, jobs: Sequence[Admission], states: StateSlots) -> None:
    ids = np.concatenate([sequence.tokens[start:-1] for sequence, start in jobs])
    positions = [np.arange(start, sequence.cached_tokens) + sequence.position_offset for sequence, start in jobs]
    wholes = [sequence.cache_slots(sequence.cached_tokens) for sequence, _ in jobs]
    new = np.concatenate([whole[job.start :] for whole, job in zip(wholes, jobs, strict=True)])
    slots = np.concatenate([new, np.setdiff1d(np.concatenate(wholes), new)])
    order = slots.argsort()
    paths = [order[np.searchsorted(slots, whole, sorter=order)] for whole in wholes]
    arrays = [ids, np.concatenate(positions), slots, *paths]
    input_ids, position_ids, cache_slots, *row_paths = indices_to_device(arrays, runner.device)
    bounds = pairwise(np.cumsum([0, *map(len, positions)]).tolist())
    segments = [Segment(*ends, path) for ends, path in zip(bounds, row_paths, strict=True)]
    backend = Extend(segments, Slots.of(cache_slots), states, [job.sequence.slot for job in jobs])
    runner.run(input_ids, position_ids, backend, [last])
