"""Where offloaded bytes go: host memory, or a file that has no name, so that no kill leaves it behind."""

import tempfile
import weakref
from bisect import bisect_left, insort
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from os import PathLike

import torch
from torch import Tensor

from burnish.utils import RunError


class HostStore:
    """A pool of host buffers, and the stream that copies to and from them."""

    def __init__(self, device: torch.device, pin_memory: bool, use_streams: bool) -> None:
        self.device, self._module = device, torch.get_device_module(device)
        self._pin_memory = pin_memory and device.type in ("cuda", "xpu")
        has_streams = all(hasattr(self._module, name) for name in ("Stream", "stream", "current_stream"))
        self._stream = self._module.Stream(device) if use_streams and has_streams else None
        self._free: list[Tensor] = []  # sorted by size

    def put(self, data: Tensor) -> "HostCopy":
        """Start copying the bytes `data` into the smallest free buffer that holds them, or into a new one."""
        index = bisect_left(self._free, len(data), key=len)
        if index < len(self._free):
            return HostCopy(self, self._free.pop(index), data)
        del self._free[-1:]  # The new buffer replaces one that is too small.
        size = 1 << (len(data) - 1).bit_length()  # torch rounds pinned memory up to a power of two anyway.
        return HostCopy(self, torch.empty(size, dtype=torch.uint8, pin_memory=self._pin_memory), data)

    def copy(self, target: Tensor, source: Tensor) -> torch.Event | None:
        """Start a copy behind the work queued so far, which fills the device's memory or was the last to use it."""
        stream = self._stream
        if stream is not None:
            stream.wait_stream(self._module.current_stream(self.device))
        with nullcontext() if stream is None else self._module.stream(stream):
            target.copy_(source, non_blocking=stream is not None)
        return None if stream is None else stream.record_event()

    def wait(self, event: torch.Event | None) -> None:
        if event is not None:
            self._module.current_stream(self.device).wait_event(event)

    def free(self, buffer: Tensor) -> None:
        insort(self._free, buffer, key=len)  # It is reusable at once, because all its copies share one stream.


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
            problem = f"Cannot offload activations to {self._directory}: {error.strerror or error}."
            raise RunError(f"{problem} Free some space there, or use activation checkpointing.") from error

    def free(self) -> None:
        self._open_copies -= 1


class HostCopy:
    """One storage's bytes in a host buffer."""

    def __init__(self, store: HostStore, buffer: Tensor, data: Tensor) -> None:
        self._store, self._buffer, self._size = store, buffer, len(data)
        self._on_device: Tensor | None = data
        self._is_prefetched = False
        self._event = store.copy(buffer[: self._size], data)

    def release(self) -> None:
        """Free the device's memory, once nothing can reuse it before the copy has finished."""
        if not self._is_prefetched:
            self._store.wait(self._event)
            self._on_device = None

    def prefetch(self) -> Tensor:
        """Start copying the bytes back, and return the tensor that will hold them."""
        self._is_prefetched = True
        if self._on_device is None:
            self._on_device = torch.empty(self._size, dtype=torch.uint8, device=self._store.device)
            self._event = self._store.copy(self._on_device, self._buffer[: self._size])
        return self._on_device

    def get(self) -> Tensor:
        """Return the bytes on the device, ready to use."""
        data = self.prefetch()
        self._store.wait(self._event)
        return data

    def close(self) -> None:
        self._store.wait(self._event)
        self._on_device = None
        self._store.free(self._buffer)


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
