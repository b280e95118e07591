"""Log-probabilities of given tokens, as an operator that is opaque to `torch.compile`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.kernels.head import HeadGradient, LMHead, Side, register_backward, row_parts
from burnish.kernels.paths import path_for
from burnish.utils.errors import InputError
from burnish.utils.imports import Integers


class TokenScores(NamedTuple):
    """One fp32 value a position. `logprobs` and `entropy` are differentiable."""

    logprobs: Tensor
    entropy: Tensor
    correct: Tensor  # 1 where the target is the likeliest token
    mean_logit: Tensor


def score_tokens(hidden: Tensor, targets: Tensor, head: LMHead) -> TokenScores:
    """Score `targets` [positions] from `hidden` [positions, width]."""
    logprobs, entropy, others = _scores_with_buffer(hidden, *head.flat(), targets, head.weight_grad)
    return TokenScores(logprobs, entropy, others[1], others[2])


@torch.library.custom_op("burnish::scores", mutates_args=())
def scores(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers,
    targets: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Log-probabilities, entropies, and [5, positions]: the rest of `TokenScores`, then the normaliser."""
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
    return torch.where(is_token, found[0], torch.nan), found[1].clone(), found[1:].clone()


def _gradients(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Integers,
    targets: Tensor, others: Tensor, of_logprobs: Tensor, of_entropy: Tensor | None,
    needs_weight: bool, total: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    head, path = LMHead(weight, bias, scale, softcap, temperature, suppressed), path_for(hidden.device, hidden.dtype)
    gradients = HeadGradient(head, hidden, needs_weight, total)
    for rows in row_parts(hidden):
        side, upstream = Side(head, hidden[rows], others[3:, rows]), None if of_entropy is None else of_entropy[rows]
        known = targets[rows], others[0, rows], of_logprobs[rows], upstream
        for tile in head.tiles(side.hidden):
            gradients.add(rows, tile, path.score_gradient(side, tile, *known))
    return gradients.result()


@scores.register_fake
def _shapes(hidden: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty((*rows, hidden.shape[0]), dtype=torch.float32) for rows in ((), (), (5,)))


_scores_with_buffer = register_backward(scores, "burnish::scores_backward", _gradients)
