"""Allowing or forbidding TF32, the GPU's faster and coarser form of fp32 products."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from burnish.utils.imports import torch_version

TF32_DEVICES = ("cuda",)


@contextmanager
def allow_tf32(device: torch.device, is_allowed: bool | None) -> Iterator[None]:
    """Set torch's switch for matrix products inside the block. None leaves it as it is."""
    with ExitStack() as stack:
        if is_allowed is not None and device.type in TF32_DEVICES:
            # torch 2.9 added a switch for each backend. The older one also sets those, and Inductor reads both kinds.
            if torch_version() >= (2, 9):
                for backend in (torch.backends.cuda, torch.backends.mkldnn):
                    stack.callback(_restore_precision, backend.matmul, backend.matmul.fp32_precision)
            precision = "highest"
            with suppress(RuntimeError):  # It cannot be read once a script has set a newer switch to something else.
                precision = torch.get_float32_matmul_precision()
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("high" if is_allowed else "highest")
        yield


def _restore_precision(backend: Any, precision: str) -> None:
    backend.fp32_precision = "none"  # What was read may be the global value, which the backend should go on following.
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision
