"""Preparing a dataset's rows on all cores. Templates run in Python, so the workers are forked processes."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from io import BytesIO
from itertools import islice
from threading import Thread
from typing import Any

import torch

from burnish.data.rows import Row, RowReport
from burnish.data.stats import DatasetStats
from burnish.utils import RunError

Prepare = Callable[[Iterable[Row], DatasetStats], Iterator[Any]]
_SERIAL_ROWS = 2000  # Fewer do not pay for the workers, which also inherit what the template's probes have found.
_CHUNK_ROWS, _CHUNK_BYTES = 512, 1 << 20
_MAX_WORKERS = 16  # One process reads the rows for all.
_THREADS = "TOKENIZERS_PARALLELISM"
_inherited: list[Prepare] = []


def worker_count(requested: int | None) -> int:
    """Return how many processes prepare rows. Only on Linux is it safe to fork without starting anew."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MAX_WORKERS) if requested is None else max(requested, 1)


def prepare_in_workers(prepare: Prepare, rows: Iterable[Row], stats: DatasetStats, workers: int) -> Iterator[Any]:
    """Yield what `prepare(rows, stats)` would. Only a few chunks of rows are on their way at a time."""
    rows = iter(rows)
    yield from prepare(islice(rows, _SERIAL_ROWS if workers > 1 else None), stats)
    pending: deque[Future[tuple[list[Any], DatasetStats]]] = deque()

    def collect(keep: int) -> Iterator[Any]:
        while len(pending) > keep:
            try:
                entries, chunk_stats = pending.popleft().result()
            except BrokenProcessPool:
                raise RunError("A process that prepared rows has died. Set dataset_num_proc=1.") from None
            stats.add(chunk_stats)
            yield from entries

    with ExitStack() as stack:
        pool = None
        for chunk, pickled in _chunks(rows):
            if pickled is None:
                yield from collect(0)
                yield from prepare(chunk, stats)
                continue
            if pool is None:
                stack.callback((pool := _start(prepare, workers)).shutdown, cancel_futures=True)
            pending.append(pool.submit(_prepare_chunk, pickled))
            yield from collect(2 * workers)
        yield from collect(0)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """It is asked only about other types than JSON's and bytes. A copy of those may not do for the original."""
        raise pickle.PicklingError


def _chunks(rows: Iterator[Row]) -> Iterator[tuple[list[Row], list[bytes] | None]]:
    """Yield rows, also pickled if all are plain data."""
    chunk: list[Row] = []
    pickled: list[bytes] = []
    size = 0
    for row in rows:
        chunk.append(row)
        try:
            fields = row.values, row.place, row.fault, row.folder, row.report.is_corrected
            _PlainPickler(buffer := BytesIO()).dump(fields)
            pickled.append(buffer.getvalue())
            size += len(pickled[-1])
        except (pickle.PicklingError, RecursionError):
            size += _CHUNK_BYTES // 64  # It may be a decoded image.
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield chunk, pickled if len(pickled) == len(chunk) else None
            chunk, pickled, size = [], [], 0
    if chunk:
        yield chunk, pickled if len(pickled) == len(chunk) else None


def _start(prepare: Prepare, workers: int) -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _become_worker, (prepare,))
    # The workers use none of this process's threads, of which Python and the tokenizer would warn.
    before, os.environ[_THREADS] = os.environ.get(_THREADS), "false"
    try:
        with warnings.catch_warnings(action="ignore"):
            pool.submit(int).result()
    finally:
        del os.environ[_THREADS]
        os.environ.update({} if before is None else {_THREADS: before})
    return pool


def _become_worker(prepare: Prepare) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    gc.freeze()  # Collecting would copy every page of the parent's objects.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports it.
    torch.set_num_threads(1)
    Thread(target=end_with_parent, daemon=True).start()
    _inherited.append(prepare)


def _prepare_chunk(pickled: list[bytes]) -> tuple[list[Any], DatasetStats]:
    stats = DatasetStats("")
    rows = (
        Row(values, place, fault, folder, report=RowReport(is_corrected=flag))
        for values, place, fault, folder, flag in map(pickle.loads, pickled)
    )
    return list(_inherited[-1](rows, stats)), stats
