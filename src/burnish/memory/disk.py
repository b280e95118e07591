"""Offloading to a temporary file. It has no name, so no other process reads it and no kill leaves it behind."""

import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from os import PathLike

import torch
from torch import Tensor

from burnish.utils.errors import RunError


class DiskStore:
    """The file, and one thread that does its reads and writes in the order in which they were submitted."""

    def __init__(self, device: torch.device, directory: str | PathLike[str] | None) -> None:
        self.device, self._directory = device, directory or tempfile.gettempdir()
        with self.reporting_errors():
            self._file = tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="burnish-offload")
        self._end = self._open_copies = 0
        weakref.finalize(self, self._file.close)

    def put(self, data: Tensor) -> "DiskCopy":
        """Start writing the bytes `data` to the file."""
        start = self._end if self._open_copies else 0  # Every forward pass overwrites the last one.
        self._end = start + len(data)
        self._open_copies += 1
        return DiskCopy(self, start, data)

    def transfer(self, start: int, data: Tensor, write: bool) -> Future[None]:
        def run() -> None:
            self._file.seek(start)
            remaining = data.numpy().data
            while remaining:
                if not (count := self._file.write(remaining) if write else self._file.readinto(remaining)):
                    raise OSError("the file ends early")
                remaining = remaining[count:]

        return self._worker.submit(run)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot offload activations to {self._directory}: {error.strerror or error}. "
                "Free some space there, or use activation checkpointing."
            ) from error

    def free(self) -> None:
        self._open_copies -= 1


class DiskCopy:
    """One storage's bytes in the file, with the methods of `HostCopy`."""

    def __init__(self, store: DiskStore, start: int, data: Tensor) -> None:
        self._store, self._start, self._size = store, start, len(data)
        self._in_memory: Tensor | None = data.cpu()
        self._is_prefetched = False
        self._transfer = store.transfer(start, self._in_memory, write=True)

    def release(self) -> None:
        if not self._is_prefetched:
            with self._store.reporting_errors():
                self._transfer.result()
            self._in_memory = None

    def prefetch(self) -> Tensor:
        self._is_prefetched = True
        if self._in_memory is None:
            self._in_memory = torch.empty(self._size, dtype=torch.uint8)
            self._transfer = self._store.transfer(self._start, self._in_memory, write=False)
        return self._in_memory

    def get(self) -> Tensor:
        data = self.prefetch()
        with self._store.reporting_errors():
            self._transfer.result()
        self._in_memory = data.to(self._store.device)
        return self._in_memory

    def close(self) -> None:
        self._in_memory = None
        self._store.free()
