"""Holding bytes in a file that has no name, so that nobody else reads it and no kill leaves it behind."""

import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from burnish.utils.errors import RunError


class DiskStore:
    """One thread does all reads and writes in the order in which they were asked for."""

    def __init__(self, device: torch.device, directory: str | PathLike[str] | None) -> None:
        self.device, self._directory = device, directory or tempfile.gettempdir()
        self._file = self.checked(lambda: tempfile.TemporaryFile(dir=self._directory, buffering=0))  # noqa: SIM115
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="burnish-offload")
        self._end = self._open_copies = 0
        weakref.finalize(self, self._file.close)

    def put(self, data: Tensor) -> "DiskCopy":
        start = self._end if self._open_copies else 0  # each pass writes over the last one
        self._end, self._open_copies = start + len(data), self._open_copies + 1
        return DiskCopy(self, start, data)

    def transfer(self, start: int, data: Tensor, writes: bool) -> Future[None]:
        def run() -> None:
            self._file.seek(start)
            rest, move = data.numpy().data, self._file.write if writes else self._file.readinto
            while rest:
                if not (moved := move(rest)):
                    raise OSError("the file ends early")
                rest = rest[moved:]

        return self._worker.submit(run)

    def checked(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except OSError as error:
            raise RunError(
                f"Cannot offload activations to {self._directory}: {error.strerror or error}. "
                "Free some space there, or use activation checkpointing."
            ) from error

    def note_closed(self) -> None:
        self._open_copies -= 1


class DiskCopy:
    def __init__(self, store: DiskStore, start: int, data: Tensor) -> None:
        self._store, self._start, self._size = store, start, len(data)
        self._in_memory: Tensor | None = data.cpu()
        self._is_wanted = False
        self._transfer = store.transfer(start, self._in_memory, writes=True)

    def release(self) -> None:
        if not self._is_wanted:
            self._store.checked(self._transfer.result)
            self._in_memory = None

    def prefetch(self) -> None:
        self._is_wanted = True
        if self._in_memory is None:
            self._in_memory = torch.empty(self._size, dtype=torch.uint8)
            self._transfer = self._store.transfer(self._start, self._in_memory, writes=False)

    def get(self) -> Tensor:
        self.prefetch()
        self._store.checked(self._transfer.result)
        assert self._in_memory is not None
        self._in_memory = self._in_memory.to(self._store.device)
        return self._in_memory

    def close(self) -> None:
        self._in_memory = None
        self._store.note_closed()
