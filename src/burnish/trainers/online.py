"""The trainers that learn from the model's own samples."""

from collections.abc import Iterable
from typing import Any, ClassVar

from burnish.config.online import DistillationConfig, GRPOConfig, OnlineDPOConfig, RLOOConfig
from burnish.data.prompts import PromptPreprocessor
from burnish.methods.distillation import Distillation
from burnish.methods.grpo import GRPO
from burnish.methods.online import Setting
from burnish.methods.online_dpo import OnlineDPO
from burnish.methods.rloo import RLOO
from burnish.models.loading import ModelSource, model_name
from burnish.models.policy import Policy, PolicySetup
from burnish.rollout.rewards import RewardFunctions, resolve_reward_funcs
from burnish.trainers.base import Trainer
from burnish.trainers.rehearsal import is_rehearsal
from burnish.utils.errors import InputError


class _GroupTrainer(Trainer):
    _parts: ClassVar[tuple[Any, Any]]  # config, method

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Iterable[Any] | None = None,
        *,
        peft_config: Any = None,
        **unsupported: Any,
    ) -> None:
        config, kind = self._parts
        args = self._configure(config, args, model_name(model), **unsupported)
        setup = PolicySetup(model, processing_class, args)
        self._read(PromptPreprocessor(setup.processing_class, args), train_dataset, eval_dataset)
        policy = Policy(setup, peft_config, meta=is_rehearsal())
        reward_functions = RewardFunctions(
            resolve_reward_funcs(reward_funcs, reward_processing_classes, policy), args.reward_weights, self.state
        )
        self._start(kind(policy, args, Setting(self.state, self._rows, reward_functions)), callbacks, policy)


class GRPOTrainer(_GroupTrainer):
    """Group relative policy optimization on rows with a `prompt`. Other columns go to the reward functions."""

    _parts = (GRPOConfig, GRPO)


class RLOOTrainer(_GroupTrainer):
    """REINFORCE with a leave-one-out baseline, on the same rows and rewards as `GRPOTrainer`."""

    _parts = (RLOOConfig, RLOO)


class OnlineDPOTrainer(Trainer):
    """DPO on two samples of each `prompt`, ranked by the rewards."""

    def __init__(
        self,
        model: ModelSource,
        ref_model: ModelSource | None = None,
        reward_funcs: Any = None,
        args: OnlineDPOConfig | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        peft_config: Any = None,
        *,
        callbacks: Iterable[Any] | None = None,
        **unsupported: Any,
    ) -> None:
        args = self._configure(OnlineDPOConfig, args, model_name(model), data_collator=data_collator, **unsupported)
        setup = PolicySetup(model, processing_class, args)
        self._read(PromptPreprocessor(setup.processing_class, args), train_dataset, eval_dataset)
        policy = Policy(setup, peft_config, meta=is_rehearsal())
        functions = resolve_reward_funcs(reward_funcs or args.reward_model_path, reward_processing_classes, policy)
        reward_functions = RewardFunctions(functions, args.reward_weights, self.state)
        self._start(
            OnlineDPO(policy, args, Setting(self.state, self._rows, reward_functions, ref_model)), callbacks, policy
        )


class DistillationTrainer(Trainer):
    """Teaches the model a teacher's distribution, on its own samples or on the rows' completions."""

    def __init__(
        self,
        model: ModelSource,
        teacher_model: ModelSource | None = None,
        args: DistillationConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: Iterable[Any] | None = None,
        *,
        peft_config: Any = None,
        **unsupported: Any,
    ) -> None:
        args = self._configure(DistillationConfig, args, model_name(model), **unsupported)
        teacher = args.teacher_model_name_or_path if teacher_model is None else teacher_model
        setup = PolicySetup(model, processing_class, args)
        self._read(PromptPreprocessor(setup.processing_class, args), train_dataset, eval_dataset)
        if teacher is None:
            raise InputError("Distillation needs a teacher_model (--teacher_model_name_or_path).")
        policy = Policy(setup, peft_config, meta=is_rehearsal())
        self._start(Distillation(policy, args, Setting(self.state, self._rows, reference=teacher)), callbacks, policy)
