"""What the kernels compute, from all logits at once and through autograd: the reference for `burnish verify`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.head import IMPOSSIBLE, LMHead
from burnish.kernels.lm_head import TokenScores


def score_tokens(hidden: Tensor, targets: Tensor, head: LMHead) -> TokenScores:
    logits = _logits(hidden, head)
    logprobs, correct = logits.log_softmax(1), (logits.argmax(1) == targets).float()
    return TokenScores(logprobs.gather(1, targets[:, None])[:, 0], _entropy(logprobs), correct, logits.detach().mean(1))


def divergence(
    hidden: Tensor, head: LMHead, teacher_hidden: Tensor, teacher: LMHead, beta: float
) -> tuple[Tensor, Tensor]:
    own, taught = _logits(hidden, head).log_softmax(1), _logits(teacher_hidden, teacher).detach().log_softmax(1)
    if beta in (0, 1):
        total = _kl(own, taught) if beta else _kl(taught, own)
    else:
        mixture = (own + math.log1p(-beta)).logaddexp(taught + math.log(beta))
        total = beta * _kl(taught, mixture) + (1 - beta) * _kl(own, mixture)
    return total, _entropy(own.detach())


def _logits(hidden: Tensor, head: LMHead) -> Tensor:
    logits = head.scale * (hidden if head.weight is None else F.linear(hidden, head.weight, head.bias)).float()
    if head.softcap is not None:
        logits = head.softcap * (logits / head.softcap).tanh()
    suppressed = torch.tensor(head.suppressed, dtype=torch.long, device=hidden.device)
    return (logits / head.temperature).index_fill(1, suppressed, IMPOSSIBLE)


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(1)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)
