"""Paged attention in torch's own operations, for a device that has no kernel for it.

A step's pages fall into spans that the same rows attend to, such as a system prompt, a prompt and one completion. Spans
are cut into tiles of a few shapes, and each shape is one batched matmul.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.attention import AttentionParams, Window
from burnish.kernels.paged import PAGE_SIZE, PageTable, count_sharers, empty_slots
from burnish.utils.transfers import indices_to_device, to_device

_FEW_ROWS = 16  # Spans with more rows get tiles of their own, so that the others are not padded to that height.
_TILE_WIDTHS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128])  # in pages
_TILE_OVERHEAD = 2  # A tile takes as long as this many more pages would.


class _Spans(NamedTuple):
    """Rectangles of a `PageTable` whose rows all have the same pages. Each field is [spans]."""

    row: np.ndarray
    rows: np.ndarray
    column: np.ndarray
    columns: np.ndarray


class HeadShape(NamedTuple):
    heads: int
    key_heads: int


def _find_spans(pages: np.ndarray) -> _Spans:
    """Return the longest spans that cover the table."""
    sharers = count_sharers(pages)
    row, column = np.nonzero((np.diff(pages, axis=0, prepend=0) != 0) & (pages > 0))  # each page's first row
    begins = np.flatnonzero(np.diff(sharers, axis=1, prepend=0)[row, column])
    row, column, columns = row[begins], column[begins], np.diff(begins, append=len(row))
    return _Spans(row, sharers[row, column], column, columns)


class TiledAttention:
    """The tiles' scores are gathered into [rows, heads, slots] for one softmax, and its result is scattered back."""

    def __init__(
        self, table: PageTable, shapes: Iterable[HeadShape], windows: Iterable[Window | None], device: torch.device
    ) -> None:
        pages = np.pad(table.pages, ((0, 0), (0, 1)))  # A tile's padding points to this column, which is masked.
        tiles = list(_cut_into_tiles(_find_spans(pages), pages.shape[1] - 1))
        self._indices = {shape: _index_tiles(pages, tiles, shape, device) for shape in shapes}
        self._masks = {window: to_device(_mask(table, pages.shape[1], window), device) for window in windows}
        last_pages = pages[np.arange(len(pages)), table.last_slots // PAGE_SIZE]
        self._new_pages, self._new_offsets = indices_to_device([last_pages, table.last_slots % PAGE_SIZE], device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        keys[self._new_pages, :, self._new_offsets], values[self._new_pages, :, self._new_offsets] = key, value
        rows, heads, width = query.shape
        kinds, (to_rows, parts) = self._indices[heads, keys.shape[1]]  # type: ignore[index]
        queries = query.float().reshape(rows * keys.shape[1], -1)
        tile_scores = []
        for tile_rows, tile_pages, _ in kinds:
            tile_queries = queries.index_select(0, tile_rows.view(-1)).view(len(tile_rows), -1, width)
            tile_scores.append(torch.bmm(tile_queries, _read(keys, tile_pages).float().mT).view(-1, PAGE_SIZE))
        scores, scale = torch.cat(tile_scores).index_select(0, to_rows).view(rows, heads, -1), params.scale
        if params.softcap is not None:
            scores, scale = scores.mul_(scale / params.softcap).tanh_(), params.softcap
        scores = self._masks[params.window].add(scores, alpha=scale)
        probs = scores.softmax(2)
        if params.sinks is not None:
            probs *= (scores.logsumexp(2) - params.sinks).sigmoid()[..., None]
        probs = probs.to(values.dtype).view(-1, PAGE_SIZE)
        outputs = []
        for _, tile_pages, to_tiles in kinds:
            tile_values = _read(values, tile_pages)
            tile_probs = probs.index_select(0, to_tiles).view(len(tile_values), -1, tile_values.shape[1])
            outputs.append(torch.bmm(tile_probs, tile_values).view(-1, heads // keys.shape[1] * values.shape[3]))
        joined = torch.cat([*outputs, torch.zeros_like(outputs[0][:1])])
        return F.embedding_bag(parts, joined, mode="sum").view(rows, heads, -1)


def _read(cache: Tensor, tile_pages: Tensor) -> Tensor:
    """Return [tiles x key heads, tokens, width]."""
    return cache.flatten(0, 1).index_select(0, tile_pages.view(-1)).view(len(tile_pages), -1, cache.shape[3])


def _cut_into_tiles(spans: _Spans, masked_column: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each shape of tile, yield the table's rows [tiles, height], padded with -1, and columns [tiles, width]."""
    kinds = np.digitize(spans.rows, [2, _FEW_ROWS + 1])
    for kind in np.unique(kinds):
        row, rows, column, columns = (field[kinds == kind] for field in spans)
        counts = -(-columns // _TILE_WIDTHS[:, None])
        best = (counts.sum(1) * (_TILE_WIDTHS + _TILE_OVERHEAD)).argmin()
        span = np.repeat(np.arange(len(row)), counts[best])
        number = np.arange(len(span)) - np.searchsorted(span, span)  # of a tile within its span
        down, across = np.arange(rows.max()), number[:, None] * _TILE_WIDTHS[best] + np.arange(_TILE_WIDTHS[best])
        yield (
            np.where(down < rows[span, None], row[span, None] + down, -1),
            np.where(across < columns[span, None], column[span, None] + across, masked_column),
        )


def _index_tiles(
    pages: np.ndarray, tiles: list[tuple[np.ndarray, np.ndarray]], shape: HeadShape, device: torch.device
) -> tuple[list[list[Tensor]], list[Tensor]]:
    """Return the indices of `TiledAttention.attend`.

    Each shape of tile has those of its queries, its pages and its pages' probabilities. Then come those that put the
    scores in the rows' order, and each row's partial outputs.
    """
    key_head, group = np.arange(shape.key_heads)[:, None], shape.heads // shape.key_heads
    by_kind, owners, places = [], [], []
    for rows, columns in tiles:
        owner = rows[:, None] * shape.key_heads + key_head  # [tiles, key heads, height], negative for padding
        tile_pages = pages[rows[:, :1], columns][:, None] * shape.key_heads + key_head
        place = (owner[..., None] * group + np.arange(group))[..., None] * pages.shape[1] + columns[:, None, None, None]
        by_kind += [owner.reshape(-1, rows.shape[1]), tile_pages.reshape(-1, columns.shape[1]), place.ravel()]
        owners.append(owner.ravel())
        places.append(place.ravel())
    owner, place = np.concatenate(owners), np.concatenate(places)
    to_rows = np.zeros(pages.size * shape.heads, np.int64)
    to_rows[place[place >= 0]] = np.flatnonzero(place >= 0)
    order = np.argsort(owner, kind="stable")[(owner < 0).sum() :]
    number = np.arange(len(order)) - np.searchsorted(owner[order], owner[order])
    parts = np.full((len(pages) * shape.key_heads, number.max() + 1), len(owner))
    parts[owner[order], number] = order
    arrays = [*by_kind, to_rows, parts]
    moved = indices_to_device([array.ravel().clip(min=0) for array in arrays], device)
    tensors = [tensor.view(array.shape) for tensor, array in zip(moved, arrays, strict=True)]
    return [tensors[start : start + 3] for start in range(0, len(by_kind), 3)], tensors[-2:]


def _mask(table: PageTable, columns: int, window: Window | None) -> np.ndarray:
    """Return the additive mask, [rows, 1, slots]."""
    slots, shared = np.arange(columns * PAGE_SIZE), table.shared_tokens[:, None]
    gap = empty_slots(shared)
    distances = table.last_slots[:, None] - slots - gap * (slots < shared)
    position = table.last_slots[:, None] - gap
    farthest = position if window is None else position - window.first_keys(position)
    is_seen = ((slots < shared) | (slots >= shared + gap)) & (distances >= 0) & (distances <= farthest)
    return np.where(is_seen, np.float32(0), np.float32(-np.inf))[:, None]
