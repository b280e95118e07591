"""A tokenized sequence: what `data` produces and `lm` consumes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from burnish.core.pictures import Picture

Ids = Sequence[int] | NDArray[np.integer]


class Span(NamedTuple):
    """The tokens that stand for an image."""

    start: int
    stop: int
    picture: Picture


class SplitImage(Exception):
    """A sequence was to be cut inside an image."""


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]  # the tokens to predict; never the first, which nothing precedes, nor an image's
    images: tuple[Span, ...] = field(default=(), metadata={"if_any": True})

    @classmethod
    def of(cls, ids: Ids, trained: Sequence[int] | NDArray[np.bool_], images: Sequence[Span] = ()) -> Self:
        mask = np.array(trained, dtype=np.bool_)
        mask[:1] = False
        for start, stop, _ in images:
            mask[start:stop] = False
        return cls(np.asarray(ids, dtype=np.int32), mask, tuple(images))

    @classmethod
    def trained_from(cls, ids: Ids, start: int, images: Sequence[Span] = ()) -> Self:
        return cls.of(ids, np.arange(len(ids)) >= start, images)

    def training(self, start: int) -> Self:
        """The same tokens, trained from `start` on."""
        return self.trained_from(self.ids, start, self.images)

    def followed_by(self, answer: Ids) -> Self:
        """With an answer, which alone is trained."""
        return self.trained_from(np.concatenate([self.ids, answer]), len(self), self.images)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> Self:
        first, last, _ = part.indices(len(self))
        if any(each.start < end < each.stop for each in self.images for end in (first, last)):
            raise SplitImage
        images = [Span(a - first, b - first, picture) for a, b, picture in self.images if first <= a < last]
        return self.of(self.ids[part], self.trained[part], images)

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.trained))


def common_prefix(first: Ids, second: Ids) -> int:
    """How many leading tokens two sequences share."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    return int(differs[0]) if len(differs) else length


def prefix_numbers(sequences: Iterable[TokenSequence]) -> np.ndarray:
    """A number for each token of all sequences. Two are equal if all up to them is, so a model sees them alike."""
    known: dict[tuple[int, int], int] = {}
    numbers = []
    for sequence in sequences:
        number = -1
        for token in sequence.ids.tolist():
            numbers.append(number := known.setdefault((number, token), len(known)))
    return np.array(numbers)


def is_first_of_its_kind(numbers: np.ndarray) -> np.ndarray:
    found = np.zeros(len(numbers), bool)
    found[np.unique(numbers, return_index=True)[1]] = True
    return found
