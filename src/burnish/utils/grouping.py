"""Cutting a sequence of things into groups of a limited size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
MAX_PADDING = 0.25  # as a fraction of the longest row in a padded pass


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


def group_by_length(lengths: Sequence[int], max_padding: float = MAX_PADDING) -> list[list[int]]:
    """Return the indices of rows that can be padded to one length. Each group begins with its longest."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if groups and lengths[index] >= (1 - max_padding) * lengths[groups[-1][0]]:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
