"""SFT and its collator, at TRL's path."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from burnish.config import SFTConfig
from burnish.data.sft import IGNORE_INDEX
from burnish.trainer.padding import PaddingCollator
from burnish.trainers.collators import Collator, Features, Inputs
from burnish.trainers.sft import SFTTrainer

__all__ = ["DataCollatorForLanguageModeling", "SFTConfig", "SFTTrainer"]


@dataclass
class DataCollatorForLanguageModeling(PaddingCollator):
    """Pads rows of `input_ids` and optional `labels`, or with `padding_free` joins them into one."""

    pad_token_id: int
    padding_free: bool = False
    return_position_ids: bool = False
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def torch_call(self, examples: Sequence[Features]) -> Inputs:
        """Return the rows as one batch of tensors."""
        inputs = self._rows(Collator, examples)
        if self.padding_free or self.return_position_ids:
            inputs["position_ids"] = [torch.arange(len(row)) for row in inputs["input_ids"]]
        if self.padding_free:
            inputs = {name: [torch.cat(rows)] for name, rows in inputs.items() if name != "attention_mask"}
            inputs["labels"][0][inputs["position_ids"][0] == 0] = IGNORE_INDEX  # No sequence predicts the next one.
        return self._pad(inputs)
