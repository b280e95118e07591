"""The work on one tile of logits, in torch. `tiles_triton` has the same five functions."""

import math

import torch
from torch import Tensor

from burnish.kernels.head import LMHead, Side


def masses(head: LMHead, hidden: Tensor, tile: slice) -> Tensor:
    """[2, positions]: the largest logit, and the sum of exponentials measured from it."""
    logits = head.logits(hidden, tile)
    peak = logits.amax(1)
    return torch.stack([peak, logits.sub_(peak[:, None]).exp_().sum(1)])


def statistics(head: LMHead, hidden: Tensor, tile: slice, targets: Tensor) -> Tensor:
    """[6, positions]: `masses`, that sum weighted by the exponents, the sum of the logits, the target's logit
    (0 in another tile) and whether the target is the tile's first largest."""
    logits = head.logits(hidden, tile)
    column, inside = _locate(targets, tile)
    picked, total, peak = torch.where(inside, logits.gather(1, column)[:, 0], 0), logits.sum(1), logits.amax(1)
    hit = inside & (picked == peak)
    if not logits.is_cpu:
        hit &= logits.argmax(1) == column[:, 0]
    elif len(rows := hit.nonzero()[:, 0]):  # a CPU's argmax is slow, and few rows need it
        hit[rows] = logits[rows].argmax(1) == column[rows, 0]
    mass = logits.sub_(peak[:, None]).exp()
    return torch.stack([peak, mass.sum(1), mass.mul_(logits).sum(1), total, picked, hit.float()])


def score_gradient(
    side: Side, tile: slice, targets: Tensor, entropy: Tensor, of_logprobs: Tensor, of_entropy: Tensor | None
) -> Tensor:
    """By the linear layer's output."""
    logprobs, slope = _logprobs(side, tile)
    factor = -of_logprobs[:, None]
    if of_entropy is not None:
        factor = factor - of_entropy[:, None] * (logprobs + entropy[:, None])
    column, inside = _locate(targets, tile)
    gradient = logprobs.exp_().mul_(factor).scatter_add_(1, column, (of_logprobs * inside)[:, None])
    side.head.ban(gradient, tile, 0)
    return gradient.mul_(slope) if torch.is_tensor(slope) or slope != 1 else gradient


def divergence_sums(student: Side, teacher: Side, tile: slice, beta: float) -> Tensor:
    """[3, positions]: the divergence, its derivatives by the student's log-probabilities, and its entropy."""
    own = _logprobs(student, tile)[0]
    share, derivative = _parts(own, _logprobs(teacher, tile)[0], beta)
    return torch.stack([share.sum(1), derivative.sum(1), -own.exp().mul_(own).sum(1)])


def divergence_gradient(
    student: Side, teacher: Side, tile: slice, beta: float, pull: Tensor, upstream: Tensor
) -> Tensor:
    """By the output of the student's linear layer. `pull` is the second of `divergence_sums`, over all tiles."""
    own, slope = _logprobs(student, tile)
    _, derivative = _parts(own, _logprobs(teacher, tile)[0], beta)
    return derivative.sub_(own.exp_().mul_(pull[:, None])).mul_(upstream[:, None] * slope)


def _locate(targets: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the tile, clamped, and whether it is really there."""
    offset = targets - tile.start
    column = offset.clamp(0, tile.stop - tile.start - 1)
    return column[:, None], column == offset


def _logprobs(side: Side, tile: slice) -> tuple[Tensor, Tensor | float]:
    """With the head's slope at them."""
    logits = side.head.logits(side.hidden, tile)
    slope = side.head.slope(logits)
    peak, rest = side.normaliser[:, :, None]
    return logits.sub_(peak).sub_(rest), slope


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
