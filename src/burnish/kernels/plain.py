"""What the kernels compute, written plainly and through autograd. Their checks and `burnish verify` compare with it."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.head import MIN_LOGIT, LMHead
from burnish.kernels.lm_head import TokenScores

Activation = Literal["silu", "gelu_tanh"]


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


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Return what `triton.layers.rms_norm` does."""
    return inputs * (inputs.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (offset + weight)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return what `triton.layers.rotate` does."""
    rotated, kept = states.tensor_split([cos.shape[-1]], dim=-1)
    first, second = rotated.chunk(2, dim=-1)
    return torch.cat([rotated * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None], kept], dim=-1)


def gated(gate: Tensor, up: Tensor, activation: Activation, weight: Tensor | None = None) -> Tensor:
    """Return what `triton.layers.gated` does."""
    product = (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up
    return product if weight is None else F.linear(product, weight)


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
