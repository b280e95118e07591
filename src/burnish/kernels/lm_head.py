"""Log-probabilities of given tokens, as an operator that is opaque to `torch.compile`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.kernels.head import HeadGradient, LMHead, Side, for_autograd, gradient_shapes, row_parts
from burnish.kernels.paths import path_for
from burnish.utils.errors import InputError
from burnish.utils.imports import Integers
from burnish.utils.modules import total_of


class TokenScores(NamedTuple):
    """One fp32 value a position. `logprobs` and `entropy` are differentiable."""

    logprobs: Tensor
    entropy: Tensor
    correct: Tensor  # 1 where the target is the likeliest token
    mean_logit: Tensor


def score_tokens(hidden: Tensor, targets: Tensor, head: LMHead) -> TokenScores:
    """Score `targets` [positions] from `hidden` [positions, width]."""
    logprobs, entropy, others = scores(hidden, *head.flat(), targets)
    return TokenScores(logprobs, entropy, others[0], others[1])


@torch.library.custom_op("burnish::scores", mutates_args=())
def scores(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers,
    targets: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Log-probabilities, entropies, and [4, positions]: the rest of `TokenScores`, then the normaliser."""
    head, path = LMHead(weight, bias, scale, softcap, temperature, suppressed), path_for(hidden.device, hidden.dtype)
    width = head.width(hidden)
    is_token = (targets >= 0) & (targets < width)
    if targets.is_cpu and not is_token.all():  # an accelerator is not waited for, and gives NaN
        raise InputError(f"An index is {targets[~is_token][0]}, but tokens go from 0 to {width - 1}.")
    found = hidden.new_empty(6, len(hidden), dtype=torch.float32)
    for rows in row_parts(hidden):
        by_tile = [path.statistics(head, hidden[rows], tile, targets[rows]) for tile in head.tiles(hidden[rows])]
        peaks, masses, moments, totals, picks, hits = torch.stack(by_tile, dim=1)
        peak, best_tile = peaks.max(0)
        shifts = peaks - peak
        mass = (masses * shifts.exp()).sum(0)
        entropy = mass.log() - ((moments + shifts * masses) * shifts.exp()).sum(0) / mass
        logprobs, correct = (picks.sum(0) - peak) - mass.log(), hits.gather(0, best_tile[None])[0]
        found[:, rows] = torch.stack([logprobs, entropy, correct, totals.sum(0) / width, peak, mass.log()])
    return torch.where(is_token, found[0], torch.nan), found[1].clone(), found[2:].clone()


def _gradients(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers,
    targets: Tensor, entropy: Tensor, others: Tensor, of_logprobs: Tensor, of_entropy: Tensor | None,
    needs_weight: bool, total: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    head, path = LMHead(weight, bias, scale, softcap, temperature, suppressed), path_for(hidden.device, hidden.dtype)
    gradients = HeadGradient(head, hidden, needs_weight, total)
    for rows in row_parts(hidden):
        side, upstream = Side(head, hidden[rows], others[2:, rows]), None if of_entropy is None else of_entropy[rows]
        known = targets[rows], entropy[rows], of_logprobs[rows], upstream
        for tile in head.tiles(side.hidden):
            gradients.add(rows, tile, path.score_gradient(side, tile, *known))
    return gradients.result()


_gradients_operator = torch.library.custom_op("burnish::scores_backward", _gradients, mutates_args=())
_gradients_operator.register_fake(lambda *inputs: gradient_shapes(inputs[0], inputs[1], inputs[2], inputs[-2]))


@scores.register_fake
def _shapes(hidden: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty((*rows, hidden.shape[0]), dtype=torch.float32) for rows in ((), (), (4,)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    hidden, weight, bias, *ctx.options, targets = inputs
    ctx.total = total_of(weight)
    ctx.save_for_backward(hidden, weight, bias, targets, *output[1:])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, targets, entropy, others = ctx.saved_tensors
    upstream = torch.zeros_like(entropy) if of_logprobs is None else of_logprobs, of_entropy
    run: Any = _gradients_operator if ctx.total is None else _gradients  # an operator may not write to its input
    inputs = hidden, weight, bias, *ctx.options, targets, entropy, others
    return for_autograd(ctx, run(*inputs, *upstream, ctx.needs_input_grad[1], ctx.total))


scores.register_autograd(_backward, setup_context=_remember)
