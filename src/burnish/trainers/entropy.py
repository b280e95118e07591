"""GRPO's entropy options: a bonus whose weight may follow a target, and training on the least certain tokens only."""

import math
from collections.abc import Sequence
from itertools import accumulate, compress, count

import numpy as np
import torch
from torch import Tensor

from burnish.config import GRPOConfig
from burnish.rollout.groups import CompletionGroup


class EntropyBonus:
    """The weight of the mean entropy in the objective. `use_adaptive_entropy` moves it as in Skywork-OR1."""

    def __init__(self, args: GRPOConfig) -> None:
        self._args = args
        # The adaptive coefficient and the last step's entropy. The first step has none yet, and so gets no bonus.
        self.state = torch.tensor([args.entropy_coef, math.inf], dtype=torch.float64, device="cpu")
        self._next_state = self.state.clone()

    @property
    def is_enabled(self) -> bool:
        """Whether the objective has an entropy bonus at any step."""
        return bool(self._args.entropy_coef or self._args.use_adaptive_entropy)

    @property
    def coef(self) -> float:
        """The present coefficient."""
        return self.state[0].item() if self._args.use_adaptive_entropy else self._args.entropy_coef

    @property
    def weight(self) -> float:
        """The coefficient, or 0 while the entropy is above its target."""
        args = self._args
        return 0.0 if args.use_adaptive_entropy and self.state[1] > args.entropy_target else self.coef

    def observe(self, entropy: float | None) -> float:
        """Return the coefficient that follows a step with this entropy. It holds once the step is committed."""
        args, self._next_state = self._args, self.state.clone()
        if entropy is None or not args.use_adaptive_entropy:
            return self.coef
        if entropy > args.entropy_target:
            coef = max(self.coef - args.entropy_coef_delta, args.entropy_coef_min)
        else:
            coef = min(self.coef + args.entropy_coef_delta, args.entropy_coef_max)
        self._next_state = self.state.new_tensor([coef, entropy])
        return coef

    def commit(self) -> None:
        """Take over what `observe` found last. A step that is repeated or skipped must not count."""
        self.state.copy_(self._next_state)


def first_with_same_prefix(groups: Sequence[CompletionGroup], indices: Sequence[int]) -> tuple[np.ndarray, list[int]]:
    """Lay the completions at `indices` end to end. Return the first token after each one's prefix, and their bounds.

    Tokens that follow the same text, such as the first of each completion, must get the very same entropy. Otherwise,
    rounding would decide which of them lie above a quantile, and so the micro-batches would.
    """
    size = len(groups[0].completions)
    by_prefix: dict[int, int] = {}
    firsts: list[int] = []
    bounds = [0]
    for index in indices:
        for sequence in groups[index // size].sequences(index % size):
            tokens = sequence.ids[:-1].tolist()
            prefixes = accumulate(tokens, lambda prefix, token: hash((prefix, token)), initial=index // size)
            firsts += map(by_prefix.setdefault, compress(prefixes, sequence.loss_mask), count(len(firsts)))
        bounds.append(len(firsts))
    return np.array(firsts, np.int64), bounds


def spread_over(mask: Tensor) -> Tensor:
    """Return weights whose mean over all tokens is the mean over those in `mask`."""
    return mask * (mask.numel() / mask.sum().clamp(min=1))
