"""Tokenized rows in a memory-mapped Arrow file, which stays on disk as a cache for later runs."""

import datetime
import hashlib
import mmap
import os
import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from decimal import Decimal
from io import BufferedIOBase, BytesIO
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from filelock import FileLock

from burnish.data.preference import Pair
from burnish.data.preprocessor import Entry
from burnish.data.prompts import Prompt
from burnish.data.rows import Row, RowReport
from burnish.data.sequence import TokenSequence
from burnish.data.stats import DatasetStats
from burnish.utils import io, process_info
from burnish.utils.cache_folder import cache_folder
from burnish.utils.lazy import LazySequence

_MIN_CACHED_ROWS = 1000
_CACHE_SECONDS = 30 * 86400  # an unused cache file is deleted after this time
_BATCH_ROWS = 256
_CACHEABLE: list[Callable[..., object]] = [TokenSequence, Pair, Prompt, Row, RowReport, DatasetStats, Counter]
_CACHEABLE += [np.frombuffer]  # for token arrays
_CACHEABLE += [Decimal, datetime.date, datetime.datetime, datetime.time, datetime.timedelta]  # in reward columns
_CACHEABLE_IDS = set(map(id, _CACHEABLE))


class _Pickler(pickle.Pickler):
    is_plain = True  # whether `_SafeUnpickler` can load all that it has written

    def reducer_override(self, value: object) -> Any:
        """Store token arrays as bytes, because NumPy's own pickles can be forged to hold pointers."""
        if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "bi":
            return np.frombuffer, (bytearray(value.tobytes()), value.dtype.str)
        self.is_plain &= id(type(value)) in _CACHEABLE_IDS or id(value) in _CACHEABLE_IDS
        return NotImplemented


class _SafeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        """Import nothing, and hand out only the data types, so that a cache file cannot run code."""
        for cacheable in _CACHEABLE:
            if (cacheable.__name__, cacheable.__module__) == (name, module):
                return cacheable
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def _open_table(file: BufferedIOBase, unpickler: type[pickle.Unpickler]) -> tuple[Sequence[Any], Any]:
    """Map an Arrow file that has one pickled value a row. Return its entries and the statistics in its last row."""
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # unlike pyarrow.memory_map, it can release pages
    reader = pyarrow.ipc.open_file(pyarrow.py_buffer(memory))
    reads = count(1)

    def read(index: int) -> Any:
        if next(reads) % 128 == 0 and hasattr(mmap, "MADV_DONTNEED"):
            memory.madvise(mmap.MADV_DONTNEED)  # the pages leave this process and stay in the system's cache
        return unpickler(BytesIO(reader.get_batch(index // _BATCH_ROWS).column(0)[index % _BATCH_ROWS].as_py())).load()

    last_batch = reader.num_record_batches - 1
    length = last_batch * _BATCH_ROWS + len(reader.get_batch(last_batch)) - 1
    return LazySequence(length, read), read(length)


class Record(NamedTuple):
    """An entry in the form in which a table holds it."""

    pickled: bytes
    is_plain: bool  # whether it may stay in the cache

    @classmethod
    def of(cls, entry: object) -> "Record":
        """Pickle an entry."""
        buffer = BytesIO()
        (pickler := _Pickler(buffer, protocol=5)).dump(entry)
        return cls(buffer.getvalue(), pickler.is_plain)


def write_table(entries: Iterable[Entry]) -> Sequence[Entry]:
    """Move entries out of memory."""
    return write_records(map(Record.of, entries))


def write_records(entries: Iterable[Record], stats: DatasetStats | None = None, key: str = "") -> Sequence[Any]:
    """Return a table of the entries. With a `key`, its file stays in the cache if it is large and plain."""

    def serialize() -> Iterator[bytes]:
        nonlocal key
        for pickled, is_plain in entries:
            key = key if is_plain else ""
            yield pickled
        yield Record.of(stats).pickled

    folder = cache_dir()
    schema = pyarrow.schema({"entry": pyarrow.large_binary()})
    records = serialize()
    with io.report_write_errors(f"tokenized rows to {folder}", "Set BURNISH_CACHE to another folder."):
        descriptor, name = tempfile.mkstemp(".partial", "rows-", folder)
        try:
            with os.fdopen(descriptor, "w+b") as file:
                with pyarrow.ipc.new_file(file, schema) as writer:
                    while batch := list(islice(records, _BATCH_ROWS)):
                        # `pyarrow.array` would import pandas, which takes longer than reading a small file.
                        buffers = [None, *map(pyarrow.py_buffer, (np.cumsum([0, *map(len, batch)]), b"".join(batch)))]
                        column = pyarrow.Array.from_buffers(pyarrow.large_binary(), len(batch), buffers)
                        writer.write_batch(pyarrow.record_batch([column], schema=schema))
                file.flush()
                table, _ = _open_table(file, pickle.Unpickler)
                # An image file may change or appear, so rows that have one, or may have lacked one, are not cached.
                if key and stats and len(table) >= _MIN_CACHED_ROWS and not (stats.images or stats.skipped):
                    Path(name).replace(folder / _cache_name(key, file))
                    _prune_cache(folder)
                return table
        finally:
            with suppress(OSError):
                Path(name).unlink()


def cache_lock(key: str) -> AbstractContextManager[object]:
    """Hold it while a table is prepared. The other ranks of a machine wait, and then find it in the cache."""
    return FileLock(cache_dir() / f"rows-{key}.lock") if key and process_info().local_size > 1 else nullcontext()


def read_cache(key: str) -> tuple[Sequence[object], DatasetStats] | None:
    """Return the cached entries and their statistics, or None."""
    for path in cache_dir().glob(f"rows-{key}-*.burnish"):
        with suppress(Exception), path.open("rb") as file:  # whatever is wrong with a file, it is rebuilt
            if path.name == _cache_name(key, file):
                table, stats = _open_table(file, _SafeUnpickler)
                os.utime(path)
                return (table, stats) if isinstance(stats, DatasetStats) else None
    return None


def cache_key(settings: str) -> str:
    """Hash the settings together with this package's source, since a change to it may change the tokens."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(code + settings.encode(errors="surrogatepass")).hexdigest()[:32]


def _cache_name(key: str, file: BufferedIOBase) -> str:
    """Return a file's name in the cache. It includes a checksum, which reveals damage."""
    file.seek(0)
    return f"rows-{key}-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.burnish"


def cache_dir() -> Path:
    """Return the folder for tokenized rows, or the temporary one if that cannot be written."""
    return cache_folder() or Path(tempfile.gettempdir())


def _prune_cache(folder: Path) -> None:
    for path in (*folder.glob("rows-*.burnish"), *folder.glob("rows-*.partial"), *folder.glob("rows-*.lock")):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _CACHE_SECONDS:
                path.unlink()
