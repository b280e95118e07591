"""Offloading from an accelerator to host memory, on a side stream where the device has streams."""

from bisect import bisect_left, insort
from contextlib import nullcontext

import torch
from torch import Tensor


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
