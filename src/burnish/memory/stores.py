"""Where offloaded bytes go: host memory, or a file that has no name, so that no kill leaves it behind."""

import tempfile
import weakref
from bisect import bisect_left, insort
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from burnish.utils import RunError

Wait = Callable[[], None]  # After this call, a transfer's tensor may be used or freed.
Result = TypeVar("Result")


class HostStore:
    """A pool of host buffers, and the stream that copies to and from them."""

    def __init__(self, device: torch.device, pin_memory: bool, use_streams: bool) -> None:
        self.transfer_device, self._module = device, torch.get_device_module(device)
        self._pin_memory = pin_memory and device.type in ("cuda", "xpu")
        has_streams = all(hasattr(self._module, name) for name in ("Stream", "stream", "current_stream"))
        self._stream = self._module.Stream(device) if use_streams and has_streams else None
        self._free: list[Tensor] = []  # sorted by size

    def allocate(self, size: int) -> Tensor:
        """Return the smallest free buffer of at least `size` bytes, or a new one."""
        if (index := bisect_left(self._free, size, key=len)) < len(self._free):
            return self._free.pop(index)
        del self._free[-1:]  # The new buffer replaces one that is too small.
        # torch rounds pinned memory up to a power of two anyway.
        return torch.empty(1 << (size - 1).bit_length(), dtype=torch.uint8, pin_memory=self._pin_memory)

    def transfer(self, buffer: Tensor, data: Tensor, write: bool) -> Wait:
        """Start a copy behind the work queued so far, which fills the device's memory or was the last to use it."""
        target, source = (buffer[: len(data)], data) if write else (data, buffer[: len(data)])
        if self._stream is None:
            target.copy_(source)
            return lambda: None
        self._stream.wait_stream(self._module.current_stream(self.transfer_device))
        with self._module.stream(self._stream):
            target.copy_(source, non_blocking=True)
        event = self._stream.record_event()
        return lambda: self._module.current_stream(self.transfer_device).wait_event(event)

    def free(self, buffer: Tensor, wait: Wait) -> None:
        """Take a buffer back. It is reusable at once, because all its copies share one stream."""
        wait()
        insort(self._free, buffer, key=len)


class DiskStore:
    """The file, and one thread that does its reads and writes in the order in which they were submitted."""

    transfer_device = torch.device("cpu")

    def __init__(self, directory: str | PathLike[str] | None) -> None:
        self._directory = directory or tempfile.gettempdir()
        self._file = self._report_errors(lambda: tempfile.TemporaryFile(dir=self._directory, buffering=0))  # noqa: SIM115
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="burnish-offload")
        self._end = self._num_allocated = 0
        weakref.finalize(self, self._file.close)

    def allocate(self, size: int) -> int:
        """Return the offset of `size` unused bytes. Every forward pass overwrites the last one."""
        start = self._end if self._num_allocated else 0
        self._end, self._num_allocated = start + size, self._num_allocated + 1
        return start

    def transfer(self, start: int, data: Tensor, write: bool) -> Wait:
        """Start writing the bytes `data` at the offset `start`, or reading them from there."""

        def run() -> None:
            self._file.seek(start)
            remaining = data.numpy().data
            while remaining:
                if not (count := self._file.write(remaining) if write else self._file.readinto(remaining)):
                    raise OSError("the file ends early")
                remaining = remaining[count:]

        return partial(self._report_errors, self._worker.submit(run).result)

    def free(self, start: int, wait: Wait) -> None:
        """Give up the bytes at `start`. The worker holds its own tensor, so there is no need to wait."""
        self._num_allocated -= 1

    def _report_errors(self, action: Callable[[], Result]) -> Result:
        try:
            return action()
        except OSError as error:
            problem = f"Cannot offload activations to {self._directory}: {error.strerror or error}."
            raise RunError(f"{problem} Free some space there, or use activation checkpointing.") from error


class StoredCopy:
    """One storage's bytes in a store. Making it starts the transfer."""

    def __init__(self, store: HostStore | DiskStore, data: Tensor) -> None:
        self._store, self._size, self._device, self._is_prefetched = store, len(data), data.device, False
        self._place = cast(Any, store.allocate(len(data)))  # whatever that store takes back
        self._data: Tensor | None = data.to(store.transfer_device)
        self._wait = store.transfer(self._place, self._data, write=True)

    def release(self) -> None:
        """Free the original's memory, once nothing can reuse it before the transfer has finished."""
        if not self._is_prefetched:
            self._wait()
            self._data = None

    def prefetch(self) -> Tensor:
        """Start bringing the bytes back, and return the tensor that will hold them."""
        self._is_prefetched = True
        if self._data is None:
            self._data = torch.empty(self._size, dtype=torch.uint8, device=self._store.transfer_device)
            self._wait = self._store.transfer(self._place, self._data, write=False)
        return self._data

    def get(self) -> Tensor:
        """Return the bytes on their device, ready to use."""
        data = self.prefetch()
        self._wait()
        self._data = data.to(self._device)
        return self._data

    def close(self) -> None:
        """Give the place in the store back."""
        self._store.free(self._place, self._wait)
        self._data = None
