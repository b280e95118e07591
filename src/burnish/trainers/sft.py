from collections.abc import Iterable
from typing import Any

from burnish.config.sft import SFTConfig
from burnish.data.supervised import Formatter, SupervisedEncoder
from burnish.lm.loading import ModelSource, name_of
from burnish.lm.policy import Policy
from burnish.methods.sft import SFT
from burnish.trainers.base import Trainer


class SFTTrainer(Trainer):
    """Supervised fine-tuning on rows of `text`, `messages`, `prompt` with `completion`, or `input_ids`."""

    def __init__(
        self,
        model: ModelSource,
        args: SFTConfig | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Iterable[Any] | None = None,
        peft_config: Any = None,
        formatting_func: Formatter | None = None,
        **unsupported: Any,
    ) -> None:
        args = self._configure(SFTConfig, args, name_of(model), data_collator=data_collator, **unsupported)
        policy = Policy(model, processing_class, args)
        self._read(SupervisedEncoder(policy.processing_class, args, formatting_func), train_dataset, eval_dataset)
        policy.load(peft_config)
        self._start(SFT(policy, args), callbacks, policy)
