"""Fused experts, which are stacked in one weight, so that neither peft nor bitsandbytes sees a linear layer."""

from collections.abc import Collection

from peft import LoraConfig
from peft.tuners.lora.layer import ParamWrapper
from torch import nn

from burnish.memory.plan import gigabytes
from burnish.utils import InputError, logger

NO_DROPOUT = "peft has no dropout for experts and other target_parameters. Set lora_dropout to 0."
_ONLY_FUSED = {"experts", "gate_up_proj"}
_MLP_TARGETS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights [experts, a, b] by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts." in name}


def adapted_weights(layer: nn.Module) -> list[nn.Parameter]:
    """Return the weights of which peft makes a whole copy in each pass, with the adapter added."""
    return [module.get_param() for module in layer.modules() if isinstance(module, ParamWrapper)]


def target_experts(model: nn.Module, config: LoraConfig) -> None:
    """Move the names of fused experts from `target_modules`, where peft would skip or refuse them."""
    targets, weights = config.target_modules, _short_names(model)
    if weights and targets and not isinstance(targets, str) and _ONLY_FUSED.intersection(targets):
        named = [name for name in weights if "experts" in targets or name.removeprefix("experts.") in targets]
        config.target_parameters = sorted({*named, *(config.target_parameters or ())})
        config.target_modules = set(targets) - {"experts"}
    if config.target_parameters and config.lora_dropout:
        raise InputError(NO_DROPOUT)


def report_unadapted_experts(model: nn.Module, requested: Collection[str] | None) -> None:
    """Say so if the `requested` targets read as if they took in the experts, and peft has left those out."""
    names = {requested} if isinstance(requested, str) else set(requested or ())
    if names & {"all-linear", *_MLP_TARGETS} and fused_experts(model) and not adapted_weights(model):
        advice = "To train them, add experts to the target modules, and set lora_dropout to 0."
        logger.info(f"The adapter leaves out the fused experts. {advice}")


def report_unquantized_experts(model: nn.Module, itemsize: int) -> None:
    """Say how much of a model that bitsandbytes has quantized stays large."""
    if size := sum(weight.numel() for weight in fused_experts(model).values()) * itemsize:
        problem = f"bitsandbytes quantizes only linear layers, so the fused experts stay in {8 * itemsize} bits"
        logger.warning(f"{problem} and take {gigabytes(size)}. The memory plan counts them.")


def _short_names(model: nn.Module) -> list[str]:
    return sorted({f"experts.{name.rpartition('.')[2]}" for name in fused_experts(model)})
