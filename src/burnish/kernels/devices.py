"""Which devices get the kernels that are written in Triton or compiled to it."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from warnings import warn

import torch

from burnish.utils import first_line

TRITON_DEVICES = ("cuda", "xpu")  # Tests add the CPU, where Triton's interpreter runs the kernels.


def has_triton(device: torch.device) -> bool:
    """Return whether Triton is installed and compiles for this kind of device."""
    return device.type in TRITON_DEVICES and find_spec("triton") is not None


def checked_triton(name: str, device: torch.device, matches_torch: Callable[[ModuleType], bool]) -> ModuleType | None:
    """Return this module of Triton's kernels if it passes its check on the device. Otherwise warn."""
    try:
        module = import_module(f"burnish.kernels.triton.{name}")
        if not matches_torch(module):
            raise ArithmeticError("their results differ from torch's")
    except torch.OutOfMemoryError:  # It may pass, so no verdict is cached.
        raise
    except Exception as error:  # A compiler or a driver can fail in any way.
        problem = f"The kernels of burnish.kernels.triton.{name} are not used on {device}, and torch's are"
        warn(f"{problem}: {first_line(error)}", stacklevel=3)
        return None
    return module
