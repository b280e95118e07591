"""Rounding fp32 master weights into bf16 without bias, by a fixed pattern. A value that bf16 holds stays as it is.

Weights that were stored in bf16 start exactly on its grid. Rounding to the nearest would then hide every update until
it has grown to half a unit, which takes many steps at usual learning rates.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from burnish.kernels.devices import checked_triton, has_triton
from burnish.kernels.native import library
from burnish.kernels.native import optimizer as native

# This step visits all 16-bit numbers in golden-ratio order, so that any short run of them is evenly spread.
DITHER_PERIOD, DITHER_STEP = 1 << 16, 40503
Rounding = Callable[[Sequence[Tensor], Sequence[Tensor]], None]


def round_with_dither(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Round each fp32 source into its bf16 target. All are contiguous and on one device."""
    for out, values in zip(targets, sources, strict=True):
        dither = _dither(values.device)
        for target, part in zip(out.view(-1).split(len(dither)), values.view(-1).split(len(dither)), strict=True):
            target.copy_((part.view(torch.int32) + dither[: len(part)]).bitwise_and_(-65536).view(torch.float32))


@cache
def select_rounding(device: torch.device) -> Rounding:
    """Return the `round_with_dither` in Triton or in C, if it gives the same bits on the device, and else torch's."""
    if not has_triton(device):
        works = device.type == "cpu" and library.passes("rounding", lambda: _is_exact(native.round_with_dither, device))
        return native.round_with_dither if works else round_with_dither
    kernels = checked_triton("optimizer", device, lambda module: _is_exact(module.round_with_dither, device))
    return kernels.round_with_dither if kernels else round_with_dither


def _is_exact(rounding: Rounding, device: torch.device) -> bool:
    return torch.equal(_probe(rounding, device), _probe(round_with_dither, torch.device("cpu")))


def _probe(rounding: Rounding, device: torch.device) -> Tensor:
    """Round neighbors in memory that are short, unaligned and longer than a period. The last must stay untouched."""
    sizes = [3, DITHER_PERIOD + 5, 1, 8]
    values = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    out = torch.zeros(sum(sizes), dtype=torch.bfloat16, device=device)
    rounding(out.split(sizes)[:-1], values.to(device).split(sizes)[:-1])
    return out.cpu()


@cache
def _dither(device: torch.device) -> Tensor:
    period = (torch.arange(DITHER_PERIOD, device="cpu") * DITHER_STEP % DITHER_PERIOD).to(device, torch.int32)
    return period.repeat(2 if device.type == "cpu" else 256)
