"""A model that gives one number for a sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.config.training import LanguageModelConfig
from burnish.core.errors import InputError
from burnish.core.tokens import TokenSequence
from burnish.lm.batch import TokenBatch
from burnish.lm.model import Backbone
from burnish.lm.taps import Tap
from burnish.parallel.spread import Spread


class RewardModel(Backbone):
    """Gives what `AutoModelForSequenceClassification` does: a decoder's score at the last token that is not padding."""

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        pad_id: int | None,
        args: LanguageModelConfig | None = None,
        spread: Spread | None = None,
    ) -> None:
        if model.config.num_labels != 1:
            raise InputError(f"A reward model has one output, but this one has num_labels={model.config.num_labels}.")
        model.config.get_text_config().pad_token_id = self._pad_id = pad_id
        super().__init__(model, dtype, args, spread)

    def _settle_head(self) -> Tap | None:
        self._is_decoder = hasattr(self.trunk.network, "score")
        return self.tap if self._is_decoder else None

    @property
    def tap(self) -> Tap:
        return Tap(self.trunk.network.score, "output")

    def trimmed(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        """Up to the token at which the reward is read. Where the end token also pads, that is the one before."""
        if not self._is_decoder:
            return list(sequences)
        return [each[: np.flatnonzero(each.ids != self._pad_id).max(initial=0) + 1] for each in sequences]

    def read(self, batch: TokenBatch, *others: Tap) -> list[Tensor]:
        """One reward a sequence, then the values at the other taps."""
        if self._is_decoder:
            scores, *rest = self.trunk.read(batch, [self.tap, *others])
            return [scores[[segment.stop - 1 for segment in batch.segments], 0].float(), *rest]
        rows = [segment.sequence(batch.tokens) for segment in batch.segments]
        ids = pad_sequence(rows, batch_first=True, padding_value=self._pad_id or 0)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        logits = Tap(self.trunk.network, "output", lambda output: output.logits)
        inputs = {"input_ids": ids, "attention_mask": mask}
        return [self.trunk.call(self.trunk.own_attention, [logits], inputs, ids.numel())[0][:, 0].float()]
