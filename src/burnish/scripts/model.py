"""Turns a `ModelConfig` into the configs of peft and bitsandbytes."""

from typing import TYPE_CHECKING

from burnish.config.script import ModelConfig
from burnish.config.settings import field_types
from burnish.utils import logger

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import BitsAndBytesConfig


def get_peft_config(model_args: ModelConfig) -> "LoraConfig | None":
    """Return the LoRA config that the `lora_*` fields describe, or None without `use_peft`."""
    if not model_args.use_peft:
        for name in (name for name in field_types(ModelConfig) if name.startswith(("lora_", "use_rslora", "use_dora"))):
            if getattr(model_args, name) != getattr(ModelConfig, name):
                logger.warning(f"{name} has no effect without --use_peft, so the whole model is trained.")
        return None
    from peft import LoraConfig

    options = {name: getattr(model_args, name) for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")}
    prefixed = ("r", "task_type", "target_modules", "target_parameters", "modules_to_save")
    return LoraConfig(**options, **{name: getattr(model_args, f"lora_{name}") for name in prefixed})


def get_quantization_config(model_args: ModelConfig) -> "BitsAndBytesConfig | None":
    """Return the config that `load_in_4bit` or `load_in_8bit` asks for, or None. 4 bits compute in `dtype`."""
    if not (options := quantization_options(model_args)):
        return None
    from transformers import BitsAndBytesConfig

    if model_args.load_in_4bit:
        options["bnb_4bit_compute_dtype"] = None if model_args.dtype == "auto" else model_args.dtype
        options["bnb_4bit_quant_storage"] = model_args.bnb_4bit_quant_storage
    return BitsAndBytesConfig(**options)


def quantization_options(model_args: ModelConfig) -> dict[str, object]:
    """Return the arguments of `BitsAndBytesConfig` that decide the quantized weights."""
    if not model_args.load_in_4bit:
        return {"load_in_8bit": True} if model_args.load_in_8bit else {}
    options: dict[str, object] = {"load_in_4bit": True, "bnb_4bit_quant_type": model_args.bnb_4bit_quant_type}
    return options | {"bnb_4bit_use_double_quant": model_args.use_bnb_nested_quant}
