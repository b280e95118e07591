"""Measuring the most memory that a block of code holds."""

import sys
import threading
from typing import Self

import psutil
import torch

_SECONDS_BETWEEN_LOOKS = 0.005


class Peak:
    """Of the device where it keeps count, else of the whole process."""

    def __init__(self, device: torch.device) -> None:
        self.bytes, self._device, self._module = 0, device, torch.get_device_module(device)
        self._is_counted = hasattr(self._module, "reset_peak_memory_stats")
        self._is_over, self._watcher = threading.Event(), threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self._is_counted:
            self._module.reset_peak_memory_stats(self._device)
        else:
            self._watcher.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_counted:
            self.bytes = self._module.max_memory_allocated(self._device)
        else:
            self._is_over.set()
            self._watcher.join()

    def _watch(self) -> None:
        process = psutil.Process()
        while not (self.bytes and self._is_over.wait(_SECONDS_BETWEEN_LOOKS)):
            self.bytes = max(self.bytes, process.memory_info().rss)


def peak_memory(device: torch.device) -> int:
    """So far. On a device that keeps no count, that of the process."""
    if hasattr(module := torch.get_device_module(device), "max_memory_allocated"):
        return module.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
