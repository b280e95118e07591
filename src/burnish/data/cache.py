"""Entries in a file that is mapped into memory, and the cache that keeps such files between runs."""

import hashlib
import mmap
import os
import pickle
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np

from burnish.data.stats import DatasetStats
from burnish.utils import io

_FEWEST_CACHED, _DAYS_KEPT = 1000, 30  # rows, and days without use
_READS_BETWEEN_RELEASES = 256
_PLAIN_DATA = {
    "burnish": ("TokenSequence", "Pair", "Prompt", "Row", "DatasetStats"),
    "numpy": ("dtype", "ndarray", "_reconstruct", "_frombuffer"),
    "collections": ("Counter",),
    "datetime": ("date", "datetime", "time", "timedelta"),
    "decimal": ("Decimal",),
}


class _PlainUnpickler(pickle.Unpickler):
    """A cached file outlives its process, so it may name no class but these, and so cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_DATA.get(module.partition(".")[0], ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)


def _plain(data: bytes) -> Any:
    return _PlainUnpickler(BytesIO(data)).load()


class Table(Sequence[Any]):
    """The file holds the entries, their census, where each of those ends, and how many they are."""

    def __init__(self, file: IO[bytes], is_own: bool) -> None:
        self._map, self._reads = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
        self._load = pickle.loads if is_own else _plain
        count = int.from_bytes(self._map[-8:], "little")
        self._ends = np.frombuffer(self._map[-8 * (count + 3) : -8], "<i8")
        self.stats: DatasetStats = self._read(count)

    def __len__(self) -> int:
        return len(self._ends) - 2

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return self._read(chosen) if isinstance(chosen, int) else list(map(self._read, chosen))

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, range(len(self)))

    def _read(self, index: int) -> Any:
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0 and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)  # the pages stay in the system's cache, and out of this process
        return self._load(self._map[self._ends[index] : self._ends[index + 1]])


def stored(entries: Iterable[Any], stats: DatasetStats, key: str | None = None) -> Table:
    """With a key it also goes into the cache, if it is large enough to be worth that and holds only plain data.

    An image's file may change or turn up, so rows that have or may have had one are not cached.
    """
    folder, ends = _folder(), array("q", [0])
    with io.report_write_errors(f"tokenized rows to {folder}", "Set BURNISH_CACHE to another folder."):
        descriptor, name = tempfile.mkstemp(".partial", "rows-", folder)
        try:
            with os.fdopen(descriptor, "w+b") as file:
                for entry in entries:
                    ends.append(ends[-1] + file.write(data := pickle.dumps(entry, 5)))
                    key = key if key is None or _is_plain(data) else None
                ends.append(ends[-1] + file.write(pickle.dumps(stats, 5)))
                file.write(np.asarray(ends, "<i8").tobytes())
                file.write((len(ends) - 2).to_bytes(8, "little"))
                file.flush()
                if key is not None and len(ends) > _FEWEST_CACHED and not (stats.images or stats.skipped):
                    os.fsync(descriptor)
                    Path(name).replace(_path(key))
                    _prune(folder)
                return Table(file, is_own=True)
        finally:
            with suppress(OSError):
                Path(name).unlink()


def cached(key: str | None) -> Table | None:
    if key is not None:
        with suppress(Exception), _path(key).open("rb") as file:  # whatever is wrong with it, it is made again
            table = Table(file, is_own=False)
            os.utime(_path(key))
            return table if isinstance(table.stats, DatasetStats) else None
    return None


def _is_plain(data: bytes) -> bool:
    try:
        _plain(data)
    except pickle.UnpicklingError:
        return False
    return True


def _folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "burnish")
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("BURNISH_CACHE") or usual).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(tempfile.gettempdir())


def _path(key: str) -> Path:
    return _folder() / f"rows-{hashlib.sha256(_code() + key.encode(errors='surrogatepass')).hexdigest()[:32]}.burnish"


@cache
def _code() -> bytes:
    """Any change to how rows are encoded makes a new cache."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return b"".join(each.read_bytes() for each in files)


def _prune(folder: Path) -> None:
    for path in (*folder.glob("rows-*.burnish"), *folder.glob("rows-*.partial")):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _DAYS_KEPT * 86400:
                path.unlink()
