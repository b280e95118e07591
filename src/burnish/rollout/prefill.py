"""Putting the keys and values of prompts, and of tokens that are appended to a paused sequence, into the cache."""

from collections.abc import Sequence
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
from burnish.utils.grouping import group_by_size
from burnish.utils.transfers import indices_to_device


def prefill(runner: ModelRunner, last: HookPoint, admitted: Sequence[Admission], budget: TokenBudget) -> None:
    """Compute what the admitted sequences do not find in the cache. One may follow pages that an earlier one fills."""
    pending = [job for job in admitted if job.start < job.sequence.cached_tokens]
    whole = [job for job in pending if _needs_whole_pass(job)]
    groups = [[TokenSequence.from_ids(job.sequence.tokens[:-1], 0, job.sequence.request.images)] for job in whole]
    for part in split_into_micro_batches(groups, budget, runner.can_share_prefixes):
        batch = TokenBatch.from_groups(groups, part, runner.device, runner.can_share_prefixes)
        runner.run_batch(batch, _whole_backend(runner, batch, whole[part]), [last])
    following = (job for job in pending if not _needs_whole_pass(job))
    for jobs in group_by_size(following, lambda job: job.sequence.cached_tokens - job.start, budget.preferred):
        _extend(runner, last, jobs)


def _needs_whole_pass(job: Admission) -> bool:
    """Only a pass from the first token on can place images."""
    return not job.start or any(span.stop > job.start for span in job.sequence.request.images)


def _whole_backend(runner: ModelRunner, batch: TokenBatch, jobs: Sequence[Admission]) -> Prefill:
    indices, slots = [], []
    for (sequence, start), path in zip(jobs, host_paths(batch.segments), strict=True):
        indices.append(path[start:])
        slots.append(sequence.cache_slots(len(path))[start:])
    row_indices, cache_slots = indices_to_device([np.concatenate(indices), np.concatenate(slots)], runner.device)
    return Prefill(runner.row(batch), row_indices, Slots.of(cache_slots))


def _extend(runner: ModelRunner, last: HookPoint, jobs: Sequence[Admission]) -> None:
    ids = np.concatenate([sequence.tokens[start:-1] for sequence, start in jobs])
    positions = [np.arange(start, sequence.cached_tokens) + sequence.position_offset for sequence, start in jobs]
    wholes = [sequence.cache_slots(sequence.cached_tokens) for sequence, _ in jobs]
    new = np.concatenate([whole[job.start :] for whole, job in zip(wholes, jobs, strict=True)])
    slots = np.concatenate([new, np.setdiff1d(np.concatenate(wholes), new)])
    order = slots.argsort()
    paths = [order[np.searchsorted(slots, whole, sorter=order)] for whole in wholes]
    tensors = indices_to_device([ids, np.concatenate(positions), slots, *paths], runner.device)
    bounds = pairwise(np.cumsum([0, *map(len, positions)]).tolist())
    segments = [Segment(*ends, path) for ends, path in zip(bounds, tensors[3:], strict=True)]
    runner.run(tensors[0], tensors[1], Extend(segments, Slots.of(tensors[2])), [last])
