"""The trainers that hold a model to a reference on fixed preferences."""

from collections.abc import Iterable
from typing import Any, ClassVar

from burnish.config.preference import DPOConfig, KTOConfig
from burnish.methods.dpo import DPO
from burnish.methods.kto import KTO
from burnish.models.loading import ModelSource, model_name
from burnish.models.policy import Policy, PolicySetup
from burnish.trainers.base import Trainer
from burnish.trainers.rehearsal import is_rehearsal


class _AnchoredTrainer(Trainer):
    _parts: ClassVar[tuple[Any, Any]]  # config, method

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
        config, kind = self._parts
        args = self._configure(config, args, model_name(model), data_collator=data_collator, **unsupported)
        setup = PolicySetup(model, processing_class, args)
        self._read(kind.preprocessor(setup.processing_class, args), train_dataset, eval_dataset)
        policy = Policy(setup, peft_config, meta=is_rehearsal())
        method = kind(policy, args, ref_model, self._rows)
        self._start(method, callbacks, policy)
        if args.precompute_ref_log_probs:
            with self._weights.computing():
                method.precompute(filter(None, [self._rows, *self._eval_sets.values()]))


class DPOTrainer(_AnchoredTrainer):
    """Direct preference optimization on rows of `chosen` and `rejected`, with or without a `prompt`."""

    _parts = (DPOConfig, DPO)


class KTOTrainer(_AnchoredTrainer):
    """Kahneman-Tversky optimization on rows of `prompt`, `completion` and `label`, or on pairs."""

    _parts = (KTOConfig, KTO)
