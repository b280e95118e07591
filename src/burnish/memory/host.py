"""Holding an accelerator's bytes in host memory, copied on a side stream where the device has streams."""

from bisect import bisect_left, insort
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


class HostStore:
    def __init__(self, device: torch.device, pins: bool, uses_streams: bool) -> None:
        self.device, self._module = device, torch.get_device_module(device)
        self._pins = pins and device.type in ("cuda", "xpu")
        has_streams = all(hasattr(self._module, name) for name in ("Stream", "stream", "current_stream"))
        self._side = self._module.Stream(device) if uses_streams and has_streams else None
        self._free: list[Tensor] = []  # the smallest first

    def put(self, data: Tensor) -> "HostCopy":
        """Into the smallest free buffer that will do. Else a new one replaces one that is too small."""
        index = bisect_left(self._free, len(data), key=len)
        if index < len(self._free):
            return HostCopy(self, self._free.pop(index), data)
        del self._free[-1:]
        buffer = torch.empty(
            1 << (len(data) - 1).bit_length(), dtype=torch.uint8, pin_memory=self._pins
        )  # as torch rounds
        return HostCopy(self, buffer, data)

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Start a copy after the work queued so far, which fills or last used the device's memory."""
        side = self._side
        if side is not None:
            side.wait_stream(self._module.current_stream(self.device))
        on_side: AbstractContextManager[Any] = nullcontext() if side is None else self._module.stream(side)
        with on_side:
            target.copy_(source, non_blocking=side is not None)
        return None if side is None else side.record_event()

    def wait(self, event: Any) -> None:
        if event is not None:
            self._module.current_stream(self.device).wait_event(event)

    def give_back(self, buffer: Tensor) -> None:
        """At once: its next copy is queued behind its last, on the same stream."""
        insort(self._free, buffer, key=len)


class HostCopy:
    def __init__(self, store: HostStore, buffer: Tensor, data: Tensor) -> None:
        self._store, self._buffer, self._size = store, buffer, len(data)
        self._on_device: Tensor | None = data
        self._is_wanted = False
        self._event = store.copy(buffer[: self._size], data)

    def release(self) -> None:
        """Let go of the device's memory, once nothing can reuse it before the copy is over."""
        if not self._is_wanted:
            self._store.wait(self._event)
            self._on_device = None

    def prefetch(self) -> None:
        self._is_wanted = True
        if self._on_device is None:
            self._on_device = torch.empty(self._size, dtype=torch.uint8, device=self._store.device)
            self._event = self._store.copy(self._on_device, self._buffer[: self._size])

    def get(self) -> Tensor:
        self.prefetch()
        self._store.wait(self._event)
        assert self._on_device is not None
        return self._on_device

    def close(self) -> None:
        self._store.wait(self._event)
        self._on_device = None
        self._store.give_back(self._buffer)
