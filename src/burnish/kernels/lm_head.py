"""Log-probabilities and entropies from a tiled LM head, as an operator that is opaque to `torch.compile`."""

from collections.abc import Sequence
from typing import NamedTuple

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


class TokenScores(NamedTuple):
    """Four fp32 tensors of [positions], of which `logprobs` and `entropy` are differentiable."""

    logprobs: Tensor
    entropy: Tensor
    correct: Tensor  # It is 1 where the target is the likeliest token.
    mean_logit: Tensor


def score_tokens(hidden: Tensor, targets: Tensor, head: LMHead) -> TokenScores:
    """Score `targets` [positions] from `hidden` [positions, hidden size]."""
    logprobs, entropy, stats = _scores_with_buffer(hidden, *head.as_arguments(), targets, head.weight_grad)
    return TokenScores(logprobs, entropy, correct=stats[1], mean_logit=stats[2])


def selective_log_softmax_and_entropy(
    logits: Tensor, index: Tensor, temperature: float = 1.0, *,
    bias: Tensor | None = None, logit_scale: float = 1.0, softcap: float | None = None, suppressed: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the log-probability of every `index` [...] under `logits` [..., vocabulary], and the entropy [...]."""
    arguments = check_inputs(logits, None, bias, logit_scale, softcap, temperature, suppressed)
    return _logprobs_and_entropy(arguments, index, logits.shape[:-1])


def chunked_logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, index: Tensor, temperature: float = 1.0, *,
    bias: Tensor | None = None, logit_scale: float = 1.0, softcap: float | None = None, suppressed: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the log-probability of every `index` [...] and the entropy [...], without holding all logits.

    `hidden` is [..., hidden size] and `weight` is [vocabulary, hidden size].
    """
    arguments = check_inputs(*autocast(hidden, weight), bias, logit_scale, softcap, temperature, suppressed)
    return _logprobs_and_entropy(arguments, index, hidden.shape[:-1])


def _logprobs_and_entropy(arguments: tuple[object, ...], index: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    if index.shape != shape or index.is_floating_point():
        raise InputError(f"index must hold whole numbers in the shape {list(shape)}.")
    logprobs, entropy, _ = _scores(*arguments, index.flatten().long())
    return logprobs.view(shape), entropy.view(shape)


@torch.library.custom_op("burnish::scores", mutates_args=())
def _scores(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers, targets: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return log-probabilities, entropies and [5, positions]: entropy, correct, mean logit and the log-sum-exp."""
    head = LMHead(weight, bias, scale, softcap, temperature, suppressed)
    backend = select_backend(hidden.device, hidden.dtype)
    width = head.vocab_size(hidden)
    is_token = (targets >= 0) & (targets < width)
    if targets.is_cpu and not is_token.all():  # An accelerator gives NaN instead, because a check would wait for it.
        raise InputError(f"An index is {targets[~is_token][0]}, but tokens go from 0 to {width - 1}.")
    output = hidden.new_empty(6, len(hidden), dtype=torch.float32)
    for rows in row_chunks(hidden):
        by_tile = [backend.statistics(head, hidden[rows], tile, targets[rows]) for tile in head.tiles(hidden[rows])]
        maxima, sums_exp, moments, logit_sums, target_logits, hits = torch.stack(by_tile, dim=1)
        maximum, best_tile = maxima.max(0)
        shifts = maxima - maximum
        sum_exp = (sums_exp * shifts.exp()).sum(0)
        entropy = sum_exp.log() - ((moments + shifts * sums_exp) * shifts.exp()).sum(0) / sum_exp
        logprobs = (target_logits.sum(0) - maximum) - sum_exp.log()
        correct = hits.gather(0, best_tile[None])[0]
        output[:, rows] = torch.stack([logprobs, entropy, correct, logit_sums.sum(0) / width, maximum, sum_exp.log()])
    return torch.where(is_token, output[0], torch.nan), output[1].clone(), output[1:].clone()


@_scores.register_fake
def _fake_scores(hidden: Tensor, *rest: object) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty((*rows, hidden.shape[0]), dtype=torch.float32) for rows in ((), (), (5,)))


def _compute_gradients(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers, targets: Tensor,
    stats: Tensor, grad_logprobs: Tensor, grad_entropy: Tensor | None, needs_weight_grad: bool, buffer: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    head = LMHead(weight, bias, scale, softcap, temperature, suppressed)
    backend = select_backend(hidden.device, hidden.dtype)
    gradients = HeadGradient(head, hidden, needs_weight_grad, buffer)
    for rows in row_chunks(hidden):
        model = Distribution(head, hidden[rows], logsumexp=stats[3:, rows])
        grads = grad_logprobs[rows], None if grad_entropy is None else grad_entropy[rows]
        row_targets, entropy = targets[rows], stats[0, rows]
        for tile in head.tiles(model.hidden):
            gradients.add(rows, tile, backend.score_gradient(model, tile, row_targets, entropy, *grads))
    return gradients.result()


_scores_with_buffer = register_backward(_scores, "burnish::scores_backward", _compute_gradients)
