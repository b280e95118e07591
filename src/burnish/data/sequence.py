"""A tokenized sequence: what `data` produces and `lm` consumes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from burnish.data.images import LazyImage

Ids = Sequence[int] | NDArray[np.integer]


class ImageSpan(NamedTuple):
    """The tokens that stand for an image."""

    start: int
    stop: int
    image: LazyImage


class ImageSplitError(Exception):
    """A sequence was to be cut inside an image."""


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]  # the tokens to predict; never the first, which nothing precedes, nor an image's
    images: tuple[ImageSpan, ...] = field(default=(), metadata={"if_any": True})
    columns: Mapping[str, object] | None = field(default=None, hash=False, repr=False)  # with `keep_columns`

    @classmethod
    def of(
        cls,
        ids: Ids,
        loss_mask: Sequence[int] | NDArray[np.bool_],
        images: Sequence[ImageSpan] = (),
        columns: Mapping[str, object] | None = None,
    ) -> Self:
        mask = np.array(loss_mask, dtype=np.bool_)
        mask[:1] = False
        for start, stop, _ in images:
            mask[start:stop] = False
        return cls(np.asarray(ids, dtype=np.int32), mask, tuple(images), columns)

    @classmethod
    def from_ids(
        cls, ids: Ids, start: int, images: Sequence[ImageSpan] = (), columns: Mapping[str, object] | None = None
    ) -> Self:
        return cls.of(ids, np.arange(len(ids)) >= start, images, columns)

    def with_loss_from(self, start: int) -> Self:
        """The same tokens, trained from `start` on."""
        return self.from_ids(self.ids, start, self.images, self.columns)

    def with_completion(self, answer: Ids) -> Self:
        """With an answer, which alone is trained."""
        return self.from_ids(np.concatenate([self.ids, answer]), len(self), self.images, self.columns)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> Self:
        first, last, _ = part.indices(len(self))
        if any(each.start < end < each.stop for each in self.images for end in (first, last)):
            raise ImageSplitError
        images = [ImageSpan(a - first, b - first, picture) for a, b, picture in self.images if first <= a < last]
        return self.of(self.ids[part], self.loss_mask[part], images, self.columns)

    @property
    def num_loss_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))


def common_prefix(first: Ids, second: Ids) -> int:
    """How many leading tokens two sequences share."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    return int(differs[0]) if len(differs) else length


def prefix_ids(sequences: Iterable[TokenSequence]) -> np.ndarray:
    """A number for each token of all sequences. Two are equal if all up to them is, so a model sees them alike."""
    known: dict[tuple[int, int], int] = {}
    numbers = []
    for sequence in sequences:
        number = -1
        for token in sequence.ids.tolist():
            numbers.append(number := known.setdefault((number, token), len(known)))
    return np.array(numbers)


def first_occurrences(numbers: np.ndarray) -> np.ndarray:
    found = np.zeros(len(numbers), bool)
    found[np.unique(numbers, return_index=True)[1]] = True
    return found
