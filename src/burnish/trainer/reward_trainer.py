"""Reward modeling and its collator, at TRL's path."""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.config import RewardConfig
from burnish.trainer.padding import PaddingCollator
from burnish.trainers.collators import Features, Inputs, RewardCollator
from burnish.trainers.reward import RewardTrainer

__all__ = ["DataCollatorForPreference", "RewardConfig", "RewardTrainer"]


@dataclass
class DataCollatorForPreference(PaddingCollator):
    """Pads rows of `chosen_ids`, `rejected_ids` and an optional `margin`, with all chosen sequences first."""

    pad_token_id: int
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def torch_call(self, examples: Sequence[Features]) -> Inputs:
        """Return the rows as one batch of padded tensors."""
        return self._pad(self._rows(RewardCollator, examples))
