"""Which devices get the kernels that are written in Triton or compiled to it."""

from importlib.util import find_spec

import torch

TRITON_DEVICES = ("cuda", "xpu")  # Tests add the CPU, where Triton's interpreter runs the kernels.


def has_triton(device: torch.device) -> bool:
    """Return whether Triton is installed and compiles for this kind of device."""
    return device.type in TRITON_DEVICES and find_spec("triton") is not None
