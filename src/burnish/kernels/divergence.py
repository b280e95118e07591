"""The divergence between two models' next-token distributions, as an operator that is opaque to `torch.compile`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.kernels.head import (
    Distribution,
    HeadGradient,
    LMHead,
    autocast,
    check_inputs,
    register_backward,
    row_chunks,
)
from burnish.kernels.tiles import select_backend
from burnish.utils.errors import InputError
from burnish.utils.imports import Integers


def divergence(
    hidden: Tensor, head: LMHead, teacher_hidden: Tensor, teacher: LMHead, beta: float
) -> tuple[Tensor, Tensor]:
    """Return the divergence that `chunked_divergence` describes and the student's entropy, both [positions]."""
    teacher_arguments = teacher_hidden, teacher.weight, teacher.bias, teacher.scale, teacher.softcap
    values, stats = _divergences_with_buffer(hidden, *head.as_arguments(), *teacher_arguments, beta, head.weight_grad)
    return values, stats[1]


def chunked_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor,
    beta: float = 1.0, temperature: float = 1.0, *,
    bias: Tensor | None = None, logit_scale: float = 1.0, softcap: float | None = None,
    teacher_bias: Tensor | None = None, teacher_logit_scale: float = 1.0, teacher_softcap: float | None = None,
    suppressed: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    """Return KL(teacher, student) for `beta` 0, KL(student, teacher) for 1, and else the generalised JSD, as [...].

    Hidden states are [..., hidden size] and weights are [vocabulary, hidden size]. The teacher gets no gradient.
    """
    student = check_inputs(*autocast(hidden, weight), bias, logit_scale, softcap, temperature, suppressed)
    teacher_hidden, teacher_weight = autocast(teacher_hidden.detach(), teacher_weight.detach())
    teacher_bias = None if teacher_bias is None else teacher_bias.detach()
    teacher = check_inputs(
        teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap, temperature, suppressed
    )
    if hidden.shape[:-1] != teacher_hidden.shape[:-1] or weight.shape[0] != teacher_weight.shape[0]:
        raise InputError("The student and the teacher must have the same positions and the same vocabulary.")
    if not 0 <= beta <= 1:
        raise InputError(f"beta must lie between 0 and 1, not {beta}.")
    return _divergences(*student, *teacher[:5], beta)[0].view(hidden.shape[:-1])


@torch.library.custom_op("burnish::divergences", mutates_args=())
def _divergences(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers,
    teacher_hidden: Tensor, teacher_weight: Tensor | None, teacher_bias: Tensor | None,
    teacher_scale: float, teacher_softcap: float | None, beta: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the divergences and [6, positions]: the last two of `divergence_sums`, then both log-sum-exps."""
    head = LMHead(weight, bias, scale, softcap, temperature, suppressed)
    teacher_head = LMHead(teacher_weight, teacher_bias, teacher_scale, teacher_softcap, temperature, suppressed)
    backend = select_backend(hidden.device, hidden.dtype)

    def normalize(head: LMHead, hidden: Tensor) -> Distribution:
        maxima, sums_exp = torch.stack([backend.softmax_sums(head, hidden, tile) for tile in head.tiles(hidden)], dim=1)
        maximum = maxima.amax(0)
        return Distribution(head, hidden, torch.stack([maximum, (sums_exp * (maxima - maximum).exp()).sum(0).log()]))

    output = hidden.new_empty(7, len(hidden), dtype=torch.float32)
    for rows in row_chunks(hidden):
        student, teacher = normalize(head, hidden[rows]), normalize(teacher_head, teacher_hidden[rows])
        sums = torch.stack([backend.divergence_sums(student, teacher, tile, beta) for tile in head.tiles(hidden[rows])])
        output[:, rows] = torch.cat([sums.sum(0), student.logsumexp, teacher.logsumexp])
    return output[0].clone(), output[1:].clone()


@_divergences.register_fake
def _fake_divergences(hidden: Tensor, *rest: object) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty((*rows, hidden.shape[0]), dtype=torch.float32) for rows in ((), (6,)))


def _compute_gradients(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers,
    teacher_hidden: Tensor, teacher_weight: Tensor | None, teacher_bias: Tensor | None,
    teacher_scale: float, teacher_softcap: float | None, beta: float,
    stats: Tensor, grad_output: Tensor, needs_weight_grad: bool, buffer: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    head = LMHead(weight, bias, scale, softcap, temperature, suppressed)
    teacher_head = LMHead(teacher_weight, teacher_bias, teacher_scale, teacher_softcap, temperature, suppressed)
    backend = select_backend(hidden.device, hidden.dtype)
    gradients = HeadGradient(head, hidden, needs_weight_grad, buffer)
    for rows in row_chunks(hidden):
        student = Distribution(head, hidden[rows], stats[2:4, rows])
        teacher = Distribution(teacher_head, teacher_hidden[rows], stats[4:, rows])
        for tile in head.tiles(student.hidden):
            gradient = backend.divergence_gradient(student, teacher, tile, beta, stats[0, rows], grad_output[rows])
            gradients.add(rows, tile, gradient)
    return gradients.result()


_divergences_with_buffer = register_backward(_divergences, "burnish::divergences_backward", _compute_gradients)
