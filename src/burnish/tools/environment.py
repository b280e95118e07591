"""`burnish env`: what a bug report needs to know about the machine."""

import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from burnish.utils import require_torch

_PACKAGES = ("burnish", "torch", "transformers", "datasets", "peft", "safetensors", "triton", "torch-neuronx")


def describe_environment() -> Iterator[tuple[str, str]]:
    """Yield labeled lines. The versions come first, so that they are shown even if torch is too old."""
    yield "Platform", platform.platform()
    yield "Python", platform.python_version()
    for name in _PACKAGES:
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield name, "not installed"
    require_torch()

    import torch

    from burnish.kernels.devices import has_triton
    from burnish.kernels.flex import has_flex_attention
    from burnish.utils.hardware import compute_dtype, dtype_name, find_device, prefers_fp16, total_memory

    capability = torch.backends.cpu.get_cpu_capability()
    yield "CPU", f"{platform.machine()}, {capability}, {torch.get_num_threads()} threads"
    yield "Memory", f"{total_memory(torch.device('cpu')) / 1e9:.1f} GB"
    device = find_device()
    accelerators = []
    if device.type != "cpu":
        kind = "ROCm" if torch.version.hip else device.type.upper()
        device_name = getattr(torch.get_device_module(device), "get_device_name", lambda index: f"device {index}")
        for index in range(torch.accelerator.device_count()):
            memory = total_memory(torch.device(device.type, index))
            accelerators.append(f"{kind} {device_name(index)}, {memory / 1e9:.1f} GB")
    if device.type != "neuron":
        accelerators += [f"Neuron {path.name}, not used by this torch" for path in sorted(Path("/dev").glob("neuron*"))]
    for accelerator in accelerators or ["none"]:
        yield "Accelerator", accelerator
    dtype = torch.float16 if prefers_fp16(device) else compute_dtype(device, None, False)
    yield "Trains on", f"{device}, in {dtype_name(dtype)}"
    attention = "tiled attention" if device.type == "cpu" else "FlexAttention" if has_flex_attention(device) else "SDPA"
    kernels = "fused layers and tiled output head in Triton" if has_triton(device) else "tiled output head in torch"
    yield "Fast paths", f"packed rows, shared prefixes, {attention}, {kernels}"
