"""What the head's kernels compute, from full logits and through autograd. `burnish verify` compares with this."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.head import MIN_LOGIT, LMHead
from burnish.kernels.lm_head import TokenScores


def score_tokens(hidden: Tensor, targets: Tensor, head: LMHead) -> TokenScores:
    """Return what `lm_head.score_tokens` does."""
    logits = _logits(hidden, head)
    logprobs = logits.log_softmax(1)
    correct = (logits.argmax(1) == targets).float()
    of_targets = logprobs.gather(1, targets[:, None])[:, 0]
    return TokenScores(of_targets, _entropy(logprobs), correct, logits.detach().mean(1), logprobs.mean(1))


def divergence(hidden: Tensor, head: LMHead, teacher_hidden: Tensor, teacher: LMHead, beta: float) -> Sequence[Tensor]:
    """Return what `lm_head.divergence` does."""
    student, target = _logits(hidden, head).log_softmax(1), _logits(teacher_hidden, teacher).detach().log_softmax(1)
    if beta in (0, 1):
        values = _kl(student, target) if beta else _kl(target, student)
    else:
        mixture = (student + math.log1p(-beta)).logaddexp(target + math.log(beta))
        values = beta * _kl(target, mixture) + (1 - beta) * _kl(student, mixture)
    return values, _entropy(student.detach())


def _logits(hidden: Tensor, head: LMHead) -> Tensor:
    logits = head.scale * (hidden if head.weight is None else F.linear(hidden, head.weight, head.bias)).float()
    if head.softcap is not None:
        logits = head.softcap * (logits / head.softcap).tanh()
    suppressed = torch.tensor(head.suppressed, dtype=torch.long, device=hidden.device)
    return (logits / head.temperature).index_fill(1, suppressed, MIN_LOGIT)


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(1)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)
