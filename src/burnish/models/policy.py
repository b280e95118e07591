"""The model that a run trains. `PolicySetup` does the cheap work, and `Policy` then loads the weights."""

from copy import deepcopy
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from torch import nn
from transformers import AutoModelForSequenceClassification, set_seed

from burnish.config.training import LanguageModelConfig
from burnish.data.images import ImageTokenizer
from burnish.data.tokenization import ProcessingClass
from burnish.distributed import build_mesh, run_on_main
from burnish.models import loading
from burnish.models.export import Exporter
from burnish.models.loading import ModelSource, add_adapter, is_blank_adapter
from burnish.models.sharding import load_for_mesh, shard_model
from burnish.models.tokenizer import align_model, configure_tokenizer
from burnish.models.vision import vision_parameters
from burnish.utils import InputError, logger
from burnish.utils.fingerprint import weights_fingerprint
from burnish.utils.hardware import compute_dtype, find_device, total_memory


class PolicySetup:
    """All that needs no weights: checks, device, precision, mesh and tokenizer. With it, bad data is found early."""

    def __init__(self, source: ModelSource, processor: ProcessingClass | None, args: LanguageModelConfig) -> None:
        if isinstance(source, nn.Module) and args.model_init_kwargs:
            raise InputError("model_init_kwargs and quantization_config need a model's name, not a loaded model.")
        self.source, self.args, self.name = source, args, loading.model_name(source)
        self.device = find_device(args.use_cpu)
        self.dtype = compute_dtype(self.device, args.bf16, args.fp16)
        self.mesh = build_mesh(args.layout(), self.device)
        options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        is_sharded = self.mesh.devices is not None
        if is_sharded and (args.optimizer_kind in ("8-bit", "adafactor") or "quantization_config" in options):
            raise InputError("Quantized weights, 8-bit moments and Adafactor cannot be sharded by fsdp or tp_size.")
        if is_sharded and args.merge_adapter and isinstance(source, nn.Module):
            raise InputError("merge_adapter reads a sharded model's base again, so give the model by name.")
        if args.fsdp and self.mesh.shards.size == 1:
            logger.warning("fsdp has no other processes to shard over. Use --num_processes or torchrun.")
        self.options = loading.with_quantization(options, self.device, self.dtype)
        if processor is None:
            processor = loading.load_processor(source, self.options) or loading.load_tokenizer(source, self.options)
        self.processing_class = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        takes_images = processor is not self.tokenizer and hasattr(processor, "image_token")
        self.image_tokenizer = ImageTokenizer(processor) if takes_images else None
        self.tokenizer.chat_template = processor.chat_template or self.tokenizer.chat_template
        self.new_tokens = configure_tokenizer(self.tokenizer, args)
        processor.chat_template = self.tokenizer.chat_template


class Policy:
    """The loaded model, with its adapter and on its device. With `meta`, it has a config but no weights."""

    def __init__(self, setup: PolicySetup, peft_config: PeftConfig | None, task: str, meta: bool) -> None:
        self.setup, self.args, self.meta = setup, setup.args, meta
        self.device, self.dtype, self.mesh = setup.device, setup.dtype, setup.mesh
        self.processing_class, self.tokenizer = setup.processing_class, setup.tokenizer
        self.image_tokenizer = setup.image_tokenizer
        self._auto_class = AutoModelForSequenceClassification if task == "SEQ_CLS" else None
        self._options = setup.options | ({"num_labels": 1} if task == "SEQ_CLS" else {})
        # A model that the user loaded keeps its precision, and sharding casts a model itself.
        self._may_cast = not isinstance(setup.source, nn.Module) and self.mesh.devices is None
        set_seed(self.args.seed % 2**32)
        model = load_for_mesh(self.mesh, setup.source, self._options, self._auto_class, meta)
        source_dtype = model.get_input_embeddings().weight.dtype
        align_model(model, self.tokenizer, setup.new_tokens)
        if peft_config is not None:
            model = add_adapter(model, peft_config, task, setup.new_tokens)
        self.model = model
        self._prepare_for_training()
        self.frozen_fingerprint = weights_fingerprint(p for p in model.parameters() if not p.requires_grad)
        self.trained_fingerprint = weights_fingerprint(p for p in model.parameters() if p.requires_grad)
        self.is_blank_adapter = run_on_main(lambda: is_blank_adapter(model))
        if self._may_cast and isinstance(model, PeftModel):
            loading.cast_weights((p for name, p in model.named_parameters() if "lora_" not in name), self.dtype)
        elif self._may_cast and (self.device.type == "cpu" or 16 * model.num_parameters() < total_memory(self.device)):
            # There is room for fp32 weights, gradients and moments, so the weights are their own master weights.
            loading.cast_weights(model.parameters(), torch.float32)
        self.exporter = Exporter(model, self.processing_class, source_dtype, self.args.dtype)
        self.sharded = shard_model(model, self.mesh, self.device, self.dtype)

    def _prepare_for_training(self) -> None:
        model = self.model
        if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
            raise InputError("Prompt-learning adapters are not supported. Use LoRA or another layer adapter.")
        for module in model.modules():
            # On some CPUs, bitsandbytes repacks weights in a no-grad pass, into a form that has no backward.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        if self.args.merge_adapter and not isinstance(model, PeftModel):
            raise InputError("merge_adapter needs an adapter. Give a peft_config (--use_peft).")
        if self.args.freeze_vision_tower:
            if not (tower := vision_parameters(model)):
                raise InputError("freeze_vision_tower is set, but the model has none.")
            for weight in tower:
                weight.requires_grad_(False)
        if getattr(model, "is_quantized", False) and not isinstance(model, PeftModel):
            raise InputError("A quantized model cannot be trained in full. Give a peft_config (--use_peft).")
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("The model has no trainable weights. Load an adapter with is_trainable=True.")
        if next(model.parameters()).is_meta and not self.meta and self.mesh.devices is None:
            raise InputError("The model is on the meta device, so it has no weights. Load them, or pass its name.")

    def export_merged(self, adapter: Path, folder: Path) -> None:
        """Merge the saved adapter into the base as it is stored, not as the run rounded or quantized it."""
        if isinstance(self.setup.source, nn.Module):
            model = deepcopy(self.model).cpu().float()
        else:
            options = loading.without(self._options, "quantization_config", "device_map") | {"dtype": torch.float32}
            base = loading.load_model(self.setup.source, options, self._auto_class)
            base = base.unload() if isinstance(base, PeftModel) else base
            align_model(base, self.tokenizer, self.setup.new_tokens)
            base.config.get_text_config().pad_token_id = self.model.config.get_text_config().pad_token_id
            model = PeftModel.from_pretrained(base, adapter, torch_device="cpu")
        merged = model.merge_and_unload().requires_grad_()
        Exporter(merged, self.processing_class, torch.float32, self.args.dtype or "float32").export(folder, exact=False)

    def cast_to_compute_dtype(self) -> None:
        """Drop the fp32 weights from the device, once the master weights have been copied to host memory."""
        if self._may_cast:
            loading.cast_weights(self.model.parameters(), self.dtype)
