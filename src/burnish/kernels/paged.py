"""Attention of one new token for each row over a paged KV cache, in which a shared page is read once for all its rows.

The cache is [pages, key heads, PAGE_SIZE, width]. Scores are fp32, as in training.
"""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from burnish.kernels.attention import AttentionParams

PAGE_SIZE = 16  # tokens
MAX_PARTS, PART_ROWS = 16, 16
_MIN_PART = 16  # Pages. A longer span is cut, so that a few rows with a long prompt are many tasks.
_MIN_COLUMNS = 128  # The table's width grows in powers of two from here, since each width is another CUDA graph.


class PageTable(NamedTuple):
    """Where each row's tokens are. Rows that share a page are neighbours. A slot counts along a row's pages."""

    pages: np.ndarray  # [rows, columns], padded with page 0, which no row owns
    shared_tokens: np.ndarray  # [rows]; the rest of the last shared page stays empty
    last_slots: np.ndarray  # [rows]; the slot of the new token


class PagedAttention(Protocol):
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        """Put `key` and `value` into the pages, and attend. They and `query` are [rows, heads, width]."""


def empty_slots(shared_tokens: np.ndarray | int) -> np.ndarray | int:
    """Return how many slots lie between the shared tokens and the row's own, which begin a new page."""
    return -shared_tokens % PAGE_SIZE


def count_sharers(pages: np.ndarray) -> np.ndarray:
    """Return the number of rows that have each entry's page, and 0 for padding."""
    return np.bincount(pages.ravel())[pages] * (pages > 0)


def part_tables(table: PageTable, rows: int) -> list[np.ndarray]:
    """Return three int32 tables for a kernel, padded to so many rows.

    Each row's pages are cut into parts, where their sharers change and at even distances. One task takes a part for up
    to `PART_ROWS` rows that share it.

    pages   [rows, columns]
    parts   [rows, MAX_PARTS, 3]: how many rows the task takes from this one on, or 0; its first slot; and its end
    bounds  [rows, 3]: the shared tokens, the last slot and the number of parts
    """
    pages, columns = table.pages, table.pages.shape[1]
    sharers = count_sharers(pages)
    changes = np.diff(sharers, axis=1, prepend=0) != 0
    is_deep = changes.cumsum(1) >= MAX_PARTS // 2  # From here on, each row reads its pages by itself.
    is_cut = np.arange(columns) % max(-(-columns // (MAX_PARTS // 2)), _MIN_PART) == 0
    begins = (changes & (changes.cumsum(1) <= MAX_PARTS // 2) | is_cut) & (pages > 0)
    row, column = np.nonzero(begins)
    first_rows = np.zeros(pages.max() + 1, np.int64)
    first_rows[pages[row, column][::-1]] = row[::-1]
    rank, count = row - first_rows[pages[row, column]], sharers[row, column]
    height = np.where(is_deep[row, column], 1, np.where(rank % PART_ROWS == 0, np.minimum(count - rank, PART_ROWS), 0))
    return _tables(table, rows, begins, height)


def fixed_part_tables(table: PageTable, rows: int, longest: int, shares: bool) -> list[np.ndarray]:
    """Return `part_tables` in which a row's cuts, and so the rounding of its result, do not depend on other rows.

    Pages are cut after the shared ones, and at distances that suit rows of up to `longest` tokens.
    """
    pages, columns = table.pages, np.arange(table.pages.shape[1])
    distance = max(-(-(longest // PAGE_SIZE + 2) // (MAX_PARTS - 1)), _MIN_PART)
    is_first_own = columns == -(-table.shared_tokens[:, None] // PAGE_SIZE)
    begins = ((columns % distance == 0) | is_first_own) & (pages > 0)
    row, part, column, stop = _spans(pages, begins)
    # Neighbours whose part ends in the same page have all its pages in common.
    order = np.lexsort((row, part))
    keys = np.stack([part, column, pages[row, stop - 1], row - np.argsort(order)], 1)[order]
    is_first = np.append(True, np.diff(keys, axis=0).any(1)) | (not shares)
    run = is_first.cumsum() - 1
    rank = np.arange(len(row)) - np.flatnonzero(is_first)[run]
    height = np.where(rank % PART_ROWS == 0, np.minimum(np.bincount(run)[run] - rank, PART_ROWS), 0)
    return _tables(table, rows, begins, height[np.argsort(order)])


def _spans(pages: np.ndarray, begins: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each part's row, its number in the row, its first column, and the column after its last."""
    row, column = np.nonzero(begins)
    stop = np.where(np.diff(row, append=len(pages)) == 0, np.roll(column, -1), (pages > 0).sum(1)[row])
    return row, np.arange(len(row)) - np.searchsorted(row, row), column, stop


def _tables(table: PageTable, rows: int, begins: np.ndarray, height: np.ndarray) -> list[np.ndarray]:
    pages = table.pages
    used, columns = pages.shape
    row, part, column, stop = _spans(pages, begins)
    parts = np.zeros((rows, MAX_PARTS, 3), np.int32)
    parts[row, part] = np.stack([height, column * PAGE_SIZE, stop * PAGE_SIZE], 1)
    bounds = np.zeros((rows, 3), np.int32)
    bounds[:used] = np.stack([table.shared_tokens, table.last_slots, begins.sum(1)], 1)
    padded = np.zeros((rows, max(1 << (columns - 1).bit_length(), _MIN_COLUMNS)), np.int32)
    padded[:used, :columns] = pages
    return [padded, parts, bounds]
