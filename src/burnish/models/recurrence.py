"""Running a mixer over a packed row: afresh at each document, and from a fork of the state where a prefix branches.

The row is cut where a state is needed, and pieces run as the rows of a few calls. A branch begins at the last multiple
of `stride` in its prefix, and repeats the few tokens after it. So short prefixes, such as a chat's header, cut nothing.

    stride 4      a b c d e f x y | z        (the second sequence is a b c d e f z)
    first call    a b c d                    (its final state is kept)
    second call   e f x y, and e f z z       (both rows start from that state; the second z is padding)
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burnish.kernels.attention import Segment, host_paths
from burnish.models.mixers import Mixer, States
from burnish.utils.grouping import group_by_length
from burnish.utils.transfers import indices_to_device

STRIDE = 16  # Repeating so many tokens takes about as long as one more call.


class _Piece(NamedTuple):
    tokens: np.ndarray  # their indices in the row
    repeated: int  # So many of the first ones are another segment's.
    after: int  # It starts from the state after this token of the row, or afresh if this is -1.


class _Call(NamedTuple):
    pieces: list[_Piece]
    length: int
    keeps_states: bool


class Recurrence:
    """The calls for one packed row, which all mixers share. Without a `stride`, a branch repeats its whole prefix.

    With `keeps_ends`, the state after each segment's last token is computed too.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, stride: int | None, keeps_ends: bool = False
    ) -> None:
        self._calls = _plan_calls(segments, stride, keeps_ends)
        rows = [(piece, call.length) for call in self._calls for piece in call.pieces]
        inputs = [np.pad(piece.tokens, (0, length - len(piece.tokens)), "edge") for piece, length in rows]
        places = np.empty(segments[-1].stop, np.int64)
        for (piece, _), start in zip(rows, np.cumsum([0, *map(len, inputs)]), strict=False):
            places[piece.tokens[piece.repeated :]] = start + np.arange(piece.repeated, len(piece.tokens))
        self._inputs, self._places = indices_to_device([np.concatenate(inputs), places], device)

    def run(self, mixer: Mixer, hidden: Tensor) -> tuple[Tensor, dict[int, States]]:
        """Return the output for `hidden` [tokens, width], and the kept states by the token that they come after."""
        sizes = [len(call.pieces) * call.length for call in self._calls]
        kept: dict[int, States] = {-1: {}}
        outputs = []
        for call, inputs in zip(self._calls, hidden.index_select(0, self._inputs).split(sizes), strict=True):
            states = join_states([kept[piece.after] for piece in call.pieces])
            rows = inputs.unflatten(0, (-1, call.length))
            outputs.append(mixer(rows, states if states or call.keeps_states else None).flatten(0, 1))
            if call.keeps_states:
                by_row = {key: state.split(1) for key, state in states.items()}
                for row, piece in enumerate(call.pieces):
                    kept[int(piece.tokens[-1])] = {key: parts[row] for key, parts in by_row.items()}
        return torch.cat(outputs).index_select(0, self._places), kept


def join_states(rows: Sequence[States]) -> States:
    """Return copies of the states as the rows of one call."""
    return {key: torch.cat([states[key] for states in rows]) for key in rows[0]}


def _plan_calls(segments: Sequence[Segment], stride: int | None, keeps_ends: bool) -> list[_Call]:
    paths = list(host_paths(segments))
    starts = [segment.context // stride * stride if stride else 0 for segment in segments]
    is_kept = np.zeros(segments[-1].stop, bool)
    is_kept[[path[start - 1] for path, start in zip(paths, starts, strict=True) if start]] = True
    is_kept[[segment.stop - 1 for segment in segments if keeps_ends]] = True
    depths = {-1: 0}
    # Padding would change a final state, so pieces that keep theirs run only with equally long ones.
    inner: dict[tuple[int, int], list[_Piece]] = defaultdict(list)
    leaves: dict[bool, list[_Piece]] = defaultdict(list)
    for segment, path, start in zip(segments, paths, starts, strict=True):
        cuts = segment.context + 1 + np.flatnonzero(is_kept[segment.start : segment.stop - 1])
        for first, stop in pairwise([start, *cuts.tolist(), len(path)]):
            piece = _Piece(path[first:stop], max(segment.context - first, 0), int(path[first - 1]) if first else -1)
            if is_kept[last := int(path[stop - 1])]:
                depths[last] = depths[piece.after] + 1
                inner[depths[last], stop - first].append(piece)
            else:
                leaves[first > 0].append(piece)
    calls = [_Call(pieces, length, True) for (_, length), pieces in sorted(inner.items())]
    for pieces in leaves.values():
        for indices in group_by_length([len(piece.tokens) for piece in pieces]):
            group = [pieces[index] for index in indices]
            calls.append(_Call(group, max(len(group[0].tokens), 2), False))  # One token would have no gradient.
    return calls
