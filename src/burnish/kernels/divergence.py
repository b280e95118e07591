"""The divergence between two models' next-token distributions, one tile of the vocabulary at a time."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from burnish.kernels.head import Head, HeadGradient


def _normaliser(head: Head, hidden: Tensor, tiles: list[slice]) -> Tensor:
    """The log-sum-exp as [2, positions, 1]: the largest logit and the rest, which added would lose digits."""
    statistics = []
    for tile in tiles:
        logits = head.logits(hidden, tile)
        peak = logits.amax(1, keepdim=True)
        statistics.append(torch.stack([peak, logits.sub_(peak).exp_().sum(1, keepdim=True)]))
    peaks, masses = torch.stack(statistics, dim=1)
    peak = peaks.amax(0)
    return torch.stack([peak, (masses * (peaks - peak).exp()).sum(0).log()])


def _parts(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """From log-probabilities: each token's share of the divergence, and the derivative by the student's.

    A multiple of the student's probability is left out of the derivative, as the softmax cancels it.
    """
    if beta == 0:
        target = teacher.exp()
        return target * (teacher - student), target.neg_()
    if beta == 1:
        share = (student - teacher).mul_(student.exp())
        return share, share
    mixture = (student + math.log1p(-beta)).logaddexp(teacher + math.log(beta))
    own = (student - mixture).mul_(student.exp()).mul_(1 - beta)
    return own + (teacher - mixture).mul_(teacher.exp()).mul_(beta), own


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        teacher_hidden: Tensor,
        heads: tuple[Head, Head],
        beta: float,
    ) -> tuple[Tensor, Tensor]:
        tiles, inputs = list(heads[0].tiles(hidden)), (hidden, teacher_hidden)
        normalisers = [_normaliser(head, each, tiles) for head, each in zip(heads, inputs, strict=True)]
        total, pull, entropy = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3))
        for _, _, student, teacher in _logprobs(heads, inputs, normalisers):
            share, derivative = _parts(student, teacher, beta)
            total += share.sum(1)
            pull += derivative.sum(1)
            entropy -= student.exp().mul_(student).sum(1)
        ctx.heads, ctx.beta = heads, beta
        ctx.save_for_backward(hidden, teacher_hidden, pull, *normalisers, weight, bias)
        ctx.mark_non_differentiable(entropy)
        return total, entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, teacher_hidden, pull, *normalisers, _, _ = ctx.saved_tensors
        gradients = HeadGradient(ctx.heads[0], hidden, *ctx.needs_input_grad[1:3])
        for tile, slope, student, teacher in _logprobs(ctx.heads, (hidden, teacher_hidden), normalisers):
            _, derivative = _parts(student, teacher, ctx.beta)
            gradients.add(tile, derivative.sub_(student.exp_().mul_(pull[:, None])).mul_(upstream[:, None] * slope))
        return *gradients.result(), None, None, None


def _logprobs(
    heads: tuple[Head, Head], inputs: tuple[Tensor, Tensor], normalisers: list[Tensor]
) -> Iterator[tuple[slice, Tensor | float, Tensor, Tensor]]:
    """Each tile, the slope of the student's head there, and both models' log-probabilities."""
    for tile in heads[0].tiles(inputs[0]):
        student, teacher = (head.logits(each, tile) for head, each in zip(heads, inputs, strict=True))
        slope = heads[0].slope(student)
        for logits, (peak, rest) in zip((student, teacher), normalisers, strict=True):
            logits.sub_(peak).sub_(rest)
        yield tile, slope, student, teacher


def divergence(hidden: Tensor, head: Head, teacher_hidden: Tensor, teacher: Head, beta: float) -> tuple[Tensor, Tensor]:
    """For each position the divergence, which is differentiable, and the student's entropy.

    `beta` 0 is KL(teacher, student), 1 is KL(student, teacher), and between them lies the generalised JSD.
    """
    return _Divergence.apply(hidden, head.weight, head.bias, teacher_hidden, (head, teacher), beta)
