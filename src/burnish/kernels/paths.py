"""The choice between the torch and the Triton path. Triton has to prove itself on each device first."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from warnings import warn

import torch
from torch import Tensor

from burnish.kernels import tiles
from burnish.kernels.head import LMHead, Side
from burnish.utils.errors import first_line

_TRITON_DEVICES = ("cuda", "xpu")


@cache
def path_for(device: torch.device, dtype: torch.dtype) -> Any:
    """The module `tiles` or `tiles_triton`."""
    if device.type not in _TRITON_DEVICES or find_spec("triton") is None:
        return tiles
    try:
        triton = import_module("burnish.kernels.tiles_triton")
        for found, expected in zip(_trials(triton, device, dtype), _trials(tiles, device, dtype), strict=True):
            tolerance = max(4 * torch.finfo(found.dtype).eps, 1e-4)
            if not ((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all():
                raise ArithmeticError("their results differ from torch's")
    except Exception as error:  # a compiler or a driver can fail in any way
        reason = first_line(error)
        warn(f"burnish's Triton kernels are not used on {device}, and torch's are: {reason}", stacklevel=2)
        return tiles
    return triton


def _trials(path: Any, device: torch.device, dtype: torch.dtype) -> Iterator[Tensor]:
    """Every branch of every program, on more than one block of columns."""
    generator, width = torch.Generator().manual_seed(0), 1300

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    def side(head: LMHead) -> Side:
        hidden = (3 * random(5, width)).to(dtype)
        peak, mass = tiles.masses(head, hidden, tile)
        return Side(head, hidden, torch.stack([peak, mass.log()]))

    tile = slice(0, width)
    for head in (LMHead(temperature=0.8), LMHead(None, random(width), 1.2, 4.0, 0.9, [7])):
        student, teacher = side(head), side(head)
        targets = head.logits(student.hidden).argmax(1).index_fill_(0, torch.tensor([0], device=device), 1)
        yield path.statistics(head, student.hidden, tile, targets)
        yield path.score_gradient(student, tile, targets, *random(3, 5))
        for beta in (0.0, 0.4, 1.0):
            yield path.divergence_sums(student, teacher, tile, beta)
            yield path.divergence_gradient(student, teacher, tile, beta, *random(2, 5))
