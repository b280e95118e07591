"""DPO and its collator, at TRL's path."""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.config import DPOConfig
from burnish.trainer.padding import PaddingCollator
from burnish.trainers.collators import DPOCollator, Features, Inputs
from burnish.trainers.dpo import DPOTrainer
from burnish.utils import InputError

__all__ = ["DPOConfig", "DPOTrainer", "DataCollatorForPreference"]


@dataclass
class DataCollatorForPreference(PaddingCollator):
    """Pads rows of `prompt_ids`, `chosen_ids` and `rejected_ids`, with all chosen sequences first."""

    pad_token_id: int
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def torch_call(self, examples: Sequence[Features]) -> Inputs:
        """Return the rows as one batch of padded tensors."""
        parts = {"keep_start": slice(self.max_length), "keep_end": slice(-(self.max_length or 0), None)}
        if self.truncation_mode not in parts:
            raise InputError(f"truncation_mode must be 'keep_start' or 'keep_end', not {self.truncation_mode!r}.")
        return self._pad(self._rows(DPOCollator, examples, parts[self.truncation_mode]))
