"""Keeping a CPU's memory steady: freed blocks are reused, and compiled kernels do not pile up."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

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


def trim_above(size: float) -> None:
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
