"""The device to train on, its memory, and the precision it is fast at."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil
import torch

from burnish.utils.errors import InputError
from burnish.utils.process import process_info

_USABLE_SHARE = 0.85
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ISA_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


def find_device(use_cpu: bool = False) -> torch.device:
    if use_cpu or not torch.accelerator.is_available():
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator is not None
    if (here := process_info()).size > 1 and accelerator.type != "mps" and "LOCAL_RANK" in os.environ:
        if here.local_size > (count := torch.accelerator.device_count()):
            raise InputError(f"There are {here.local_size} processes on this machine for {count} of its devices.")
        torch.get_device_module(accelerator).set_device(here.local_rank)
    return torch.empty(0, device=accelerator.type).device  # with the index of the current one


def supports_fast_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are several times slower than fp32."""
    if device.type == "cpu":
        if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _ISA_WITHOUT_BF16:
            return False
        if platform.machine() == "aarch64":
            return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return torch.cpu._is_avx512_bf16_supported()
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    if supported is None:
        return False
    return bool(supported(including_emulation=False) if device.type in ("cuda", "xpu") else supported())


def compute_dtype(device: torch.device, bf16: bool | None, fp16: bool) -> torch.dtype:
    if fp16:
        return torch.float16
    return torch.bfloat16 if bf16 or (bf16 is None and supports_fast_bf16(device)) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def default_memory_budget(device: torch.device) -> int:
    """Most of the memory; less, in whole gigabytes so that it seldom varies, only where that much is not free."""
    most = int(_USABLE_SHARE * total_memory(device))
    free = most
    if device.type == "cpu":
        free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    elif hasattr(module := torch.get_device_module(device), "mem_get_info"):
        free = module.mem_get_info(device)[0] + module.memory_reserved(device)
    sharers = process_info().local_size if device.type == "cpu" else 1
    return (most if free >= most else free // 10**9 * 10**9) // sharers


def total_memory(device: torch.device) -> int:
    """Bytes on the device. For the host, and a device that does not say, what a container allows."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type != "cpu":
        with suppress(AttributeError):
            return int(torch.get_device_module(device).get_device_properties(device).total_memory)
    total = psutil.virtual_memory().total
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text(encoding="utf-8")))
    return total


_CACHED_SHAPES = 160  # enough for the shapes of one layer's backward pass over some twenty rows
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# glibc cannot report its settings. These are the ones that it reaches by itself under large tensors.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20}
_KEEPING = _USUAL | {_TRIM_THRESHOLD: 2**31 - 1}


def limit_kernel_caches() -> None:
    """oneDNN keeps half a megabyte for each of its last 1,024 shapes, and packed rows rarely repeat one.

    It reads these variables at its first product, so this must come before any model runs.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_SHAPES))


def trim_heap_above(size: float) -> None:
    """Hand glibc's free pages back if the process is larger than this. Long rows leave holes that nothing fits."""
    if platform.libc_ver()[0] == "glibc" and psutil.Process().memory_info().rss > size:
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """Otherwise each step hands its tensors back to the system and faults them in again, page by page."""
    is_tuned = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_M") for name in os.environ)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or is_tuned:
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for setting in _KEEPING.items():
            libc.mallopt(*setting)
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


_SECONDS_BETWEEN_LOOKS = 0.005


class PeakMemory:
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
