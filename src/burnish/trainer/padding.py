"""The base of TRL's public collators. They pad rows as `trainer.data_collator` does, with a few more options."""

from collections.abc import Sequence

from transformers.data.data_collator import DataCollatorMixin

from burnish.data.sft import IGNORE_INDEX
from burnish.trainer.utils import pad
from burnish.trainers.collators import Collator, Features, Inputs
from burnish.trainers.features import DefaultCollator


class PaddingCollator(DataCollatorMixin):
    """The base of the collators that scripts import from TRL's paths."""

    pad_token_id: int
    pad_to_multiple_of: int | None

    def _rows(self, collator: type[Collator], examples: Sequence[Features], kept: slice = slice(None)) -> Inputs:
        """Return the collator's columns, those of tokens as lists of the `kept` part of each unpadded row."""
        inputs = DefaultCollator(collator(self.pad_token_id, None, collator is not Collator))(examples)
        lengths = inputs["attention_mask"].sum(1).tolist()
        for name in [name for name, values in inputs.items() if values.ndim == 2]:
            inputs[name] = [row[:length][kept] for row, length in zip(inputs[name], lengths, strict=True)]
        return inputs

    def _pad(self, inputs: Inputs) -> Inputs:
        blanks, multiple = {"input_ids": self.pad_token_id, "labels": IGNORE_INDEX}, self.pad_to_multiple_of
        lists = {name: rows for name, rows in inputs.items() if isinstance(rows, list)}
        return inputs | {name: pad(rows, blanks.get(name, 0), "right", multiple) for name, rows in lists.items()}
