"""GRPO's entropy options: a bonus whose weight may follow a target, and training on the least certain tokens only."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from burnish.config import GRPOConfig
from burnish.rollout.rewards import CompletionGroup


class EntropyBonus:
    """The weight of the mean entropy in the objective. `use_adaptive_entropy` moves it as in Skywork-OR1."""

    def __init__(self, args: GRPOConfig) -> None:
        self._args = args
        # The adaptive coefficient and the last step's entropy. The first step has none yet, and so gets no bonus.
        self.state = torch.tensor([args.entropy_coef, math.inf], dtype=torch.float64, device="cpu")
        self._next_state = self.state.clone()

    @property
    def is_enabled(self) -> bool:
        return bool(self._args.entropy_coef or self._args.use_adaptive_entropy)

    @property
    def coef(self) -> float:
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


def equalize_shared_prefixes(groups: Sequence[CompletionGroup], entropies: Mapping[int, NDArray[np.float32]]) -> Tensor:
    """Concatenate the entropies [tokens] of some completions, which come by their index in the round.

    Tokens that follow the same text, such as the first of each completion, get the very same value. Otherwise, rounding
    would decide which of them lie above a quantile, and so the micro-batches would.
    """
    size = len(groups[0].completions)
    by_prefix: dict[int, float] = {}
    values: list[float] = []
    for index, row in entropies.items():
        ids = groups[index // size].completions[index % size].ids[:-1].tolist()
        prefixes = accumulate(ids, lambda prefix, token: hash((prefix, token)), initial=index // size)
        values += map(by_prefix.setdefault, prefixes, row.tolist())
    return torch.tensor(values, device="cpu")


def spread_over(mask: Tensor) -> Tensor:
    """Return weights whose mean over all tokens is the mean over those in `mask`."""
    return mask * (mask.numel() / mask.sum().clamp(min=1))
