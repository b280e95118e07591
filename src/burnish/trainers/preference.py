"""The trainers that learn from fixed preferences."""

from collections.abc import Iterable
from typing import Any, ClassVar

from transformers import AutoModelForSequenceClassification

from burnish.config.preference import DPOConfig, KTOConfig, RewardConfig
from burnish.data.preference import DPOEncoder, KTOEncoder, RewardEncoder
from burnish.lm.loading import ModelSource, name_of
from burnish.lm.policy import Policy
from burnish.methods.dpo import DPO
from burnish.methods.kto import KTO
from burnish.methods.reward import RewardModelling
from burnish.trainers.base import Trainer


class _AnchoredTrainer(Trainer):
    _parts: ClassVar[tuple[Any, Any, Any]]  # config, encoder, method

    def __init__(
        self,
        model: ModelSource,
        ref_model: ModelSource | None = None,
        args: Any = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Iterable[Any] | None = None,
        peft_config: Any = None,
        **unsupported: Any,
    ) -> None:
        config, encoder, kind = self._parts
        args = self._configure(config, args, name_of(model), data_collator=data_collator, **unsupported)
        policy = Policy(model, processing_class, args)
        self._read(encoder(policy.processing_class, args), train_dataset, eval_dataset)
        policy.load(peft_config)
        method = kind(policy, args, ref_model, self._rows)
        self._start(method, callbacks, policy)
        if args.precompute_ref_log_probs:
            with self._weights.computing():
                method.precompute(filter(None, [self._rows, *self._eval_sets.values()]))


class DPOTrainer(_AnchoredTrainer):
    """Direct preference optimization on rows of `chosen` and `rejected`, with or without a `prompt`."""

    _parts = (DPOConfig, DPOEncoder, DPO)


class KTOTrainer(_AnchoredTrainer):
    """Kahneman-Tversky optimization on rows of `prompt`, `completion` and `label`, or on pairs."""

    _parts = (KTOConfig, KTOEncoder, KTO)


class RewardTrainer(Trainer):
    """Trains a model that scores `chosen` above `rejected`."""

    def __init__(
        self,
        model: ModelSource,
        args: RewardConfig | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Iterable[Any] | None = None,
        peft_config: Any = None,
        **unsupported: Any,
    ) -> None:
        args = self._configure(RewardConfig, args, name_of(model), data_collator=data_collator, **unsupported)
        policy = Policy(model, processing_class, args)
        self._read(RewardEncoder(policy.tokenizer, args), train_dataset, eval_dataset)
        policy.load(peft_config, AutoModelForSequenceClassification, "SEQ_CLS", num_labels=1)
        self._start(RewardModelling(policy, args), callbacks, policy)
