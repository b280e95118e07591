"""A model that gives one number for a sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.config.training import LanguageModelConfig
from burnish.data.sequence import TokenSequence
from burnish.distributed.sharding import ShardedModel
from burnish.models.batch import TokenBatch
from burnish.models.causal_lm import ModelWrapper
from burnish.models.hooks import HookPoint
from burnish.utils.errors import InputError


class RewardModel(ModelWrapper):
    """Gives what `AutoModelForSequenceClassification` does: a decoder's score at the last token that is not padding."""

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        pad_id: int | None,
        args: LanguageModelConfig | None = None,
        sharded: ShardedModel | None = None,
    ) -> None:
        if model.config.num_labels != 1:
            raise InputError(f"A reward model has one output, but this one has num_labels={model.config.num_labels}.")
        model.config.get_text_config().pad_token_id = self._pad_id = pad_id
        super().__init__(model, dtype, args, sharded)

    def _probe_head(self) -> HookPoint | None:
        self._is_decoder = hasattr(self.runner.base_model, "score")
        return self.hook_point if self._is_decoder else None

    @property
    def hook_point(self) -> HookPoint:
        return HookPoint(self.runner.base_model.score, "output")

    def trim_padding(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        """Up to the token at which the reward is read. Where the end token also pads, that is the one before."""
        if not self._is_decoder:
            return list(sequences)
        return [each[: np.flatnonzero(each.ids != self._pad_id).max(initial=0) + 1] for each in sequences]

    def read(self, batch: TokenBatch, *others: HookPoint) -> list[Tensor]:
        """One reward a sequence, then the values at the other taps."""
        if self._is_decoder:
            scores, *rest = self.runner.read(batch, [self.hook_point, *others])
            return [scores[[segment.stop - 1 for segment in batch.segments], 0].float(), *rest]
        rows = [segment.sequence(batch.input_ids) for segment in batch.segments]
        ids = pad_sequence(rows, batch_first=True, padding_value=self._pad_id or 0)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        logits = HookPoint(self.runner.base_model, "output", lambda output: output.logits)
        inputs = {"input_ids": ids, "attention_mask": mask}
        return [self.runner.call(self.runner.default_attention, [logits], inputs, ids.numel())[0][:, 0].float()]
