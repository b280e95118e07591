"""The training methods by command name. An entry here exports a method's config and trainer, and adds its command."""

import re
from typing import NamedTuple

from burnish import config
from burnish.config.language_model import LanguageModelConfig
from burnish.config.script import ReferenceArguments, RewardArguments, ToolArguments
from burnish.config.settings import Settings


class MethodSpec(NamedTuple):
    """What the command needs to know about a training method."""

    name: str  # "DPO" stands for DPOConfig and DPOTrainer.
    summary: str
    flags: tuple[type[Settings], ...] = ()  # The groups of flags that become arguments of the trainer.

    @property
    def config(self) -> type[LanguageModelConfig]:
        """Return the config class."""
        return getattr(config, f"{self.name}Config")

    @property
    def module(self) -> str:
        """Return the trainer's module in `burnish.trainers`: its name in snake case."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.name).lower()


_AGENT = (RewardArguments, ToolArguments)
_REFERENCE = (ReferenceArguments, RewardArguments)
METHODS = {
    "sft": MethodSpec("SFT", "Fine-tune a model on texts or conversations.", (RewardArguments,)),
    "dpo": MethodSpec("DPO", "Train on preference pairs with direct preference optimization.", _REFERENCE),
    "kto": MethodSpec("KTO", "Train on completions labeled good or bad with KTO.", _REFERENCE),
    "orpo": MethodSpec(
        "ORPO", "Train on preference pairs with ORPO, which needs no reference model.", (RewardArguments,)
    ),
    "reward": MethodSpec("Reward", "Train a reward model on preference pairs."),
    "grpo": MethodSpec("GRPO", "Maximize a reward with group relative policy optimization.", _AGENT),
    "async-grpo": MethodSpec("AsyncGRPO", "Run GRPO while the next rounds are being sampled.", _AGENT),
    "rloo": MethodSpec("RLOO", "Maximize a reward with REINFORCE and a leave-one-out baseline.", _AGENT),
    "online-dpo": MethodSpec("OnlineDPO", "Run DPO on pairs that it generates.", _REFERENCE),
    "distill": MethodSpec("Distillation", "Train a student model to match a teacher's token distribution."),
}
