"""The trainers whose methods need only a model and fixed rows."""

from collections.abc import Iterable
from functools import cache
from typing import Any, ClassVar

from burnish.config.preference import RewardConfig
from burnish.config.registry import MethodSpec
from burnish.config.sft import SFTConfig
from burnish.methods.reward import RewardModelling
from burnish.methods.sft import SFT
from burnish.models.loading import ModelSource, model_name
from burnish.models.policy import Policy, PolicySetup
from burnish.trainers.base import Trainer
from burnish.trainers.rehearsal import is_rehearsal


class OfflineTrainer(Trainer):
    _parts: ClassVar[tuple[Any, Any]]  # config, method
    _encoder_arguments: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        model: ModelSource,
        args: Any = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Iterable[Any] | None = None,
        peft_config: Any = None,
        **others: Any,
    ) -> None:
        config, kind = self._parts
        own = {name: others.pop(name) for name in self._encoder_arguments if name in others}
        args = self._configure(config, args, model_name(model), data_collator=data_collator, **others)
        setup = PolicySetup(model, processing_class, args)
        self._read(kind.preprocessor(setup.processing_class, args, **own), train_dataset, eval_dataset)
        policy = Policy(setup, peft_config, kind.task, meta=is_rehearsal())
        self._start(kind(policy, args), callbacks, policy)


class SFTTrainer(OfflineTrainer):
    """Supervised fine-tuning on rows of `text`, `messages`, `prompt` with `completion`, or `input_ids`.

    `formatting_func` turns any other row into text.
    """

    _parts, _encoder_arguments = (SFTConfig, SFT), ("formatting_func",)


class RewardTrainer(OfflineTrainer):
    """Trains a model that scores `chosen` above `rejected`."""

    _parts = (RewardConfig, RewardModelling)


@cache
def trainer_of(entry: MethodSpec) -> type[OfflineTrainer]:
    """For a method that is one file."""
    members = {
        "__doc__": entry.summary,
        "__module__": "burnish",
        "_parts": (entry.config, getattr(entry.module, entry.name)),
    }
    return type(f"{entry.name}Trainer", (OfflineTrainer,), members)
