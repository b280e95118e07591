"""`packing=True`: rows of the batch size become bins of `max_length` tokens."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from burnish.core.tokens import TokenSequence

Bin = list[TokenSequence]


def split(sequence: TokenSequence, size: int) -> list[TokenSequence]:
    return [sequence[start : start + size] for start in range(0, len(sequence), size)]


def best_fit(sequences: Iterable[TokenSequence], size: int) -> list[Bin]:
    """Longest first, each into the fullest bin that has room."""
    bins: list[Bin] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, bin), ascending
    for sequence in sorted(sequences, key=len, reverse=True):
        found = bisect_left(rooms, (len(sequence), 0))
        room, index = rooms.pop(found) if found < len(rooms) else (size, len(bins))
        if index == len(bins):
            bins.append([])
        bins[index].append(sequence)
        if room > len(sequence):
            insort(rooms, (room - len(sequence), index))
    return bins


def wrapped(sequences: Iterable[TokenSequence], size: int) -> list[Bin]:
    """One stream, cut every `size` tokens."""
    bins: list[Bin] = []
    room = 0
    for sequence in sequences:
        start = 0
        while start < len(sequence):
            if not room:
                bins.append([])
                room = size
            bins[-1].append(sequence[start : start + room])
            start, room = start + room, room - len(bins[-1][-1])
    return bins
