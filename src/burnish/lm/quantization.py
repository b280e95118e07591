"""A frozen base in 4 bits, through bitsandbytes."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig

from burnish.core.errors import require_package


def quantizing(options: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Arguments for `from_pretrained`, completed so that a quantized model lands where the run computes."""
    if (config := options.get("quantization_config")) is None:
        return options
    if isinstance(config, dict):
        config = BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": dtype} | config)
    if isinstance(config, BitsAndBytesConfig):
        require_package("bitsandbytes", "A quantized model")
    return {"device_map": {"": device}} | options | {"quantization_config": config}


def keep_trainable(model: Any) -> None:
    """On some CPUs, a pass without gradients would repack the weights into a form that has no backward."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
