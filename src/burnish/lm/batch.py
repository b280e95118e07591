"""Sequences as one flat row without padding, in which a prefix that neighbours share stands once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from burnish.core.pictures import Picture
from burnish.core.tokens import Span, TokenSequence, common_prefix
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

    tokens: Tensor
    positions: Tensor
    segments: tuple[Segment, ...]
    sources: Tensor
    targets: Tensor
    owners: Tensor
    lengths: Tensor  # trained tokens in each sequence
    images: tuple[tuple[Span, ...], ...] = ()  # of each whole sequence, at its own positions
    columns: dict[str, Tensor] = field(default_factory=dict)  # a method's own values
    is_filler: bool = False  # it is computed to keep in step with other ranks, and counts for nothing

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
            sources.append(path[:-1][sequence.trained[1:]])
            targets.append(sequence.ids[sequence.trained])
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
            tuple(each.images for each in sequences),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def longest(self) -> int:
        return max(segment.reach for segment in self.segments)

    @property
    def pictures(self) -> list[Picture]:
        """Those that stand in the row, in order."""
        pairs = zip(self.segments, self.images, strict=True)
        return [span.picture for segment, spans in pairs for span in spans if span.start >= segment.context]

    def unshared(self, values: Tensor) -> Tensor:
        """Values along the row, with those of a shared token repeated for each sequence that has it."""
        return torch.cat([segment.sequence(values) for segment in self.segments])

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Add up one value a target into one a sequence."""
        return values.new_zeros(len(self.segments)).index_add(0, self.owners, values)


def shared_tokens(previous: TokenSequence, sequence: TokenSequence) -> int:
    """How much of `sequence` need not be computed after `previous`. A segment is never empty."""
    shared = min(common_prefix(previous.ids, sequence.ids), len(sequence) - 1)
    # Different images have the same placeholders.
    differing = (each.start for each in sequence.images if each.stop > shared or each not in previous.images)
    return min(shared, next(differing, shared))
