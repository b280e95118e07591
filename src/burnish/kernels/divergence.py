"""The divergence between two models' next-token distributions, as an operator that is opaque to `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from burnish.kernels.head import HeadGradient, LMHead, Side, register_backward, row_parts
from burnish.kernels.paths import path_for
from burnish.utils.imports import Integers


def divergence(
    hidden: Tensor, head: LMHead, teacher_hidden: Tensor, teacher: LMHead, beta: float
) -> tuple[Tensor, Tensor]:
    """For each position the divergence, which is differentiable by the student, and the student's entropy.

    `beta` 0 is KL(teacher, student), 1 is KL(student, teacher), and between them lies the generalised JSD.
    """
    total, others = _divergences_with_buffer(
        hidden, *head.flat(), teacher_hidden, *teacher.flat()[:4], beta, head.weight_grad
    )
    return total, others[1]


@torch.library.custom_op("burnish::divergences", mutates_args=())
def divergences(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers,
    hidden_2: Tensor, weight_2: Tensor | None, bias_2: Tensor | None, scale_2: float, softcap_2: float | None,
    beta: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The divergences, and [6, positions]: the pull, the entropy and both normalisers. The teacher is the second."""
    head, path = LMHead(weight, bias, scale, softcap, temperature, suppressed), path_for(hidden.device, hidden.dtype)
    head_2 = LMHead(weight_2, bias_2, scale_2, softcap_2, temperature, suppressed)
    found = hidden.new_empty(7, len(hidden), dtype=torch.float32)
    for rows in row_parts(hidden):
        student, teacher = _normalised(path, head, hidden[rows]), _normalised(path, head_2, hidden_2[rows])
        sums = torch.stack([path.divergence_sums(student, teacher, tile, beta) for tile in head.tiles(hidden[rows])])
        found[:, rows] = torch.cat([sums.sum(0), student.normaliser, teacher.normaliser])
    return found[0].clone(), found[1:].clone()


def _normalised(path: Any, head: LMHead, hidden: Tensor) -> Side:
    peaks, masses = torch.stack([path.masses(head, hidden, tile) for tile in head.tiles(hidden)], dim=1)
    peak = peaks.amax(0)
    return Side(head, hidden, torch.stack([peak, (masses * (peaks - peak).exp()).sum(0).log()]))


def _gradients(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers,
    hidden_2: Tensor, weight_2: Tensor | None, bias_2: Tensor | None, scale_2: float, softcap_2: float | None,
    beta: float, others: Tensor, upstream: Tensor, needs_weight: bool, total: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    head, path = LMHead(weight, bias, scale, softcap, temperature, suppressed), path_for(hidden.device, hidden.dtype)
    head_2 = LMHead(weight_2, bias_2, scale_2, softcap_2, temperature, suppressed)
    gradients = HeadGradient(head, hidden, needs_weight, total)
    for rows in row_parts(hidden):
        sides = Side(head, hidden[rows], others[2:4, rows]), Side(head_2, hidden_2[rows], others[4:, rows])
        for tile in head.tiles(hidden[rows]):
            gradients.add(rows, tile, path.divergence_gradient(*sides, tile, beta, others[0, rows], upstream[rows]))
    return gradients.result()


@divergences.register_fake
def _shapes(hidden: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty((*rows, hidden.shape[0]), dtype=torch.float32) for rows in ((), (6,)))


_divergences_with_buffer = register_backward(divergences, "burnish::divergences_backward", _gradients)
