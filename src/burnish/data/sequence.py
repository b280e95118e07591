"""A tokenized sequence, which `data` produces and `models` consumes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnish.data.images import LazyImage

Ids = Sequence[int] | NDArray[np.integer]
Columns = Mapping[str, object] | None


class ImageSpan(NamedTuple):
    """The range of tokens that stands for an image."""

    start: int
    stop: int
    image: LazyImage


class ImageSplitError(Exception):
    """A slice of a sequence would start or end inside an image."""


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    """The tokens of one text, and which of them the loss covers."""

    ids: NDArray[np.int32]  # [length]
    loss_mask: NDArray[np.bool_]  # [length], true for the tokens to predict
    images: tuple[ImageSpan, ...] = field(default=(), metadata={"if_any": True})
    columns: Columns = field(default=None, hash=False, repr=False)  # the source row, with `keep_columns`

    @classmethod
    def of(cls, ids: Ids, loss_mask: ArrayLike, images: Sequence[ImageSpan] = (), columns: Columns = None) -> Self:
        """Return a sequence with no loss on its first token, which nothing predicts, or on its image tokens."""
        mask = np.array(loss_mask, dtype=np.bool_)
        mask[:1] = False
        for start, stop, _ in images:
            mask[start:stop] = False
        return cls(np.asarray(ids, dtype=np.int32), mask, tuple(images), columns)

    @classmethod
    def from_ids(cls, ids: Ids, start: int, images: Sequence[ImageSpan] = (), columns: Columns = None) -> Self:
        """Return a sequence whose loss covers the tokens from index `start` on."""
        mask = np.zeros(len(ids), np.bool_)
        mask[start:] = True
        return cls.of(ids, mask, images, columns)

    def with_loss_from(self, start: int) -> Self:
        """Return the same tokens with the loss on those from index `start` on."""
        return self.from_ids(self.ids, start, self.images, self.columns)

    def with_completion(self, completion: Ids) -> Self:
        """Return this sequence followed by `completion`, with the loss on the completion only."""
        return self.from_ids(np.concatenate([self.ids, completion]), len(self), self.images, self.columns)

    def truncate(self, max_length: int | None, mode: str = "keep_start") -> Self:
        """Return the first `max_length` tokens, or the last ones if `mode` is "keep_end"."""
        if max_length is None or len(self) <= max_length:
            return self
        return self[:max_length] if mode == "keep_start" else self[-max_length:]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> Self:
        start, stop, _ = part.indices(len(self))
        if any(span.start < edge < span.stop for span in self.images for edge in (start, stop)):
            raise ImageSplitError
        images = [ImageSpan(low - start, end - start, image) for low, end, image in self.images if start <= low < stop]
        # A view would keep all of a long document in memory.
        return self.of(self.ids[part].copy(), self.loss_mask[part], images, self.columns)

    @property
    def num_loss_tokens(self) -> int:
        """The number of tokens that the loss covers."""
        return int(np.count_nonzero(self.loss_mask))


def common_prefix(first: Ids, second: Ids) -> int:
    """Return how many leading tokens two sequences share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    return int(differences[0]) if len(differences) else length


def prefix_ids(sequences: Iterable[TokenSequence]) -> np.ndarray:
    """Return one id per token, [total_tokens]. Two tokens share an id if they end the same prefix."""
    trie: dict[tuple[int, int], int] = {}
    ids = []
    for sequence in sequences:
        node = -1
        for token in sequence.ids.tolist():
            node = trie.setdefault((node, token), len(trie))
            ids.append(node)
    return np.array(ids)


def first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return a mask that is true where a value of the one-dimensional `values` appears for the first time."""
    return np.isin(np.arange(len(values)), np.unique(values, return_index=True)[1])
