"""Triton kernels. Import them only where `burnish.kernels.devices.has_triton` holds."""

from contextlib import nullcontext
from typing import TypeAlias

import torch
import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], first: torch.Tensor, *arguments: object, **constants: object
) -> None:
    """Run a kernel on the device of its first argument, since Triton would take the current one."""
    with nullcontext() if first.is_cpu else torch.get_device_module(first.device).device(first.device):
        kernel[grid](first, *arguments, **constants)
