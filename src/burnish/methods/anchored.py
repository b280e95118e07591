"""What DPO and KTO share: a reference whose log-probabilities are computed once a row."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from burnish.config.preference import ReferenceConfig
from burnish.data.preference import Pair, PairDataset
from burnish.methods.base import PolicyMethod
from burnish.models.batch import TokenBatch
from burnish.models.loading import ModelSource
from burnish.models.policy import Policy
from burnish.models.reference import Reference
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger, plural

logger = get_logger(__name__)


class AnchoredMethod(PolicyMethod[Pair]):
    def __init__(
        self, policy: Policy, args: ReferenceConfig, ref_model: ModelSource | None, rows: Sequence[Pair]
    ) -> None:
        super().__init__(policy)
        self.uses_dropout = not args.disable_dropout
        reference = Reference.of(policy, self.model, ref_model, copy=not args.precompute_ref_log_probs)
        self.reference: Reference | None = reference
        self._identity = {
            "reference": reference.fingerprint,
            "precompute_ref_log_probs": str(args.precompute_ref_log_probs),
        }
        # Rounding depends on a row's neighbours, so an exact resume needs the values themselves.
        self._known = rows.known if isinstance(rows, PairDataset) else np.zeros((0, 2, 2), np.float32)

    @abstractmethod
    def batches(self, rows: list[Pair]) -> list[TokenBatch]:
        """Micro-batches of the rows, made with `with_reference`."""

    def weighted(self, batch: TokenBatch, logprobs: Tensor) -> Tensor:
        """Each token's share of its sequence's log-probability."""
        return logprobs

    def compared(self, batch: TokenBatch, logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """From the policy's tokens: each sequence's log-probability, and its log-ratio to the reference."""
        parts = self._sums(batch, logprobs)
        return parts.sum(1), (parts - batch.extras["reference"]).sum(1)

    def _sums(self, batch: TokenBatch, logprobs: Tensor) -> Tensor:
        """An exact sum of whole numbers and a small rest, since a log-ratio is the difference of two large sums."""
        shares = self.weighted(batch, logprobs)
        whole = shares.detach().round()
        return torch.stack([batch.sum_by_sequence(whole), batch.sum_by_sequence(shares - whole)], dim=1)

    def with_reference(self, rows: list[Pair], sides: slice) -> list[tuple[slice, TokenBatch]]:
        """Micro-batches of some sequences of each row, with the column `reference`."""
        parts = self.model.local_micro_batches([row.sequences[sides] for row in rows])
        known = np.stack([row.reference[sides] for row in rows])
        if np.isnan(known).any():
            if (reference := self.reference) is None:
                raise InputError(
                    "precompute_ref_log_probs has freed the reference, so new rows cannot be scored. "
                    "Give them to the trainer as eval_dataset."
                )
            found = self.model.gather_values(parts, lambda batch: self._sums(batch, reference.logprobs(batch)))
            known = found.view(known.shape).numpy()
            for row, values in zip(rows, known, strict=True):
                row.reference[sides] = values
        for run, batch in parts:
            batch.extras["reference"] = torch.from_numpy(known[run]).flatten(0, 1).to(batch.input_ids.device)
        return parts

    def precompute(self, datasets: Iterable[Sequence[Pair]]) -> None:
        """Score every row, then let the reference go."""
        for rows in datasets:
            logger.info(f"Scoring {plural(len(rows), 'row')} with the reference.")
            for start in range(0, len(rows), self.batch_schedule.examples):
                self.batches(list(rows[start : start + self.batch_schedule.examples]))
        self.reference = None

    def other_weights(self) -> list[Tensor]:
        return [] if self.reference is None else self.reference.extra_weights()

    def state(self) -> dict[str, Tensor]:
        return {"reference_logprobs": torch.from_numpy(self._known)}

    def identity(self) -> dict[str, str]:
        return super().identity() | self._identity
