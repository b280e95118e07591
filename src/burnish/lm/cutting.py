"""Cutting a step into micro-batches by token count."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from burnish.core.tokens import TokenSequence
from burnish.lm.batch import shared_tokens


@dataclass(frozen=True)
class TokenBudget:
    preferred: int  # beyond this a micro-batch takes more memory and no less time a token
    limit: int  # what fits; only a single group may go over it
    cached: int = 1 << 16  # tokens whose keys and values a sampler may hold


def cut(groups: Sequence[Sequence[TokenSequence]], budget: TokenBudget, share: bool = True) -> list[slice]:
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


def divide(groups: Sequence[Sequence[TokenSequence]], ranks: int, share: bool = True) -> list[slice]:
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
