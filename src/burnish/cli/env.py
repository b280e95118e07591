"""`burnish env`: what a bug report needs to know about the machine."""

import platform
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from burnish.cli.parser import parse
from burnish.utils.imports import require_torch
from burnish.utils.logging import show

_PACKAGES = ("burnish", "torch", "transformers", "datasets", "peft", "safetensors", "triton", "torch-neuronx")


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    parse(name, summary, [], arguments)
    for name, value in facts():
        show(f"{name:14} {value}")


def facts() -> Iterator[tuple[str, str]]:
    yield from _software()
    require_torch()
    yield from _hardware()


def _software() -> Iterator[tuple[str, str]]:
    yield "Platform", platform.platform()
    yield "Python", platform.python_version()
    for name in _PACKAGES:
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield name, "not installed"


def _hardware() -> Iterator[tuple[str, str]]:
    import torch

    from burnish.utils.hardware import compute_dtype, dtype_name, find_device, total_memory

    capability = torch.backends.cpu.get_cpu_capability()
    yield "CPU", f"{platform.machine()}, {capability}, {torch.get_num_threads()} threads"
    yield "Memory", f"{total_memory(torch.device('cpu')) / 1e9:.1f} GB"
    device, accelerators = find_device(), []
    if device.type != "cpu":
        kind = "ROCm" if torch.version.hip else device.type.upper()
        model_name = getattr(torch.get_device_module(device), "get_device_name", lambda index: f"device {index}")
        for index in range(torch.accelerator.device_count()):
            memory = total_memory(torch.device(device.type, index))
            accelerators.append(f"{kind} {model_name(index)}, {memory / 1e9:.1f} GB")
    if device.type != "neuron":
        accelerators += [f"Neuron {path.name}, not used by this torch" for path in sorted(Path("/dev").glob("neuron*"))]
    for accelerator in accelerators or ["none"]:
        yield "Accelerator", accelerator
    yield "Trains on", f"{device}, in {dtype_name(compute_dtype(device, None, False))}"
    attention = "FlexAttention" if device.type == "cuda" and find_spec("triton") else "tiled attention"
    head = "Triton" if device.type in ("cuda", "xpu") and find_spec("triton") else "torch"
    yield "Fast paths", f"packed rows, shared prefixes, {attention}, tiled output head in {head}"
