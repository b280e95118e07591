"""The device to train on, its memory, and the precision it is fast at."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil
import torch

from burnish.utils.errors import InputError
from burnish.utils.process import process_info

_USABLE_SHARE = 0.85
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ISA_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
_CACHED_SHAPES = 160  # Enough for the shapes of one layer's backward pass over some twenty sequences.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_SECONDS_BETWEEN_POLLS = 0.005
_SPARE_HEAP_BYTES = 1 << 27
_malloc_is_tuned = threading.Lock()  # Held by the outermost `tuned_cpu_allocator` block.


def find_device(use_cpu: bool = False) -> torch.device:
    """Return this process's device, and make it the current one."""
    if use_cpu or not torch.accelerator.is_available() or not (accelerator := torch.accelerator.current_accelerator()):
        return torch.device("cpu")
    if (info := process_info()).size > 1 and accelerator.type != "mps" and "LOCAL_RANK" in os.environ:
        if info.local_size > (count := torch.accelerator.device_count()):
            raise InputError(f"There are {info.local_size} processes on this machine for {count} of its devices.")
        torch.get_device_module(accelerator).set_device(info.local_rank)
    return torch.empty(0, device=accelerator.type).device  # This has the current device's index.


def supports_fast_bf16(device: torch.device) -> bool:
    """Return whether bf16 matmuls run in hardware. Emulated, they are several times slower than fp32."""
    if device.type == "cpu":
        if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _ISA_WITHOUT_BF16:
            return False
        is_arm = platform.machine() == "aarch64"
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported() if is_arm else torch.cpu._is_avx512_bf16_supported())
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    supported = getattr(torch.get_device_module(device), "is_bf16_supported", lambda **options: False)
    return bool(supported(including_emulation=False) if device.type in ("cuda", "xpu") else supported())


def prefers_fp16(device: torch.device) -> bool:
    """Return whether this is a GPU such as a T4 or a V100, whose fast matmuls are in fp16 only."""
    return device.type == "cuda" and not supports_fast_bf16(device)


def compute_dtype(device: torch.device, bf16: bool | None, fp16: bool) -> torch.dtype:
    """Return the dtype of the forward pass. With `bf16=None`, it is bf16 where that is fast."""
    if fp16:
        return torch.float16
    return torch.bfloat16 if bf16 or (bf16 is None and supports_fast_bf16(device)) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    """Return a name such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def default_memory_budget(device: torch.device) -> int:
    """Return most of the memory or, if less is free, the free memory in whole gigabytes, so that it seldom varies."""
    free = usable = int(_USABLE_SHARE * total_memory(device))
    if device.type == "cpu":
        free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    elif hasattr(module := torch.get_device_module(device), "mem_get_info"):
        free = module.mem_get_info(device)[0] + module.memory_reserved(device)
    processes = process_info().local_size if device.type == "cpu" else 1
    return (usable if free >= usable else free // 10**9 * 10**9) // processes


def total_memory(device: torch.device) -> int:
    """Return the device's bytes. For the CPU, and a device that does not say, return what the container allows."""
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


def shares_host_memory(device: torch.device) -> bool:
    """Return whether the device's memory is the host's, so that moving a tensor there frees nothing."""
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).is_integrated)
    return device.type in ("cpu", "mps")


def check_fits(num_bytes: int, device: torch.device, what: str, advice: str) -> None:
    """Refuse what cannot fit before it is allocated, since Linux would end the process without a word."""
    if num_bytes > (total := total_memory(device)):
        needs = f"{what} needs at least {num_bytes // 10**9:,} GB"
        raise InputError(f"{needs}, but the {device.type} has {total / 1e9:.1f} GB of memory. {advice}")


@contextmanager
def tuned_cpu_allocator(device: torch.device, enabled: bool) -> Iterator[None]:
    """Make a CPU run faster and smaller by changing process-wide settings inside the block. Blocks may nest.

    oneDNN caches fewer shapes, at half a megabyte each, if its first matmul runs inside such a block. glibc keeps
    freed memory, which every step would otherwise return to the system and fault in again.
    """
    with ExitStack() as stack:
        if enabled and device.type == "cpu":
            for name in {"ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"} - os.environ.keys():
                os.environ[name] = str(_CACHED_SHAPES)
                stack.callback(os.environ.pop, name, None)
            set_by_user = any(name.startswith(("GLIBC_TUNABLES", "MALLOC_M")) for name in os.environ)
            if platform.libc_ver()[0] == "glibc" and not set_by_user and _malloc_is_tuned.acquire(blocking=False):
                libc = ctypes.CDLL(None)
                libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
                # glibc cannot report its settings. 32 and 64 MiB are what it reaches by itself with large tensors.
                libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
                stack.callback(_malloc_is_tuned.release)
                stack.callback(libc.malloc_trim, 0)
                stack.callback(libc.mallopt, _M_TRIM_THRESHOLD, 64 << 20)
        yield


def trim_heap_above(size: float) -> None:
    """Release glibc's free pages if the process is larger than `size` bytes. Long sequences fragment the heap."""
    if platform.libc_ver()[0] == "glibc" and psutil.Process().memory_info().rss > size:
        ctypes.CDLL(None).malloc_trim(0)


class HeapTrimmer:
    """Call it between layers whose weights come and go. glibc would keep a hole for each, as large as the model."""

    def __init__(self) -> None:
        self._level = psutil.Process().memory_info().rss

    def __call__(self, *hook_args: object) -> None:
        if (size := psutil.Process().memory_info().rss) > self._level + _SPARE_HEAP_BYTES:
            trim_heap_above(0)
            self._level = psutil.Process().memory_info().rss
        self._level = min(self._level, size)


def empty_mps_cache_above(size: float) -> None:
    """Release MPS's free blocks if it holds more than `size` bytes. Every new shape adds some, until the Mac swaps."""
    if torch.mps.driver_allocated_memory() > size:
        torch.mps.empty_cache()


class PeakMemory:
    """Measures the peak `bytes` of a block: the device's if it keeps count, or else the whole process's."""

    def __init__(self, device: torch.device) -> None:
        self.bytes = 0
        self._device, self._module = device, torch.get_device_module(device)
        self._is_counted = hasattr(self._module, "reset_peak_memory_stats")
        self._stopped = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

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
            self._stopped.set()
            self._watcher.join()

    def _watch(self) -> None:
        while not (self.bytes and self._stopped.wait(_SECONDS_BETWEEN_POLLS)):
            self.bytes = max(self.bytes, psutil.Process().memory_info().rss)


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes so far: the device's if it keeps count, or else the whole process's."""
    if hasattr(module := torch.get_device_module(device), "max_memory_allocated"):
        return module.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
