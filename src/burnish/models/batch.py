"""Packed batches, which have no padding and hold a shared prefix once, and how examples are split into them."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from burnish.data.images import LazyImage
from burnish.data.sequence import ImageSpan, TokenSequence, common_prefix
from burnish.kernels.attention import Segment
from burnish.utils.transfers import indices_to_device

Groups = Sequence[Sequence[TokenSequence]]  # A group, such as a preference pair, is never split.


@dataclass(frozen=True)
class TokenBatch:
    """Sequences packed into one row. Each adds a segment: the tokens that it does not share with the one before it.

    sequences      a b c x y | a b c z | p q    (the loss is on x, y, z and q)
    input_ids      a b c x y z p q
    positions      0 1 2 3 4 3 0 1
    segments       0 0 0 0 0 1 2 2              (segment 1 also attends to a b c)
    targets        x y z q
    logit_indices  2 3 2 6                      (the token whose hidden state predicts each target)
    sequence_ids   0 0 1 2                      (the sequence of each target)
    lengths        2 1 1                        (the number of targets in each sequence)
    """

    input_ids: Tensor
    positions: Tensor
    segments: tuple[Segment, ...]
    logit_indices: Tensor
    targets: Tensor
    sequence_ids: Tensor
    lengths: Tensor
    sequences: tuple[TokenSequence, ...] = ()  # the host-side sequences that the batch was built from
    groups: slice = field(default_factory=lambda: slice(0))  # which of a step's groups it holds
    extras: dict[str, Tensor] = field(default_factory=dict)  # what a trainer adds, such as reference log-probabilities
    is_dummy: bool = False  # A dummy batch only keeps this rank in step with the others, and has no weight in the loss.
    joined_lengths: tuple[int, ...] | None = None  # `lengths` on the host, if `from_branches` has joined sequences

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], device: torch.device, share: bool = True) -> Self:
        """Pack the sequences on `device`, sharing the prefixes of neighbours if `share` is set."""
        input_ids, positions, paths, logit_indices, targets, bounds = [], [], [], [], [], [0]
        path = np.arange(0)  # the row index of every token of the current sequence
        for index, sequence in enumerate(sequences):
            shared = shared_tokens(sequences[index - 1], sequence) if share and index else 0
            bounds.append(bounds[-1] + len(sequence) - shared)
            path = np.concatenate([path[:shared], np.arange(*bounds[-2:])])
            input_ids.append(sequence.ids[shared:])
            positions.append(np.arange(shared, len(sequence)))
            paths.append(path if shared else path[:0])
            logit_indices.append(path[:-1][sequence.loss_mask[1:]])
            targets.append(sequence.ids[sequence.loss_mask])
        lengths = np.array(list(map(len, targets)))
        arrays: dict[str, np.ndarray] = {"input_ids": np.concatenate(input_ids), "positions": np.concatenate(positions)}
        arrays |= {"logit_indices": np.concatenate(logit_indices), "targets": np.concatenate(targets)}
        arrays |= {"sequence_ids": np.repeat(np.arange(len(sequences)), lengths), "lengths": lengths}
        all_paths, *tensors = indices_to_device([np.concatenate(paths), *arrays.values()], device)
        spans = zip(pairwise(bounds), all_paths.split(list(map(len, paths))), strict=True)
        return cls(
            **dict(zip(arrays, tensors, strict=True)),  # type: ignore[arg-type]
            segments=tuple(Segment(*ends, indices if len(indices) else None) for ends, indices in spans),
            sequences=tuple(sequences),
        )

    @classmethod
    def from_groups(cls, groups: Groups, part: slice, device: torch.device, share: bool) -> Self:
        """Pack the sequences of `groups[part]`."""
        return replace(cls.of([sequence for group in groups[part] for sequence in group], device, share), groups=part)

    @classmethod
    def from_branches(cls, groups: Groups, part: slice, device: torch.device, share: bool) -> Self:
        """Pack `groups[part]` so that every common prefix is there once, and each group counts as one sequence.

        The row then has the sequences in the order of their tokens, while the targets stay in that of the groups.
        """
        sequences = [sequence for group in groups[part] for sequence in group]
        order = sorted(range(len(sequences)), key=lambda index: sequences[index].ids.tobytes())
        batch = cls.of([sequences[index] for index in order], device, share)
        places = np.repeat(order, [sequences[index].num_loss_tokens for index in order]).argsort(kind="stable")
        lengths = np.array([sum(sequence.num_loss_tokens for sequence in group) for group in groups[part]])
        indices, ids, counts = indices_to_device([places, np.repeat(np.arange(len(lengths)), lengths), lengths], device)
        batch = replace(batch, logit_indices=batch.logit_indices[indices], targets=batch.targets[indices], groups=part)
        return replace(batch, sequence_ids=ids, lengths=counts, joined_lengths=tuple(lengths.tolist()))

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def images(self) -> tuple[tuple[ImageSpan, ...], ...]:
        """Return the images of every whole sequence, at that sequence's own positions."""
        return tuple(sequence.images for sequence in self.sequences)

    @property
    def longest(self) -> int:
        """Return the length of the longest whole sequence."""
        return max(segment.reach for segment in self.segments)

    @property
    def lazy_images(self) -> list[LazyImage]:
        """Return the images in the packed row, in order. One in a shared prefix appears once."""
        pairs = zip(self.segments, self.images, strict=True)
        return [span.image for segment, spans in pairs for span in spans if span.start >= segment.context]

    def unshared(self, values: Tensor) -> Tensor:
        """Return `values` [tokens, ...] with a shared prefix repeated for every sequence that has it."""
        return torch.cat([segment.sequence(values) for segment in self.segments])

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Sum `values` [targets] into [sequences]."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence_ids, values)


def shared_tokens(previous: TokenSequence, sequence: TokenSequence) -> int:
    """Return how many leading tokens `sequence` can share with `previous`. Its last token is never shared."""
    shared = min(common_prefix(previous.ids, sequence.ids), len(sequence) - 1)
    # Different images have the same placeholder tokens.
    differing = (span.start for span in sequence.images if span.stop > shared or span not in previous.images)
    return min(shared, next(differing, shared))


@dataclass(frozen=True)
class TokenBudget:
    preferred: int  # A larger micro-batch takes more memory and is no faster per token.
    limit: int  # This many tokens fit in memory. Only a micro-batch of a single group may exceed it.
    cached: int = 1 << 16  # The sampler's KV cache may hold this many tokens.


def split_into_micro_batches(groups: Groups, budget: TokenBudget, share: bool = True) -> list[slice]:
    """Return slices of `groups` with about equally many tokens."""
    sizes = _group_sizes(groups, share)
    total = sum(tokens - shared for tokens, shared in sizes)
    target_size = total / max(math.ceil(total / budget.preferred), 1)
    slices = []
    first = size = 0
    for index, (tokens, shared) in enumerate(sizes):
        added = tokens - shared
        # Computing a long shared prompt or an image twice costs more than a large micro-batch does.
        shares_image = any(span.stop <= shared for span in groups[index][0].images)
        is_full = size + added / 2 > target_size and shared <= budget.preferred // 8 and not shares_image
        if size and (is_full or size + added > budget.limit):
            slices.append(slice(first, index))
            first, size, added = index, 0, tokens
        size += added
    return [*slices, slice(first, len(groups))] if groups else []


def split_across_ranks(groups: Groups, ranks: int, share: bool = True) -> list[slice]:
    """Return one slice of `groups` for every rank, so that the busiest rank has as few tokens as possible."""
    sizes = _group_sizes(groups, share)

    def starts_within(limit: int) -> list[int]:
        starts, size = [0], 0
        for index, (tokens, shared) in enumerate(sizes):
            size += tokens - shared
            if index and size > limit:
                starts.append(index)
                size = tokens
        return starts

    limits = range(max((tokens for tokens, _ in sizes), default=0), sum(tokens for tokens, _ in sizes) + 1)
    starts = starts_within(limits[bisect_left(limits, True, key=lambda limit: len(starts_within(limit)) <= ranks)])
    return [slice(*ends) for ends in pairwise(starts + [len(groups)] * (ranks + 1 - len(starts)))]


def _group_sizes(groups: Groups, share: bool) -> list[tuple[int, int]]:
    """Return every group's tokens when it is packed alone, and how many of them it shares with the group before."""
    sizes, previous = [], None
    for group in groups:
        shared = []
        for sequence in group:
            shared.append(shared_tokens(previous, sequence) if share and previous is not None else 0)
            previous = sequence
        sizes.append((sum(map(len, group)) - sum(shared[1:]), shared[0]))
    return sizes
