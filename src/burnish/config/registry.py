"""Every method by its command. One line here gives it a config, a trainer and a command."""

from importlib import import_module
from typing import Any, NamedTuple

from burnish import config
from burnish.config.script import ReferenceArguments, RewardArguments
from burnish.config.settings import Settings


class MethodSpec(NamedTuple):
    name: str  # which begins the names of its config and its trainer
    summary: str
    flags: tuple[type[Settings], ...] = ()  # those that become arguments of the trainer

    @property
    def config(self) -> Any:
        """One of `burnish.config`, or the one in the method's own file."""
        home = config if hasattr(config, f"{self.name}Config") else self.module
        return getattr(home, f"{self.name}Config")

    @property
    def module(self) -> Any:
        return import_module(f"burnish.methods.{self.name.lower()}")


METHODS = {
    "sft": MethodSpec("SFT", "Supervised fine-tuning."),
    "dpo": MethodSpec("DPO", "Direct preference optimization on pairs of answers.", (ReferenceArguments,)),
    "kto": MethodSpec("KTO", "Kahneman-Tversky optimization on labelled answers.", (ReferenceArguments,)),
    "orpo": MethodSpec("ORPO", "Odds ratio preference optimization, which needs no reference."),
    "reward": MethodSpec("Reward", "Train a reward model on pairs of answers."),
    "grpo": MethodSpec("GRPO", "Group relative policy optimization on rewarded samples.", (RewardArguments,)),
    "rloo": MethodSpec("RLOO", "REINFORCE with a leave-one-out baseline.", (RewardArguments,)),
    "online-dpo": MethodSpec("OnlineDPO", "DPO on two rewarded samples.", (ReferenceArguments, RewardArguments)),
    "distill": MethodSpec("Distillation", "Teach a model a teacher's distribution."),
}
