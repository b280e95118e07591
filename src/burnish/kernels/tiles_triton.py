"""The five functions of `tiles`, each as one product and one Triton program that reads it once."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from burnish.kernels import programs
from burnish.kernels.head import IMPOSSIBLE, LMHead, Side

_BLOCK = 1024


def masses(head: LMHead, hidden: Tensor, tile: slice) -> Tensor:
    return statistics(head, hidden, tile, hidden.new_zeros(len(hidden), dtype=torch.long))[:2]


def statistics(head: LMHead, hidden: Tensor, tile: slice, targets: Tensor) -> Tensor:
    out = hidden.new_empty(len(hidden), 6, dtype=torch.float32)
    return _launch(programs.statistics, out, tile, targets - tile.start, *_arguments(head, hidden, tile)).T


def score_gradient(
    side: Side, tile: slice, targets: Tensor, entropy: Tensor, of_logprobs: Tensor, of_entropy: Tensor | None
) -> Tensor:
    of_entropy = torch.zeros_like(entropy) if of_entropy is None else of_entropy
    values = torch.stack([*side.normaliser, entropy, of_logprobs, of_entropy])
    own = _arguments(side.head, side.hidden, tile)
    return _launch(programs.score_gradient, own[0].new_empty(own[0].shape), tile, targets - tile.start, values, *own)


def divergence_sums(student: Side, teacher: Side, tile: slice, beta: float) -> Tensor:
    out = student.hidden.new_empty(len(student.hidden), 3, dtype=torch.float32)
    return _divergence(out, student, teacher, tile, beta).T


def divergence_gradient(
    student: Side, teacher: Side, tile: slice, beta: float, pull: Tensor, upstream: Tensor
) -> Tensor:
    out = student.hidden.new_empty(len(student.hidden), tile.stop - tile.start)
    return _divergence(out, student, teacher, tile, beta, pull, upstream)


def _divergence(out: Tensor, student: Side, teacher: Side, tile: slice, beta: float, *backward: Tensor) -> Tensor:
    values = torch.stack([*student.normaliser, *teacher.normaliser, *backward])
    heads = [each for side in (student, teacher) for each in _arguments(side.head, side.hidden, tile)]
    kind = int(beta) if beta in (0, 1) else 2
    return _launch(programs.divergence, out, tile, float(beta), values, *heads, kind, bool(backward))


def _arguments(head: LMHead, hidden: Tensor, tile: slice) -> tuple[Any, ...]:
    product = head.product(hidden, tile)
    product = product if product.stride(1) == 1 else product.contiguous()
    shift = product.new_zeros(product.shape[1], dtype=torch.float32)
    if head.bias is not None:
        shift.copy_(head.bias[tile]).clamp_(min=IMPOSSIBLE)
    head.ban(shift, tile, -torch.inf)
    cap = head.softcap or 1.0
    return product, product.stride(0), shift, head.scale / cap, cap / head.temperature, head.softcap is not None


def _launch(program: Any, out: Tensor, tile: slice, *arguments: Any) -> Tensor:
    # Triton launches on the current device, wherever the tensors are.
    with nullcontext() if out.is_cpu else torch.get_device_module(out.device).device(out.device):
        program[(len(out),)](out, len(out), tile.stop - tile.start, *arguments, BLOCK=_BLOCK)
    return out
