"""The attention of `segment_attention` as one FlexAttention call, for CUDA."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from burnish.core.versions import recompile_limit_name
from burnish.kernels.attention import Scoring, Segment, whole_sequences

_BLOCK = 128


@cache
def _compiled() -> Callable[..., Any]:
    compiled = torch.compile(flex_attention, dynamic=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Out of variants, Dynamo would fall back to a form that holds all scores.
        with torch._dynamo.config.patch({recompile_limit_name(): 256}):
            return compiled(*args, **kwargs)

    return call


class FlexRow:
    """Segments come in depth-first order, so the queries that see a key are the ones up to its `reach`."""

    def __init__(self, segments: Sequence[Segment], positions: Tensor) -> None:
        self._padding = -len(positions) % _BLOCK
        self._positions = F.pad(positions, (0, self._padding))
        self._reach = torch.arange(1, len(self._positions) + 1, device=positions.device)
        places, owners = whole_sequences(segments, positions.device)
        stops = torch.tensor([each.stop for each in segments], device=positions.device)
        self._reach.scatter_reduce_(0, places, stops[owners], "amax")
        self._masks: dict[int | None, BlockMask] = {}

    def mask(self, window: int | None) -> BlockMask:
        """Built from block summaries, since a mask over every pair of tokens would be quadratic."""
        if window in self._masks:
            return self._masks[window]
        reach, positions = self._reach, self._positions

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            seen = (key <= query) & (query < reach[key])
            return seen if window is None else seen & (positions[query] - positions[key] < window)

        starts = torch.arange(0, len(reach), _BLOCK, device=reach.device)[:, None]
        nearest, furthest = reach.view(-1, _BLOCK).aminmax(dim=1)
        some = (starts >= starts.T) & (starts < furthest)
        every = (starts > starts.T) & (starts + _BLOCK <= nearest)
        if window is not None:
            lowest, highest = positions.view(-1, _BLOCK).aminmax(dim=1)
            some &= lowest[:, None] - highest < window
            every &= highest[:, None] - lowest < window
        blocks = (*_listed(some & ~every), *_listed(every))
        self._masks[window] = BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=_BLOCK, mask_mod=sees)
        return self._masks[window]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        tokens, softcap = len(query), scoring.softcap
        padded = (F.pad(each.transpose(0, 1), (0, 0, 0, self._padding))[None] for each in (query, key, value))
        output = _compiled()(
            *padded,
            score_mod=None if softcap is None else _capped(softcap),
            block_mask=self.mask(scoring.window),
            scale=scoring.scale,
            enable_gqa=True,
        )
        return output[0, :, :tokens].transpose(0, 1)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are marked, and their indices first."""
    marks = blocks.int()[None, None]
    return marks.sum(-1, dtype=torch.int32), marks.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _capped(softcap: float) -> Callable[..., Tensor]:
    def cap(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    return cap
