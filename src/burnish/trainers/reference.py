"""`ReferenceTrainer`, the base of DPO and KTO. On the packed path, the reference scores each example once."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor, nn

from burnish.config.preference import ReferenceConfig
from burnish.data.loading import LoadedDataset
from burnish.data.preference import Pair, PairDataset
from burnish.kernels.lm_head import TokenScores
from burnish.models import ModelSource, ProcessingClass, Reference, ReferenceModule, TokenBatch
from burnish.trainers import compat
from burnish.trainers.base import Callbacks, Dataset, Optimizers, scoped
from burnish.trainers.collators import Unpadded
from burnish.trainers.model_trainer import ComputeMetrics, DataCollator, ModelTrainer, TermsAndOutputs
from burnish.utils import InputError, logger, plural
from burnish.utils.terms import Round

BOTH_SIDES = slice(0, 2)
Config = TypeVar("Config", bound=ReferenceConfig)


class ReferenceTrainer(ModelTrainer[Config, Pair, TokenScores]):
    """Without `ref_model`, the reference is the initial policy. With a new LoRA adapter, that is the base model."""

    _unsupported_overrides = compat.TRAINER_METHODS + compat.PREFERENCE_METHODS
    ref_model: ReferenceModule | None
    beta = compat.setting("beta")

    def __init__(
        self, model: ModelSource, ref_model: ModelSource | None = None, args: Config | None = None,
        data_collator: DataCollator | None = None, train_dataset: Dataset = None, eval_dataset: Dataset = None,
        processing_class: ProcessingClass | None = None, compute_metrics: ComputeMetrics | None = None,
        callbacks: Callbacks = None, optimizers: Optimizers = (None, None), quantization_config: object = None,
        peft_config: PeftConfig | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        self._reference_source = ref_model
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, processing_class, compute_metrics, callbacks,
            optimizers, quantization_config=quantization_config, peft_config=peft_config, **kwargs,
        )  # fmt: skip

    @scoped
    def setup_training(self) -> None:
        super().setup_training()
        if not self.args.precompute_ref_log_probs:
            return
        size = self.batch_schedule.examples
        with self._weights.compute_precision():
            for examples in filter(None, [self.train_examples, *self.eval_examples.values()]):
                logger.info(f"Scoring {plural(len(examples), 'row')} with the reference.")
                for start in range(0, len(examples), size):
                    for sides in self._scored_sides():
                        self.batches_with_ref_logps(list(examples[start : start + size]), sides, None)
        self._reference = self.ref_model = self._components["ref_model"] = None

    def batches_with_ref_logps(self, examples: Sequence[Pair], sides: slice, round: Round | None) -> list[TokenBatch]:
        """Return micro-batches of `sequences[sides]` of the examples, with their `extras["ref_logps"]`.

        Those are [sequences, 2], a whole part and a remainder. Without a `round`, the batches are always packed.
        """
        groups = [example.sequences[sides] for example in examples]
        batches = self.make_micro_batches(groups, round) if round else self.model_wrapper.local_micro_batches(groups)
        if round and self._is_padded(round) and self._reference is not None:
            return batches  # An override may change the tokens, so `padded_terms` scores what it gets.
        ref_logps = np.stack([example.reference[sides] for example in examples])
        if np.isnan(ref_logps).any():
            score = self._require_reference().logprobs
            computed = self.model_wrapper.gather_values(batches, lambda batch: self._sum_logps(batch, score(batch)))
            ref_logps = computed.view(ref_logps.shape).numpy()
            for example, values in zip(examples, ref_logps, strict=True):
                example.reference[sides] = values
        for batch in batches:
            batch.extras["ref_logps"] = torch.from_numpy(ref_logps[batch.groups]).flatten(0, 1).to(self._policy.device)
        return batches

    def logps_and_logratios(self, batch: TokenBatch, logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """Return every sequence's log-probability and its log-ratio to the reference, from `logprobs` [targets]."""
        logps = self._sum_logps(batch, logprobs)
        return logps.sum(1), (logps - batch.extras["ref_logps"]).sum(1)

    def padded_terms(self, model: nn.Module, rows: Unpadded, **score_options: object) -> TermsAndOutputs:
        if "ref_logps" not in rows.batch.extras:
            logits = ReferenceModule(self._require_reference())(**rows.model_inputs | {"use_cache": False}).logits
            logprobs = self._scores_from_logits(rows, logits).logprobs
            rows.batch.extras["ref_logps"] = self._sum_logps(rows.batch, logprobs)
        return super().padded_terms(model, rows)

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        # Rounding depends on an example's neighbors in its micro-batch, so an exact resume needs the values themselves.
        assert isinstance(self.train_examples, PairDataset)
        return {"reference_logprobs": torch.from_numpy(self.train_examples.ref_logps)}

    def checkpoint_identity(self) -> dict[str, str]:
        return super().checkpoint_identity() | self._reference_identity

    def _scored_sides(self) -> list[slice]:
        """Return the parts of an example that go through the model together."""
        return [BOTH_SIDES]

    def _sum_logps(self, batch: TokenBatch, logprobs: Tensor) -> Tensor:
        """Sum by sequence into [sequences, 2]: whole numbers, whose sum is exact in fp32, and the small remainders.

        A log-ratio is the difference of two large sums, and would otherwise lose most of its digits.
        """
        whole = logprobs.detach().round()
        return torch.stack([batch.sum_by_sequence(whole), batch.sum_by_sequence(logprobs - whole)], dim=1)

    def _load_other_models(self) -> None:
        precomputes = self.args.precompute_ref_log_probs
        reference = Reference.of(self._policy, self.model_wrapper, self._reference_source, copy=not precomputes)
        self._reference, self.ref_model = reference, ReferenceModule(reference)
        self._reference_identity = {"reference": reference.fingerprint, "precompute_ref_log_probs": str(precomputes)}

    def _check_dataset(self, dataset: LoadedDataset) -> None:
        self._require_reference()
        super()._check_dataset(dataset)

    def _require_reference(self) -> Reference:
        if self._reference is None:
            problem = "precompute_ref_log_probs has freed the reference, so new rows cannot be scored."
            raise InputError(f"{problem} Give them to the trainer when you make it.")
        return self._reference
