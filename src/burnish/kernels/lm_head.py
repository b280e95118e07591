"""Log-probabilities, entropies and divergences from a tiled LM head, as operators opaque to `torch.compile`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.kernels.head import Distribution, HeadGradient, LMHead, register_backward, row_chunks
from burnish.kernels.tiles import select_backend
from burnish.utils import InputError, Integers


class TokenScores(NamedTuple):
    """Five fp32 tensors of [positions], of which `logprobs`, `entropy` and `mean_logprob` are differentiable."""

    logprobs: Tensor
    entropy: Tensor
    correct: Tensor  # It is 1 where the target is the likeliest token.
    mean_logit: Tensor
    mean_logprob: Tensor  # over the vocabulary, for label smoothing


def divergence(hidden: Tensor, head: LMHead, teacher_hidden: Tensor, teacher: LMHead, beta: float) -> Sequence[Tensor]:
    """Return the divergence that `chunked_divergence` describes and the student's entropy, both [positions]."""
    teacher_arguments = teacher_hidden, teacher.weight, teacher.bias, teacher.scale, teacher.softcap
    values, stats = _divergences_with_buffer(hidden, *head.as_arguments(), *teacher_arguments, beta, head.weight_grad)
    return values, stats[1]


def score_tokens(hidden: Tensor, targets: Tensor, head: LMHead) -> TokenScores:
    """Score `targets` [positions] from `hidden` [positions, hidden size]."""
    logprobs, entropy, mean_logprob, stats = _scores_with_buffer(
        hidden, *head.as_arguments(), targets, head.weight_grad
    )
    return TokenScores(logprobs, entropy, correct=stats[1], mean_logit=stats[2], mean_logprob=mean_logprob)


def selective_log_softmax_and_entropy(
    logits: Tensor, index: Tensor, temperature: float = 1.0, *,
    bias: Tensor | None = None, logit_scale: float = 1.0, softcap: float | None = None, suppressed: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the log-probability of every `index` [...] under `logits` [..., vocabulary], and the entropy [...]."""
    arguments = _check_inputs(logits, None, bias, logit_scale, softcap, temperature, suppressed)
    return _logprobs_and_entropy(arguments, index, logits.shape[:-1])


def chunked_logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, index: Tensor, temperature: float = 1.0, *,
    bias: Tensor | None = None, logit_scale: float = 1.0, softcap: float | None = None, suppressed: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the log-probability of every `index` [...] and the entropy [...], without holding all logits.

    `hidden` is [..., hidden size] and `weight` is [vocabulary, hidden size].
    """
    arguments = _check_inputs(*_autocast(hidden, weight), bias, logit_scale, softcap, temperature, suppressed)
    return _logprobs_and_entropy(arguments, index, hidden.shape[:-1])


def _autocast(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Cast as autocast would, so that the backward pass, which runs without it, recomputes the same logits."""
    if not torch.is_autocast_enabled(hidden.device.type):
        return hidden, weight
    dtype = torch.get_autocast_dtype(hidden.device.type)
    return hidden.to(dtype), weight.to(dtype)


def _check_inputs(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Sequence[int],
) -> tuple[object, ...]:  # fmt: skip
    """Check a user's arguments, and return them as an operator takes them, with `hidden` as [positions, width]."""
    vocabulary = hidden.shape[-1] if weight is None else weight.shape[0]
    if weight is not None and (weight.shape[1:] != hidden.shape[-1:] or weight.dtype != hidden.dtype):
        raise InputError(f"weight must be [vocabulary, {hidden.shape[-1]}] in {hidden.dtype}, like the hidden states.")
    if bias is not None and bias.shape != (vocabulary,):
        raise InputError(f"bias must have one value for each of the {vocabulary} tokens.")
    if not (temperature > 0 and scale > 0 and (softcap is None or softcap > 0)):
        raise InputError("temperature, logit_scale and softcap must be positive.")
    for token in suppressed:
        if not 0 <= token < vocabulary:
            raise InputError(f"suppressed holds {token}, but tokens go from 0 to {vocabulary - 1}.")
    return hidden[None].flatten(0, -2), weight, bias, scale, softcap, temperature, list(suppressed)


def _logprobs_and_entropy(arguments: tuple[object, ...], index: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    if index.shape != shape or index.is_floating_point():
        raise InputError(f"index must hold whole numbers in the shape {list(shape)}.")
    logprobs, entropy, *_ = _scores(*arguments, index.flatten().long())
    return logprobs.view(shape), entropy.view(shape)


@torch.library.custom_op("burnish::scores", mutates_args=())
def _scores(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers, targets: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the differentiable scores, and [5, positions]: entropy, correct, mean logit and the log-sum-exp."""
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
    mean_logprob = output[3] - output[4] - output[5]
    return torch.where(is_token, output[0], torch.nan), output[1].clone(), mean_logprob, output[1:].clone()


def _score_gradients(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers, targets: Tensor,
    stats: Tensor, grad_logprobs: Tensor, grad_entropy: Tensor | None, grad_mean: Tensor | None,
    needs_weight_grad: bool, buffer: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    head = LMHead(weight, bias, scale, softcap, temperature, suppressed)
    backend = select_backend(hidden.device, hidden.dtype)
    gradients = HeadGradient(head, hidden, needs_weight_grad, buffer)
    for rows in row_chunks(hidden):
        model = Distribution(head, hidden[rows], logsumexp=stats[3:, rows])
        grads = [grad_logprobs[rows], *(None if grad is None else grad[rows] for grad in (grad_entropy, grad_mean))]
        row_targets, entropy = targets[rows], stats[0, rows]
        for tile in head.tiles(model.hidden):
            gradients.add(rows, tile, backend.score_gradient(model, tile, row_targets, entropy, *grads))
    return gradients.result()


_scores_with_buffer = register_backward(_scores, "burnish::scores_backward", _score_gradients, [(), (), (), (5,)])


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
    student = _check_inputs(*_autocast(hidden, weight), bias, logit_scale, softcap, temperature, suppressed)
    teacher_hidden, teacher_weight = _autocast(teacher_hidden.detach(), teacher_weight.detach())
    teacher_bias = None if teacher_bias is None else teacher_bias.detach()
    teacher = _check_inputs(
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


def _divergence_grads(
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


_divergences_with_buffer = register_backward(_divergences, "burnish::divergence_grads", _divergence_grads, [(), (6,)])
