"""A sequence whose items are made when they are read."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")


class LazySequence(Sequence[Item]):
    """A sequence that calls `get(index)` for an item whenever it is read."""

    def __init__(self, length: int, get: Callable[[int], Item]) -> None:
        self._indices, self._get = range(length), get

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int | slice) -> Any:
        selected = self._indices[index]
        return self._get(selected) if isinstance(selected, int) else list(map(self._get, selected))
