"""Casting a loaded model's weights and moving them to a device, with care for tied and quantized ones."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from burnish.models.parts import Model
from burnish.models.precision import check_fits_fp16
from burnish.utils import InputError
from burnish.utils.modules import parameter_aliases, set_tensor


def freeze(model: Model, device: torch.device, dtype: torch.dtype) -> Model:
    """Turn off a model's gradients and dropout, cast it to `dtype`, and move it to `device`."""
    if dtype == torch.float16 and not next(model.parameters()).is_meta:
        check_fits_fp16(model)
    cast_weights(model.requires_grad_(False).eval().parameters(), dtype)
    return move_to_device(model, device)


def keep_quantized_layout(model: Model) -> None:
    """On some CPUs, bitsandbytes would repack weights in a no-grad pass, into a form that has no backward."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def cast_weights(weights: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    """Cast weights in place. `Module.to` would also cast buffers, and rotary frequencies need fp32."""
    for weight in weights:
        if can_cast(weight):
            weight.data = weight.data.to(dtype)


def is_quantized(tensor: Tensor) -> bool:
    """Return whether a tensor is a quantized weight. Its dtype does not tell, since 4 bits may be packed in floats."""
    return hasattr(tensor, "quant_state") or (isinstance(tensor, nn.Parameter) and tensor.itemsize == 1)


def can_cast(weight: Tensor) -> bool:
    """Return whether a weight holds plain floating-point values."""
    return weight.is_floating_point() and not hasattr(weight, "quant_state")


def move_to_device(model: Model, device: torch.device) -> Model:
    """Move a model and keep its weights tied, which `Module.to` does not on every device. A meta model stays."""
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError("The model is spread over several devices, but a process trains on one. Use fsdp for that.")
    if next(model.parameters()).is_meta:
        return model
    aliases = parameter_aliases(model)
    model.to(device)
    for first_name, *others in aliases.values():
        for name in others:
            set_tensor(model, name, model.get_parameter(first_name))
    return model
