"""Fills sequences of a fixed length with rows, by best fit or by wrapping."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Literal

from burnish.data.sequence import TokenSequence


def best_fit(lengths: Sequence[int], size: int, ties: Literal["oldest", "idle"] = "oldest") -> list[list[int]]:
    """Put items, longest first, into the fullest bin that has room, and return each bin's indices.

    Of equally full bins it takes the oldest, which checkpoints rely on, or the one that was idle longest, as TRL does.
    """
    bins: list[list[int]] = []
    rooms: list[tuple[int, int, int]] = []  # (free tokens, rank among ties, bin), in ascending order
    for turn, item in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)):
        position = bisect_left(rooms, (lengths[item],))
        room, _, index = rooms.pop(position) if position < len(rooms) else (size, 0, len(bins))
        if index == len(bins):
            bins.append([])
        bins[index].append(item)
        if room > lengths[item]:
            insort(rooms, (room - lengths[item], index if ties == "oldest" else turn, index))
    return bins


def pack_best_fit(sequences: list[TokenSequence], size: int) -> list[list[TokenSequence]]:
    """Cut sequences to `size`, and pack the parts by best fit."""
    parts = [sequence[start : start + size] for sequence in sequences for start in range(0, len(sequence), size)]
    return [[parts[index] for index in indices] for indices in best_fit(list(map(len, parts)), size)]


def pack_wrapped(sequences: list[TokenSequence], size: int) -> list[list[TokenSequence]]:
    """Lay the sequences end to end, and cut them every `size` tokens."""
    bins: dict[int, list[TokenSequence]] = {}
    offset = 0
    for sequence in sequences:
        for start in range(-(offset % size), len(sequence), size):
            bins.setdefault((offset + start) // size, []).append(sequence[max(start, 0) : start + size])
        offset += len(sequence)
    return list(bins.values())
