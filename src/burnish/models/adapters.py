"""Adding and inspecting LoRA and other peft adapters."""

from collections.abc import Sequence
from copy import deepcopy

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from transformers.pytorch_utils import Conv1D

from burnish.models.loading import Model
from burnish.utils.errors import InputError, first_line

_SCALING_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout")


def add_adapter(model: Model, config: PeftConfig, task: str, new_tokens: Sequence[int] = ()) -> PeftModel:
    """Return the model with a new adapter. With `new_tokens`, the embeddings and the head are trained too."""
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
        if model.device.type == "meta":  # Some initialisations would read the weights.
            config.init_lora_weights = bool(config.init_lora_weights)
        has_default = model.config.model_type in DEFAULT_TARGETS
        if not (config.target_modules or config.target_parameters or has_default):
            config.target_modules = "all-linear"
        config.fan_in_fan_out |= any(isinstance(module, Conv1D) for module in model.modules())
        if new_tokens:
            names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
            layers = (model.get_input_embeddings(), model.get_output_embeddings())
            embeddings = {names[layer] for layer in layers if layer is not None}
            config.modules_to_save = sorted(embeddings.union(config.modules_to_save or ()))
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"Cannot add the adapter: {first_line(error)}") from error


def adapter_settings(model: Model) -> dict[str, str]:
    """Return the settings that change what an adapter computes but not the shapes of its weights."""
    config = model.active_peft_config if isinstance(model, PeftModel) else None
    settings = {name: getattr(config, name) for name in _SCALING_SETTINGS if hasattr(config, name)}
    return {name: str(float(value) if type(value) is int else value) for name, value in settings.items()}


def check_adapter(model: Model) -> None:
    """Raise if the model has a kind of adapter that burnish cannot train."""
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        raise InputError("Prompt-learning adapters are not supported. Use LoRA or another layer adapter.")


def is_blank_adapter(model: Model) -> bool:
    """Return whether disabling the adapter will give the model as it is now, however long it is trained."""
    if not isinstance(model, PeftModel) or not isinstance(model.active_peft_config, LoraConfig):
        return False
    return all(
        ".lora_A." in name or (".lora_B." in name and (weight.is_meta or not weight.any()))
        for name, weight in model.named_parameters()
        if weight.requires_grad
    )
