"""Matrix products in the form that is fastest on each device, and a linear layer made of them."""

import platform
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.devices import has_triton
from burnish.kernels.native import matmul as native
from burnish.utils import first_line, logger
from burnish.utils.modules import GradientBuffer

_HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_FEWEST_WEIGHTS = 1 << 16  # Below this, finding oneDNN's kernel takes longer than the matmul.


def suits_onednn(weight: Tensor) -> bool:
    """Return whether oneDNN can run a matmul with this weight, and is worth calling for it."""
    is_large = weight.numel() >= _FEWEST_WEIGHTS and type(weight) in (Tensor, torch.nn.Parameter)
    return _HAS_ONEDNN and weight.is_cpu and is_large and bool(torch.backends.mkldnn.enabled)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` without a gradient. torch gives fp32 to MKL, which is half as fast as oneDNN on AMD CPUs."""
    if weight.is_mkldnn or (weight.dtype == torch.float32 and inputs.numel() and suits_onednn(weight)):
        weight = weight if weight.is_mkldnn or weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    if native.suits(inputs, weight):
        return native.matmul(inputs, weight.T, bias)
    return F.linear(inputs, weight, bias)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` without a gradient."""
    return native.matmul(left, right) if native.suits(left, right) else linear(left, right.T)


def scaled_matmul(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Return `scale * left @ right` without a gradient."""
    if native.suits(left, right):
        return native.matmul(left, right, scale=scale)
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def add_matmul(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    """Add `scale * left @ right` to `total`, which may be fp32 when they are not, and return it."""
    if native.suits(left, right) and native.is_plain(total):
        return native.matmul(left, right, out=total, scale=scale, adds=True)
    if left.dtype == total.dtype and not suits_onednn(right):
        return total.addmm_(left, right, alpha=scale)
    if total.dtype == torch.float32 and sums_in_product(left):
        return _addmm_in_fp32(total, left, right, scale)
    return total.add_(matmul(left, right), alpha=scale)


def weight_gradient(grad_output: Tensor, inputs: Tensor, buffer: GradientBuffer | None) -> Tensor | None:
    """Return the gradient of a linear layer's weight, or None if the product could add it to `buffer` itself."""
    grad_output, inputs = _as_rows(grad_output), _as_rows(inputs)
    is_native = native.suits(grad_output, inputs)
    if buffer is None or not (buffer.is_open() and (is_native or sums_in_product(inputs))):
        return matmul(grad_output.T, inputs)
    total, has_sum = buffer.claim()
    if is_native:
        native.matmul(grad_output.T, inputs, out=total, adds=has_sum)
    else:
        _addmm_in_fp32(total, grad_output.T, inputs, adds=has_sum)
    return None


def sums_in_product(values: Tensor) -> bool:
    """Return whether a GPU's product of such values can go straight into an fp32 sum, without being rounded."""
    return has_triton(values.device) and values.numel() > 0 and _sums_in_product(values.device, values.dtype)


@cache
def _sums_in_product(device: torch.device, dtype: torch.dtype) -> bool:
    ones = torch.ones(8, 8, dtype=dtype, device=device)
    total = torch.full_like(ones, torch.nan, dtype=torch.float32)
    try:
        _addmm_in_fp32(total, ones.T, ones, adds=False)
        _addmm_in_fp32(total, ones.T, ones, scale=2.0**-12)
        if not (total == 8 + 2.0**-9).all():
            raise RuntimeError("the sum is wrong")
    except torch.OutOfMemoryError:  # It may pass, so no verdict is cached.
        raise
    except (TypeError, RuntimeError) as error:  # Only recent releases of torch can, and only for some cards.
        if device.type == "cuda":
            logger.info(f"Weight gradients are added after their products, which is slower: {first_line(error)}.")
        return False
    return True


def _addmm_in_fp32(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0, adds: bool = True) -> Tensor:
    if left.dtype == torch.float32:
        return total.addmm_(left, right, beta=int(adds), alpha=scale)
    return torch.addmm(total, left, right, out_dtype=torch.float32, beta=int(adds), alpha=scale, out=total)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def packed(weight: Tensor, rows: int) -> Tensor:
    """Return the weight for `linear` on `rows` rows, in the layout that oneDNN would otherwise build every time."""
    is_fast = weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if weight.dtype != torch.float16 and is_fast and suits_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    return weight


class Linear(torch.autograd.Function):
    """`linear` with a gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, buffer: GradientBuffer | None) -> Tensor:
        ctx.buffer = buffer
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return linear(inputs, weight, bias).data  # With a bias it may be a view, which nobody could change in place.

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias, _ = ctx.needs_input_grad
        grad_inputs = matmul(grad_output, weight) if for_inputs else None
        grad_weight = weight_gradient(grad_output, inputs, ctx.buffer) if for_weight else None
        return grad_inputs, grad_weight, _as_rows(grad_output).sum(0) if for_bias else None, None
