"""Cutting a sequence of things into groups of a limited size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def group_by_size(items: Iterable[T], size_of: Callable[[T], int], limit: float) -> Iterator[list[T]]:
    """Group neighbors into lists whose sizes add up to at most `limit`. A larger item is alone."""
    group: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and total + size > limit:
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group
