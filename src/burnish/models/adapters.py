"""LoRA and other adapters, through peft."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from transformers.pytorch_utils import Conv1D

from burnish.utils.errors import InputError, first_line

_SCALING_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout")


def add_adapter(model: Any, config: Any, task: str, new_tokens: Sequence[int] = ()) -> Any:
    """The model with a new adapter, which also trains the embeddings of `new_tokens`."""
    if not isinstance(config, PeftConfig):
        raise InputError(f"peft_config must be one of peft's configs, not {type(config).__name__}.")
    if isinstance(model, PeftModel):
        raise InputError(
            "The model already has an adapter. Leave out peft_config (--use_peft) to train it further, "
            "or merge it first."
        )
    config = deepcopy(config)
    config.task_type = task
    if isinstance(config, LoraConfig):
        if model.device.type == "meta":  # some ways to begin would read the weights
            config.init_lora_weights = bool(config.init_lora_weights)
        has_default = model.config.model_type in DEFAULT_TARGETS
        if not (config.target_modules or config.target_parameters or has_default):
            config.target_modules = "all-linear"
        config.fan_in_fan_out |= any(isinstance(each, Conv1D) for each in model.modules())
        if new_tokens:
            names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
            layers = (model.get_input_embeddings(), model.get_output_embeddings())
            whole = [names[layer] for layer in layers if layer is not None]
            config.modules_to_save = sorted({*whole, *(config.modules_to_save or ())})
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"Cannot add the adapter: {first_line(error)}") from error


def adapter_settings(model: Any) -> dict[str, str]:
    """Those that change what an adapter computes and not the shapes of its weights."""
    config = model.active_peft_config if isinstance(model, PeftModel) else None
    found = {name: getattr(config, name) for name in _SCALING_SETTINGS if hasattr(config, name)}
    return {name: str(float(value) if type(value) is int else value) for name, value in found.items()}


def check_adapter(model: Any) -> None:
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        raise InputError("Prompt-learning adapters are not supported. Use LoRA or another layer adapter.")


def is_blank_adapter(model: Any) -> bool:
    """Whether switching the adapter off gives the model as it is now, for the whole run."""
    if not isinstance(model, PeftModel) or not isinstance(model.active_peft_config, LoraConfig):
        return False
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return all(
        ".lora_A." in name or (".lora_B." in name and (each.is_meta or not each.any()))
        for name, each in trained.items()
    )
