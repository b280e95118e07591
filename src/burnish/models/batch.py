"""Sequences as one flat row without padding, in which a prefix that neighbours share stands once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from burnish.data.images import LazyImage
from burnish.data.sequence import ImageSpan, TokenSequence, common_prefix
from burnish.kernels.attention import Segment


@dataclass(frozen=True)
class TokenBatch:
    """Each sequence adds one segment: the tokens that it does not share with the sequence before it.

    sequences  a b c x y | a b c z | p q        (x, y, z and q are trained)
    tokens     a b c x y z p q
    positions  0 1 2 3 4 3 0 1
    segments   0 0 0 0 0 1 2 2                  (segment 1 has the context a b c)
    sources    2 3 2 6                          (whose hidden state predicts each target)
    targets    x y z q
    owners     0 0 1 2
    """

    input_ids: Tensor
    positions: Tensor
    segments: tuple[Segment, ...]
    logit_indices: Tensor
    targets: Tensor
    sequence_ids: Tensor
    lengths: Tensor  # trained tokens in each sequence
    sequences: tuple[TokenSequence, ...] = ()  # the host-side sequences that the batch was built from
    extras: dict[str, Tensor] = field(default_factory=dict)  # a method's own values
    is_dummy: bool = False  # it is computed to keep in step with other ranks, and counts for nothing

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], device: torch.device, share: bool = True) -> Self:
        tokens, positions, paths, sources, targets, stops = [], [], [], [], [], [0]
        path = np.arange(0)
        for index, sequence in enumerate(sequences):
            shared = shared_tokens(sequences[index - 1], sequence) if share and index else 0
            stops.append(stops[-1] + len(sequence) - shared)
            path = np.concatenate([path[:shared], np.arange(*stops[-2:])])
            tokens.append(sequence.ids[shared:])
            positions.append(np.arange(shared, len(sequence)))
            paths.append(path if shared else path[:0])
            sources.append(path[:-1][sequence.loss_mask[1:]])
            targets.append(sequence.ids[sequence.loss_mask])
        lengths = np.array([len(each) for each in targets])
        owners = np.repeat(np.arange(len(sequences)), lengths)

        def placed(parts: Sequence[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts).astype(np.int64)).to(device)

        spans = zip(pairwise(stops), placed(paths).split(list(map(len, paths))), strict=True)  # in one copy
        return cls(
            placed(tokens),
            placed(positions),
            tuple(Segment(*ends, own if len(own) else None) for ends, own in spans),
            placed(sources),
            placed(targets),
            placed([owners]),
            placed([lengths]),
            tuple(sequences),
        )

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def images(self) -> tuple[tuple[ImageSpan, ...], ...]:
        """Return the images of every whole sequence, at that sequence's own positions."""
        return tuple(sequence.images for sequence in self.sequences)

    @property
    def longest(self) -> int:
        return max(segment.reach for segment in self.segments)

    @property
    def lazy_images(self) -> list[LazyImage]:
        """Those that stand in the row, in order."""
        pairs = zip(self.segments, self.images, strict=True)
        return [span.image for segment, spans in pairs for span in spans if span.start >= segment.context]

    def unshared(self, values: Tensor) -> Tensor:
        """Values along the row, with those of a shared token repeated for each sequence that has it."""
        return torch.cat([segment.sequence(values) for segment in self.segments])

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Add up one value a target into one a sequence."""
        return values.new_zeros(len(self.segments)).index_add(0, self.sequence_ids, values)


def shared_tokens(previous: TokenSequence, sequence: TokenSequence) -> int:
    """How much of `sequence` need not be computed after `previous`. A segment is never empty."""
    shared = min(common_prefix(previous.ids, sequence.ids), len(sequence) - 1)
    # Different images have the same placeholders.
    differing = (each.start for each in sequence.images if each.stop > shared or each not in previous.images)
    return min(shared, next(differing, shared))


@dataclass(frozen=True)
class TokenBudget:
    preferred: int  # beyond this a micro-batch takes more memory and no less time a token
    limit: int  # what fits; only a single group may go over it
    cached: int = 1 << 16  # tokens whose keys and values a sampler may hold


def split_into_micro_batches(
    groups: Sequence[Sequence[TokenSequence]], budget: TokenBudget, share: bool = True
) -> list[slice]:
    """Runs of neighbouring groups, of about equal size. A group, such as a preference pair, stays whole."""
    alone, saved = _sizes(groups, share)
    total = sum(alone) - sum(saved)
    even = total / max(-(-total // budget.preferred), 1)
    runs, first, size = [], 0, 0
    for index, (tokens, repeated) in enumerate(zip(alone, saved, strict=True)):
        added = tokens - repeated
        # A long shared prompt, or an image, costs more to compute twice than a large micro-batch to hold.
        has_image = any(each.stop <= repeated for each in groups[index][0].images)
        is_full = size + added / 2 > even and repeated <= budget.preferred // 8 and not has_image
        if size and (is_full or size + added > budget.limit):
            runs.append(slice(first, index))
            first, size, added = index, 0, tokens
        size += added
    return [*runs, slice(first, len(groups))] if groups else []


def split_across_ranks(groups: Sequence[Sequence[TokenSequence]], ranks: int, share: bool = True) -> list[slice]:
    """A run of neighbouring groups for each rank, so that the most tokens that any computes are fewest."""
    sizes = list(zip(*_sizes(groups, share), strict=True))

    def starts(limit: int) -> list[int]:
        found, size = [0], 0
        for index, (tokens, repeated) in enumerate(sizes):
            size += tokens - repeated
            if index and size > limit:
                found, size = [*found, index], tokens
        return found

    limits = range(max((tokens for tokens, _ in sizes), default=0), sum(tokens for tokens, _ in sizes) + 1)
    ends = starts(limits[bisect_left(limits, True, key=lambda limit: len(starts(limit)) <= ranks)])
    return [slice(*each) for each in pairwise(ends + [len(groups)] * (ranks + 1 - len(ends)))]


def _sizes(groups: Sequence[Sequence[TokenSequence]], share: bool) -> tuple[list[int], list[int]]:
    """Each group's tokens, and how many of them the group before it already holds."""
    alone, saved, previous = [], [], None
    for group in groups:
        shared = []
        for sequence in group:
            shared.append(shared_tokens(previous, sequence) if share and previous is not None else 0)
            previous = sequence
        alone.append(sum(map(len, group)) - sum(shared[1:]))
        saved.append(shared[0])
    return alone, saved
