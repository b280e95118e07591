"""The model that a run trains: opened, adapted, placed and ready to be saved."""

from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoModelForCausalLM, set_seed

from burnish.config.training import LanguageModelConfig, dtype_setting
from burnish.core.errors import InputError
from burnish.core.fingerprint import weights_fingerprint
from burnish.core.hardware import compute_dtype, find_device, total_memory
from burnish.lm.adapters import add_adapter, check_adapter
from burnish.lm.export import Exporter
from burnish.lm.loading import ModelSource, cast_weights, load_model, load_tokenizer, name_of, place, position_limit
from burnish.lm.quantization import keep_trainable, quantizing
from burnish.lm.vocabulary import align_model, configure_tokenizer

_TRAINED_BYTES = 16  # of a weight with its gradient and moments; with less room, its master goes to the host


class Policy:
    """The tokenizer opens at once, so that bad data is found before `load` spends time on weights."""

    model: Any
    exporter: Exporter
    frozen_fingerprint: str

    def __init__(self, source: ModelSource, tokenizer: Any, args: LanguageModelConfig) -> None:
        if isinstance(source, nn.Module) and args.model_init_kwargs:
            raise InputError("model_init_kwargs and quantization_config need a model's name, not a loaded model.")
        self.source, self.args, self.name = source, args, name_of(source)
        self.options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        self.device = find_device(args.use_cpu)
        self.dtype = compute_dtype(self.device, args.bf16, args.fp16)
        self.options = quantizing(self.options, self.device, self.dtype)
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self.tokenizer = load_tokenizer(source, self.options) if tokenizer is None else tokenizer
        self.new_tokens = configure_tokenizer(self.tokenizer, args)

    def load(self, peft_config: Any, auto: Any = AutoModelForCausalLM, task: str = "CAUSAL_LM", **extra: Any) -> None:
        set_seed(self.args.seed % 2**32)
        model = load_model(self.source, self.options | extra, auto)
        source_dtype = model.get_input_embeddings().weight.dtype
        align_model(model, self.tokenizer, self.new_tokens)
        if peft_config is not None:
            model = add_adapter(model, peft_config, task, self.new_tokens)
        check_adapter(model)
        keep_trainable(model)
        if getattr(model, "is_quantized", False) and not isinstance(model, PeftModel):
            raise InputError("A quantized model cannot be trained in full. Give a peft_config (--use_peft).")
        if not any(each.requires_grad for each in model.parameters()):
            raise InputError("The model has no trainable weights. Load an adapter with is_trainable=True.")
        self.frozen_fingerprint = weights_fingerprint(each for each in model.parameters() if not each.requires_grad)
        if not isinstance(self.source, nn.Module):
            self._set_precision(model)
        self.model = place(model, self.device)
        asked = self.args.dtype or dtype_setting(self.options.get("dtype"))
        self.exporter = Exporter(self.model, self.tokenizer, source_dtype, asked)

    def check_length(self, tokens: int) -> None:
        if (limit := position_limit(self.model)) is not None and tokens > limit:
            raise InputError(f"A row has {tokens:,} tokens, but the model has {limit:,} positions. Lower max_length.")

    def leave_masters_to_the_host(self) -> None:
        if not isinstance(self.source, nn.Module):
            cast_weights(self.model.parameters(), self.dtype)

    def _set_precision(self, model: Any) -> None:
        """A model of our own is its own fp32 master; under an adapter, it is held in the compute precision."""
        if isinstance(model, PeftModel):
            cast_weights((each for name, each in model.named_parameters() if "lora_" not in name), self.dtype)
        elif self.device.type == "cpu" or _TRAINED_BYTES * model.num_parameters() < total_memory(self.device):
            cast_weights(model.parameters(), torch.float32)
