"""How far a fast path may be from the model's own forward pass in a probe."""

import torch
from torch import Tensor, nn


def rounding(model: nn.Module) -> torch.dtype | None:
    """8-bit layers also quantize their inputs, so two right computations differ as they would in half precision."""
    return torch.int8 if getattr(model, "is_loaded_in_8bit", False) else None


def is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> bool:
    if actual.shape != expected.shape:
        return False
    tolerance = 1e-3 if (dtype or expected.dtype) == torch.float32 else 0.08
    errors = (actual.float() - expected.float()).norm(dim=-1)
    return bool(errors.mean() <= tolerance * expected.float().norm(dim=-1).mean())
