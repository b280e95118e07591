"""The device to train on, its memory, and the precision it is fast at."""

import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from burnish.core.errors import InputError
from burnish.core.process import place

_USABLE_SHARE = 0.85
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ISA_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


def find_device(use_cpu: bool = False) -> torch.device:
    if use_cpu or not torch.accelerator.is_available():
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator is not None
    if (here := place()).size > 1 and accelerator.type != "mps" and "LOCAL_RANK" in os.environ:
        if here.local_size > (count := torch.accelerator.device_count()):
            raise InputError(f"There are {here.local_size} processes on this machine for {count} of its devices.")
        torch.get_device_module(accelerator).set_device(here.local_rank)
    return torch.empty(0, device=accelerator.type).device  # with the index of the current one


def is_fast_at_bf16(device: torch.device) -> bool:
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
    return torch.bfloat16 if bf16 or (bf16 is None and is_fast_at_bf16(device)) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def default_budget(device: torch.device) -> int:
    """Most of the memory; less, in whole gigabytes so that it seldom varies, only where that much is not free."""
    most = int(_USABLE_SHARE * total_memory(device))
    free = most
    if device.type == "cpu":
        free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    elif hasattr(module := torch.get_device_module(device), "mem_get_info"):
        free = module.mem_get_info(device)[0] + module.memory_reserved(device)
    sharers = place().local_size if device.type == "cpu" else 1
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
