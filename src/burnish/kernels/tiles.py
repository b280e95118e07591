"""The five computations on one tile of logits in torch, and the choice between them and their kernels."""

import math
import sys
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from burnish.kernels.devices import checked_triton, has_triton
from burnish.kernels.head import Distribution, LMHead
from burnish.kernels.native import library


def softmax_sums(head: LMHead, hidden: Tensor, tile: slice) -> Tensor:
    """Return [2, positions]: the largest logit, and the sum of exp(logit - largest)."""
    logits = head.logits(hidden, tile)
    maximum = logits.amax(1)
    return torch.stack([maximum, logits.sub_(maximum[:, None]).exp_().sum(1)])


def statistics(head: LMHead, hidden: Tensor, tile: slice, targets: Tensor) -> Tensor:
    """Return [6, positions]: `softmax_sums`, the sum of x * exp(x) for x = logit - largest, the sum of the logits,
    the target's logit (0 if it is in another tile), and whether the target is the tile's argmax."""
    logits = head.logits(hidden, tile)
    column, is_inside = _target_columns(targets, tile)
    target_logit = torch.where(is_inside, logits.gather(1, column)[:, 0], 0)
    logit_sum, maximum = logits.sum(1), logits.amax(1)
    hit = is_inside & (target_logit == maximum)
    if not logits.is_cpu:
        hit &= logits.argmax(1) == column[:, 0]
    elif len(rows := hit.nonzero()[:, 0]):  # argmax is slow on a CPU, and few rows need it.
        hit[rows] = logits[rows].argmax(1) == column[rows, 0]
    exp = logits.sub_(maximum[:, None]).exp()
    return torch.stack([maximum, exp.sum(1), exp.mul_(logits).sum(1), logit_sum, target_logit, hit.float()])


def score_gradient(
    model: Distribution, tile: slice, targets: Tensor, entropy: Tensor,
    grad_logps: Tensor, grad_entropy: Tensor | None, grad_mean: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return the gradient of the linear layer's output, [positions, tile]."""
    logprobs, slope = _logprobs_and_slope(model, tile)
    factor = -(grad_logps if grad_mean is None else grad_logps + grad_mean)[:, None]
    if grad_entropy is not None:
        factor = factor - grad_entropy[:, None] * (logprobs + entropy[:, None])
    column, is_inside = _target_columns(targets, tile)
    gradient = logprobs.exp_().mul_(factor).scatter_add_(1, column, (grad_logps * is_inside)[:, None])
    if grad_mean is not None:
        gradient += grad_mean[:, None] / model.head.vocab_size(model.hidden)
    model.head.fill_suppressed(gradient, tile, 0)
    return gradient.mul_(slope) if torch.is_tensor(slope) or slope != 1 else gradient


def divergence_sums(student: Distribution, teacher: Distribution, tile: slice, beta: float) -> Tensor:
    """Return [3, positions]: the sums of both `_divergence_terms` over the tile, and of the student's entropy terms."""
    logprobs = _logprobs_and_slope(student, tile)[0]
    terms, derivative = _divergence_terms(logprobs, _logprobs_and_slope(teacher, tile)[0], beta)
    return torch.stack([terms.sum(1), derivative.sum(1), -logprobs.exp().mul_(logprobs).sum(1)])


def divergence_gradient(
    student: Distribution, teacher: Distribution, tile: slice, beta: float, derivative_sum: Tensor, grad_output: Tensor
) -> Tensor:
    """Return the gradient of the student's linear output, [positions, tile]. `derivative_sum` covers all tiles."""
    logprobs, slope = _logprobs_and_slope(student, tile)
    _, derivative = _divergence_terms(logprobs, _logprobs_and_slope(teacher, tile)[0], beta)
    return derivative.sub_(logprobs.exp_().mul_(derivative_sum[:, None])).mul_(grad_output[:, None] * slope)


def _target_columns(targets: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    """Return every target's column, clamped to the tile, and whether the target really lies in the tile."""
    offset = targets - tile.start
    column = offset.clamp(0, tile.stop - tile.start - 1)
    return column[:, None], column == offset


def _logprobs_and_slope(model: Distribution, tile: slice) -> tuple[Tensor, Tensor | float]:
    logits = model.head.logits(model.hidden, tile)
    slope = model.head.slope(logits)
    maximum, remainder = model.logsumexp[:, :, None]
    return logits.sub_(maximum).sub_(remainder), slope


def _divergence_terms(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Return every token's term of the divergence, and its derivative by the student's log-probability.

    The derivative omits a multiple of the student's probability, which the softmax would cancel.
    """
    if beta == 0:
        teacher_probs = teacher.exp()
        return teacher_probs * (teacher - student), teacher_probs.neg_()
    if beta == 1:
        terms = (student - teacher).mul_(student.exp())
        return terms, terms
    mixture = (student + math.log1p(-beta)).logaddexp(teacher + math.log(beta))
    student_terms = (student - mixture).mul_(student.exp()).mul_(1 - beta)
    return student_terms + (teacher - mixture).mul_(teacher.exp()).mul_(beta), student_terms


@cache
def select_backend(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """Return the module of Triton's kernels or of those in C, if they match torch on the device, and else this one."""
    torch_backend = sys.modules[__name__]
    if not has_triton(device):
        is_native = device.type == "cpu" and dtype in library.DTYPES
        native = import_module("burnish.kernels.native.head")
        works = is_native and library.passes("the output head", partial(_matches_torch, native, device, dtype))
        return native if works else torch_backend
    return checked_triton("head", device, partial(_matches_torch, device=device, dtype=dtype)) or torch_backend


def _matches_torch(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> bool:
    results = zip(_probe(backend, device, dtype), _probe(sys.modules[__name__], device, dtype), strict=True)
    for actual, expected in results:
        tolerance = max(4 * torch.finfo(actual.dtype).eps, 1e-4)
        if not ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all():
            return False
    return True


def _probe(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield the results of every branch of every kernel, on a tile with more than one block of columns."""
    generator = torch.Generator().manual_seed(0)
    tile = slice(0, 1300)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    def random_distribution(head: LMHead) -> Distribution:
        hidden = (3 * randn(5, tile.stop)).to(dtype)
        maximum, sum_exp = softmax_sums(head, hidden, tile)
        return Distribution(head, hidden, torch.stack([maximum, sum_exp.log()]))

    for head in (LMHead(temperature=0.8), LMHead(None, randn(tile.stop), 1.2, 4.0, 0.9, [7])):
        student, teacher = random_distribution(head), random_distribution(head)
        targets = head.logits(student.hidden).argmax(1).index_fill_(0, torch.tensor([0], device=device), 1)
        yield backend.statistics(head, student.hidden, tile, targets)
        yield backend.score_gradient(student, tile, targets, *randn(4, 5))
        for beta in (0.0, 0.4, 1.0):
            yield backend.divergence_sums(student, teacher, tile, beta)
            yield backend.divergence_gradient(student, teacher, tile, beta, *randn(2, 5))
