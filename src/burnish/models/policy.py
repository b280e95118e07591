"""The model that a run trains: opened, adapted, placed and ready to be saved."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoModelForSequenceClassification, set_seed

from burnish.config.training import LanguageModelConfig
from burnish.data.images import ImageTokenizer
from burnish.distributed.mesh import build_mesh
from burnish.distributed.sharding import ShardedModel
from burnish.distributed.world import run_on_main
from burnish.models.adapters import add_adapter, check_adapter, is_blank_adapter
from burnish.models.export import Exporter
from burnish.models.loading import (
    ModelSource,
    cast_weights,
    keep_trainable,
    load_model,
    load_processor,
    load_tokenizer,
    model_name,
    position_limit,
    quantizing,
)
from burnish.models.sharding import load_for_mesh, shard_model
from burnish.models.tokenizer import align_model, configure_tokenizer
from burnish.models.vision import vision_parameters
from burnish.utils.errors import InputError
from burnish.utils.fingerprint import weights_fingerprint
from burnish.utils.hardware import compute_dtype, find_device, total_memory
from burnish.utils.logging import get_logger

logger = get_logger(__name__)
_TRAINED_BYTES = 16  # of a weight with its gradient and moments; with less room, its master goes to the host


class Policy:
    """The tokenizer opens at once, so that bad data is found before `load` spends time on weights."""

    model: Any
    exporter: Exporter
    sharded: ShardedModel
    frozen_fingerprint: str
    trained_fingerprint: str  # as they began
    is_blank_adapter: bool

    def __init__(self, source: ModelSource, tokenizer: Any, args: LanguageModelConfig) -> None:
        if isinstance(source, nn.Module) and args.model_init_kwargs:
            raise InputError("model_init_kwargs and quantization_config need a model's name, not a loaded model.")
        self.source, self.args, self.name = source, args, model_name(source)
        self.options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        self.device = find_device(args.use_cpu)
        self.dtype = compute_dtype(self.device, args.bf16, args.fp16)
        self.mesh = build_mesh(args.layout(), self.device)
        if self.mesh.devices is not None and (
            args.optimizer_kind in ("8-bit", "adafactor") or "quantization_config" in self.options
        ):
            raise InputError(
                "Quantized weights, 8-bit moments and Adafactor cannot be sharded. Leave out fsdp and tp_size."
            )
        if args.merge_adapter and self.mesh.devices is not None and isinstance(source, nn.Module):
            raise InputError("merge_adapter reads a sharded model's base again, so give the model by name.")
        if args.fsdp and self.mesh.shards.size == 1:
            logger.info("fsdp has no other processes to shard over. Use --num_processes or torchrun.")
        self.options = quantizing(self.options, self.device, self.dtype)
        if tokenizer is None:
            tokenizer = load_processor(source, self.options) or load_tokenizer(source, self.options)
        self.processing_class, self.tokenizer = tokenizer, getattr(tokenizer, "tokenizer", tokenizer)
        self.image_tokenizer = (
            ImageTokenizer(tokenizer) if tokenizer is not self.tokenizer and hasattr(tokenizer, "image_token") else None
        )
        self.tokenizer.chat_template = tokenizer.chat_template or self.tokenizer.chat_template
        self.new_tokens = configure_tokenizer(self.tokenizer, args)
        tokenizer.chat_template = self.tokenizer.chat_template

    def load(self, peft_config: Any, task: str = "CAUSAL_LM") -> None:
        is_classifier = task == "SEQ_CLS"
        self._opening = auto, extra = (
            (AutoModelForSequenceClassification, {"num_labels": 1}) if is_classifier else (None, {})
        )
        set_seed(self.args.seed % 2**32)
        model = load_for_mesh(self.mesh, self.source, self.options | extra, auto)
        source_dtype = model.get_input_embeddings().weight.dtype
        align_model(model, self.tokenizer, self.new_tokens)
        if peft_config is not None:
            model = add_adapter(model, peft_config, task, self.new_tokens)
        check_adapter(model)
        keep_trainable(model)
        if self.args.merge_adapter and not isinstance(model, PeftModel):
            raise InputError("merge_adapter needs an adapter. Give a peft_config (--use_peft).")
        if self.args.freeze_vision_tower:
            if not (tower := vision_parameters(model)):
                raise InputError("freeze_vision_tower is set, but the model has none.")
            for weight in tower:
                weight.requires_grad_(False)
        if getattr(model, "is_quantized", False) and not isinstance(model, PeftModel):
            raise InputError("A quantized model cannot be trained in full. Give a peft_config (--use_peft).")
        if not any(each.requires_grad for each in model.parameters()):
            raise InputError("The model has no trainable weights. Load an adapter with is_trainable=True.")
        self.frozen_fingerprint = weights_fingerprint(each for each in model.parameters() if not each.requires_grad)
        self.trained_fingerprint = weights_fingerprint(each for each in model.parameters() if each.requires_grad)
        self.is_blank_adapter = run_on_main(lambda: is_blank_adapter(model))
        if not isinstance(self.source, nn.Module) and self.mesh.devices is None:
            self._set_precision(model)
        self.exporter = Exporter(model, self.processing_class, source_dtype, self.args.dtype)
        self.model, self.sharded = model, shard_model(model, self.mesh, self.device, self.dtype)

    def export_merged(self, adapter: Path, folder: Path) -> None:
        """From the base as it is stored, not as it was rounded or quantized for the run."""
        auto, extra = self._opening
        if isinstance(self.source, nn.Module):
            model = deepcopy(self.model).cpu().float()
        else:
            options = {
                name: each for name, each in self.options.items() if name not in ("quantization_config", "device_map")
            }
            base = load_model(self.source, options | extra | {"dtype": torch.float32}, auto)
            base = base.unload() if isinstance(base, PeftModel) else base
            align_model(base, self.tokenizer, self.new_tokens)
            base.config.get_text_config().pad_token_id = self.model.config.get_text_config().pad_token_id
            model = PeftModel.from_pretrained(base, adapter, torch_device="cpu")
        merged = model.merge_and_unload().requires_grad_()
        Exporter(merged, self.processing_class, torch.float32, self.args.dtype or "float32").export(folder, exact=False)

    def check_length(self, tokens: int) -> None:
        if (limit := position_limit(self.model)) is not None and tokens > limit:
            raise InputError(f"A row has {tokens:,} tokens, but the model has {limit:,} positions. Lower max_length.")

    def leave_masters_to_the_host(self) -> None:
        if not isinstance(self.source, nn.Module) and not self.sharded.is_sharded:
            cast_weights(self.model.parameters(), self.dtype)

    def _set_precision(self, model: Any) -> None:
        """A model of our own is its own fp32 master; under an adapter, it is held in the compute precision."""
        if isinstance(model, PeftModel):
            cast_weights((each for name, each in model.named_parameters() if "lora_" not in name), self.dtype)
        elif self.device.type == "cpu" or _TRAINED_BYTES * model.num_parameters() < total_memory(self.device):
            cast_weights(model.parameters(), torch.float32)
