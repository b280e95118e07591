"""`FrozenPolicy`, a finished model that is scored and sampled with the wrappers of training."""

from copy import copy
from dataclasses import replace
from typing import Self, TypeAlias

import torch
from peft import PeftModel

from burnish.config.inference import InferenceConfig
from burnish.config.online import GRPOConfig
from burnish.models.causal_lm import CausalLM, RewardModel
from burnish.models.estimate import Workload
from burnish.models.parts import Model
from burnish.models.placement import can_cast, freeze, keep_quantized_layout
from burnish.models.planner import MemoryPlanner
from burnish.models.policy import Policy
from burnish.models.policy_setup import PolicySetup
from burnish.models.stored import StoredModel
from burnish.utils import InputError
from burnish.utils.hardware import check_fits, default_memory_budget
from burnish.utils.tf32 import allow_tf32

_FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


class FrozenPolicy:
    """It has its tokenizer at once, so that bad input is found before any weights are read."""

    model: Model

    def __init__(self, stored: StoredModel, settings: InferenceConfig, args: GRPOConfig) -> None:
        if settings.load_in_4bit:
            args = replace(args, model_init_kwargs=(args.model_init_kwargs or {}) | {"quantization_config": _FOUR_BITS})
        self.stored, self.args = stored, args
        self.setup = PolicySetup(stored.name, stored.processing_class(), args)
        self.device, self.tokenizer = self.setup.device, self.setup.tokenizer
        if self.setup.new_tokens:
            problem = f"The chat template of chat_template_path has tokens that {stored.name} has not learned"
            raise InputError(f"{problem}. Give it a template without them, or use an early checkpoint in its place.")

    def loaded(self, workload: Workload) -> tuple[Self, CausalLM | RewardModel]:
        """Return a copy that has the `model`, and its wrapper. An adapter stays apart from its base, as in training."""
        policy = copy(self)
        return policy, policy._load(workload)

    def _load(self, workload: Workload) -> CausalLM | RewardModel:
        self.model = model = self.stored.load(**self.setup.options)
        dtype = self._compute_dtype()
        wrapper: CausalLM | RewardModel
        size = sum(each.numel() * dtype.itemsize if can_cast(each) else each.nbytes for each in model.parameters())
        check_fits(size, self.device, self.stored.name, "Try --bf16 or --load_in_4bit.")
        keep_quantized_layout(freeze(model, self.device, dtype))
        with allow_tf32(self.device, False):  # Its rounding would fail the probes.
            if not self.stored.is_reward_model:
                wrapper = CausalLM(model, dtype, self.args, image_tokenizer=self.setup.image_tokenizer)
            else:
                pad_id = None if isinstance(model, PeftModel) else model.config.get_text_config().pad_token_id
                pad_id = self.tokenizer.pad_token_id if pad_id is None else pad_id
                wrapper = RewardModel(model, dtype, pad_id, args=self.args)
        wrapper.apply_memory_plan(MemoryPlanner(wrapper, self.device, dtype, self.args, workload).plan())
        return wrapper

    def _compute_dtype(self) -> torch.dtype:
        """Half precision would round away a small update, so it needs a reason: speed on a card, or memory."""
        prefers_fp32 = self.device.type == "cpu" or self.stored.dtype == torch.float32
        if self.args.bf16 is None and prefers_fp32 and not getattr(self.model, "is_quantized", False):
            budget = self.args.memory_budget or default_memory_budget(self.device)
            return torch.float32 if 4 * self.model.num_parameters() < budget / 2 else self.setup.dtype
        return self.setup.dtype


AnyPolicy: TypeAlias = Policy | FrozenPolicy
