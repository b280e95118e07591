"""`ReferenceTrainer`, the base of DPO and KTO. On the packed path, the reference scores each example once."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, TypeVar

import numpy as np
import torch
from peft import PeftConfig, PeftModel
from torch import Tensor, nn

from burnish.config.preference import ReferenceConfig
from burnish.data.loading import LoadedDataset
from burnish.data.preference import Pair, PairDataset
from burnish.data.tokenization import ProcessingClass
from burnish.kernels.lm_head import TokenScores
from burnish.models import ModelSource, Reference, ReferenceModule, TokenBatch
from burnish.trainers import compat
from burnish.trainers.answers import AnswersMixin
from burnish.trainers.base import Callbacks, Dataset, Optimizers
from burnish.trainers.collators import Unpadded
from burnish.trainers.model_trainer import FULL_LOGITS, ComputeMetrics, DataCollator, TermsAndOutputs
from burnish.trainers.scope import scoped
from burnish.trainers.sync import SyncingTrainer
from burnish.utils import InputError, logger, plural
from burnish.utils.terms import Round
from burnish.utils.transfers import HostCopy, to_device

BOTH_SIDES = slice(0, 2)
Config = TypeVar("Config", bound=ReferenceConfig)


class ReferenceTrainer(SyncingTrainer[Config, Pair, TokenScores], AnswersMixin[Config, Pair, TokenScores]):
    """The base of DPO and KTO, which compare the policy with a reference model.

    Without `ref_model`, the reference is the initial policy. With a new LoRA adapter, that is the base model.
    """

    _unsupported_overrides = compat.TRAINER_METHODS + compat.PREFERENCE_METHODS
    ref_model: ReferenceModule | None
    beta = compat.setting("beta")
    _has_stepped = False

    def __init__(
        self, model: ModelSource, ref_model: ModelSource | None = None, args: Config | None = None,
        data_collator: DataCollator | None = None, train_dataset: Dataset = None, eval_dataset: Dataset = None,
        processing_class: ProcessingClass | None = None, compute_metrics: ComputeMetrics | None = None,
        callbacks: Callbacks = None, optimizers: Optimizers = (None, None), quantization_config: object = None,
        peft_config: PeftConfig | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        self._reference_source = ref_model
        self._unstored: dict[tuple[int, int], tuple[Sequence[Pair], HostCopy]] = {}  # the last scores of each `sides`
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, processing_class, compute_metrics, callbacks,
            optimizers, quantization_config=quantization_config, peft_config=peft_config, **kwargs,
        )  # fmt: skip

    @scoped
    def setup_training(self) -> None:
        super().setup_training()
        if not self.args.precompute_ref_log_probs:
            return
        self._precompute([self.train_examples, *self.eval_examples.values()])
        if self._reference is None:
            self.ref_model = self._components["ref_model"] = None

    def _precompute(self, datasets: Sequence[Sequence[Pair]]) -> None:
        """Score all rows, and then free the reference, unless it is an adapter's or the user holds it anyway."""
        if self._reference is None and not (self._is_own_reference and (self._has_stepped or self.state.global_step)):
            self._reference = Reference.of(self._policy, self.model_wrapper, self._reference_source, copy=False)
        self._require_reference()
        size = self.batch_schedule.examples
        try:
            with self._weights.compute_precision():
                for examples in filter(None, datasets):
                    logger.info(f"Scoring {plural(len(examples), 'row')} with the reference.")
                    for start, sides in product(range(0, len(examples), size), self._scored_sides()):
                        self.batches_with_ref_logps(list(examples[start : start + size]), sides, None)
                        self._store_ref_logps(sides)
        finally:
            is_given = isinstance(self._reference_source, nn.Module)
            if not (isinstance(self.model, PeftModel) if self._is_own_reference else is_given):
                self._reference = None

    def batches_with_ref_logps(self, examples: Sequence[Pair], sides: slice, round: Round | None) -> list[TokenBatch]:
        """Return micro-batches of `sequences[sides]` of the examples, with their `extras["ref_logps"]`.

        Those are [sequences, 2], a whole part and a remainder. Without a `round`, the batches are always packed.
        """
        groups = [example.sequences[sides] for example in examples]
        batches = self.make_micro_batches(groups, round) if round else self.model_wrapper.local_micro_batches(groups)
        if round and self._is_padded(round) and not self._is_precomputed:
            return batches  # An override may change the tokens, so `padded_terms` scores what it gets.
        self._store_ref_logps(sides)
        stored = np.stack([example.reference[sides] for example in examples])
        if np.isnan(stored).any() or self._average is not None:  # A synced reference may have moved.
            score = self._require_reference().logprobs
            ref_logps = self._gather(batches, lambda batch: self._sum_logps(batch, score(batch)), stored.shape)
            self._unstored[sides.start, sides.stop] = examples, HostCopy(ref_logps)
        else:
            ref_logps = to_device(stored, self._policy.device)
        for batch in batches:
            batch.extras["ref_logps"] = ref_logps[batch.groups].flatten(0, 1)
        return batches

    def _store_ref_logps(self, sides: slice) -> None:
        """Keep the last step's scores with its examples. That step did not wait for them to reach the host."""
        if (unstored := self._unstored.pop((sides.start, sides.stop), None)) is not None:
            examples, copy = unstored
            for example, values in zip(examples, copy.read().numpy(), strict=True):
                example.reference[sides] = values

    def _gather(
        self, batches: Sequence[TokenBatch], compute: Callable[[TokenBatch], Tensor], shape: Sequence[int]
    ) -> Tensor:
        """Return `compute` of all ranks' micro-batches on the device, in a `shape` that begins with the examples."""
        gathered = torch.zeros(shape, dtype=torch.float32, device=self._policy.device)
        for batch in batches:
            values = compute(batch)
            if not batch.is_dummy:
                gathered[batch.groups] = values.reshape(-1, *shape[1:])
        return self.model_wrapper.mesh.data.all_sum(gathered)

    def logps_and_logratios(self, batch: TokenBatch, logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """Return every sequence's log-probability and its log-ratio to the reference, from `logprobs` [targets]."""
        logps = self._sum_logps(batch, logprobs)
        return logps.sum(1), (logps - batch.extras["ref_logps"]).sum(1)

    def padded_terms(self, model: nn.Module, rows: Unpadded, **score_options: object) -> TermsAndOutputs:
        if "ref_logps" not in rows.batch.extras:
            logits = ReferenceModule(self._require_reference())(**rows.model_inputs | {"use_cache": False}).logits
            logprobs = self.model_wrapper.score_hidden(rows.batch, rows.at_targets(logits), **FULL_LOGITS).logprobs
            rows.batch.extras["ref_logps"] = self._sum_logps(rows.batch, logprobs)
        return super().padded_terms(model, rows)

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        # Rounding depends on an example's neighbors in its micro-batch, so an exact resume needs the values themselves.
        if self._stream is not None:  # It scores each example at its step.
            return {}
        assert isinstance(self.train_examples, PairDataset)
        for sides in self._scored_sides():
            self._store_ref_logps(sides)
        return {"reference_logprobs": torch.from_numpy(self.train_examples.ref_logps)}

    def checkpoint_identity(self) -> dict[str, str]:
        return super().checkpoint_identity() | self._reference_identity

    @property
    def _reads_lazily(self) -> bool:
        return super()._reads_lazily and not self.args.precompute_ref_log_probs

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
        self._is_precomputed = precomputes = self.args.precompute_ref_log_probs
        copies = not precomputes or isinstance(self.model, PeftModel)  # An adapter is small.
        reference = Reference.of(self._policy, self.model_wrapper, self._reference_source, copies)
        self._is_own_reference = reference.is_policy
        self._reference, self.ref_model = reference, ReferenceModule(reference)
        self._reference_identity = {"reference": reference.fingerprint, "precompute_ref_log_probs": str(precomputes)}

    def _check_dataset(self, dataset: LoadedDataset) -> None:
        super()._check_dataset(dataset)
        if self._is_set_up and self._is_precomputed:
            self._precompute([dataset.items])

    def after_optimizer_step(self) -> None:
        self._has_stepped = True
        super().after_optimizer_step()

    def _require_reference(self) -> Reference:
        if self._reference is None:
            problem = "precompute_ref_log_probs has freed the reference, so new rows cannot be scored."
            raise InputError(f"{problem} Give them to the trainer before it trains, or pass a ref_model.")
        return self._reference
