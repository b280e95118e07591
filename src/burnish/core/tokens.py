"""A tokenized sequence: what `data` produces and `lm` consumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ids = Sequence[int] | NDArray[np.integer]


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]  # the tokens to predict; never the first, which nothing precedes

    @classmethod
    def of(cls, ids: Ids, trained: Sequence[int] | NDArray[np.bool_]) -> Self:
        mask = np.array(trained, dtype=np.bool_)
        mask[:1] = False
        return cls(np.asarray(ids, dtype=np.int32), mask)

    @classmethod
    def trained_from(cls, ids: Ids, start: int) -> Self:
        return cls.of(ids, np.arange(len(ids)) >= start)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> Self:
        return self.of(self.ids[part], self.trained[part])

    @property
    def trained_count(self) -> int:
        return int(self.trained.sum())


def common_prefix(first: Ids, second: Ids) -> int:
    """How many leading tokens two sequences share."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    return int(differs[0]) if len(differs) else length
