"""Log-probabilities from hidden states, one tile of the vocabulary at a time.

No more than a tile of logits ever exists: the forward pass keeps a few statistics of each, and the
backward pass computes it again. Tiling the vocabulary, not the tokens, makes each part of the weight's
gradient one product that is written once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Logits in a tile: within a CPU's cache, and enough to fill an accelerator.
_CPU_TILE = 1 << 18
_ACCELERATOR_TILE = 1 << 27
_CPU_ROWS = 1024  # a tile has at least 512 columns, and large ones leave holes in the heap
_IMPOSSIBLE = -1e30  # finite, so that a probability of zero times its logit is zero


@dataclass(frozen=True)
class Head:
    """logits = softcap(scale * (hidden @ weight.T + bias)) / temperature

    Without a weight, the hidden states are taken to be logits already.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    suppressed: tuple[int, ...] = ()  # tokens that get no probability

    def width(self, hidden: Tensor) -> int:
        return hidden.shape[1] if self.weight is None else self.weight.shape[0]

    def tiles(self, hidden: Tensor) -> Iterator[slice]:
        budget = _CPU_TILE if hidden.device.type == "cpu" else _ACCELERATOR_TILE
        size, width = max(budget // max(len(hidden), 1) // 256, 2) * 256, self.width(hidden)
        return (slice(start, min(start + size, width)) for start in range(0, width, size))

    def logits(self, hidden: Tensor, tile: slice | None = None) -> Tensor:
        """A new fp32 tensor of logits. It is made in place, so autograd cannot follow it."""
        tile = tile or slice(0, self.width(hidden))
        if self.weight is None:
            logits = hidden[:, tile].to(torch.float32, copy=True)
        else:
            logits = (hidden @ self.weight[tile].T).float()
        if self.bias is not None:
            logits += self.bias[tile]
        if self.softcap is not None:
            logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        elif self.scale != self.temperature:
            logits *= self.scale / self.temperature
        if banned := [token - tile.start for token in self.suppressed if tile.start <= token < tile.stop]:
            logits[:, banned] = _IMPOSSIBLE
        return logits

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of the logits by the linear layer's output."""
        if self.softcap is None:
            return self.scale / self.temperature
        tanh = (logits * (self.temperature / self.softcap)).clamp_(min=-1)
        return tanh.square_().neg_().add_(1).mul_(self.scale / self.temperature)


class HeadGradient:
    """Collects the gradients of a head's inputs from those of its linear layer's output, tile by tile.

    If the weight has a `main_grad`, as in Megatron, its gradient is added there and never held whole.
    """

    def __init__(self, head: Head, hidden: Tensor, needs_weight: bool, needs_bias: bool) -> None:
        self._head, self._hidden = head, hidden
        self._of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        self._total = getattr(head.weight, "main_grad", None) if needs_weight else None
        is_returned = needs_weight and self._total is None
        self._of_weight = torch.empty_like(head.weight) if is_returned and head.weight is not None else None
        self._of_bias = torch.empty_like(head.bias) if needs_bias and head.bias is not None else None

    def add(self, tile: slice, gradient: Tensor) -> None:
        if self._of_bias is not None:
            self._of_bias[tile] = gradient.sum(0)
        weight = self._head.weight
        if weight is None:
            self._of_hidden[:, tile] = gradient
            return
        gradient = gradient.to(weight.dtype)
        _add_product(self._of_hidden, gradient, weight[tile])
        if self._total is not None:
            _add_product(self._total[tile], gradient.T, self._hidden)
        elif self._of_weight is not None:
            torch.mm(gradient.T, self._hidden, out=self._of_weight[tile])

    def result(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self._of_hidden.to(self._hidden.dtype), self._of_weight, self._of_bias


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


class TokenScores(NamedTuple):
    """One fp32 value a position. `logprobs` and `entropy` are differentiable."""

    logprobs: Tensor
    entropy: Tensor
    correct: Tensor  # 1 where the target is the likeliest token
    mean_logit: Tensor


def _locate(targets: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the tile, clamped, and whether it is really there."""
    offset = targets - tile.start
    column = offset.clamp(0, tile.stop - tile.start - 1)
    return column[:, None], column == offset


class _ScoreTokens(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, targets: Tensor, head: Head
    ) -> tuple[Tensor, ...]:
        picked = hidden.new_zeros(len(hidden), dtype=torch.float32)
        logit_sum = torch.zeros_like(picked)
        statistics = []
        for tile in head.tiles(hidden):
            logits = head.logits(hidden, tile)
            column, inside = _locate(targets, tile)
            picked = torch.where(inside, logits.gather(1, column)[:, 0], picked)
            logit_sum += logits.sum(1)
            peak, best = logits.max(1)
            mass = logits.sub_(peak[:, None]).exp()
            statistics.append((peak, mass.sum(1), mass.mul_(logits).sum(1), best + tile.start == targets))
        peaks, masses, moments, hits = (torch.stack(each) for each in zip(*statistics, strict=True))

        peak, best_tile = peaks.max(0)
        shifts = peaks - peak
        rescale = shifts.exp()
        mass = (masses * rescale).sum(0)
        entropy = mass.log() - ((moments + shifts * masses) * rescale).sum(0) / mass
        normaliser = peak + mass.log()
        correct, mean_logit = hits.gather(0, best_tile[None])[0].float(), logit_sum / head.width(hidden)

        ctx.head = head
        ctx.save_for_backward(hidden, weight, bias, targets, normaliser, entropy)
        ctx.mark_non_differentiable(correct, mean_logit)
        ctx.set_materialize_grads(False)
        return (picked - peak) - mass.log(), entropy, correct, mean_logit

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, _, _, targets, normaliser, entropy = ctx.saved_tensors  # reading the weights checks their version
        head: Head = ctx.head
        of_logprobs, of_entropy = upstream[:2]
        of_logprobs = torch.zeros_like(entropy) if of_logprobs is None else of_logprobs
        gradients = HeadGradient(head, hidden, *ctx.needs_input_grad[1:3])
        for tile in head.tiles(hidden):
            logits = head.logits(hidden, tile)
            slope = head.slope(logits)
            logprobs = logits.sub_(normaliser[:, None])
            factor = -of_logprobs[:, None]
            if of_entropy is not None:
                factor = factor - of_entropy[:, None] * (logprobs + entropy[:, None])
            gradient = logprobs.exp_().mul_(factor)
            column, inside = _locate(targets, tile)
            gradient.scatter_add_(1, column, (of_logprobs * inside)[:, None])
            gradients.add(tile, gradient.mul_(slope) if torch.is_tensor(slope) or slope != 1 else gradient)
        return *gradients.result(), None, None


def score_tokens(hidden: Tensor, targets: Tensor, head: Head) -> TokenScores:
    """Score `targets` [positions] from `hidden` [positions, width]."""
    size = _CPU_ROWS if hidden.is_cpu else max(len(hidden), 1)
    parts = zip(hidden.split(size), targets.split(size), strict=True)
    scores = [_ScoreTokens.apply(rows, head.weight, head.bias, wanted, head) for rows, wanted in parts]
    return TokenScores(*map(torch.cat, zip(*scores, strict=True)))
