"""Matrix products in the form that is fastest on a CPU, and RMSNorm and SwiGLU for one without a C compiler."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.native import matmul as native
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


def add_matmul(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    """Add `scale * left @ right` to `total`, which may be fp32 when they are not, and return it."""
    if native.suits(left, right) and native.is_plain(total):
        return native.matmul(left, right, out=total, scale=scale, adds=True)
    if left.dtype == total.dtype and not suits_onednn(right):
        return total.addmm_(left, right, alpha=scale)
    return total.add_(matmul(left, right), alpha=scale)


def weight_gradient(grad_output: Tensor, inputs: Tensor, buffer: GradientBuffer | None) -> Tensor | None:
    """Return the gradient of a linear layer's weight, or None if the product could add it to `buffer` itself."""
    grad_output, inputs = _as_rows(grad_output), _as_rows(inputs)
    if buffer is None or not (buffer.is_open() and native.suits(grad_output, inputs)):
        return matmul(grad_output.T, inputs)
    total, has_sum = buffer.claim()
    native.matmul(grad_output.T, inputs, out=total, adds=has_sum)
    return None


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
        return linear(inputs, weight, bias)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias, _ = ctx.needs_input_grad
        grad_inputs = matmul(grad_output, weight) if for_inputs else None
        grad_weight = weight_gradient(grad_output, inputs, ctx.buffer) if for_weight else None
        return grad_inputs, grad_weight, _as_rows(grad_output).sum(0) if for_bias else None, None


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the normalised `inputs` [..., width] and the factors [..., 1] that scaled them, without a gradient."""
    upcast = inputs.to(torch.float32, copy=True)
    scale = torch.linalg.vector_norm(upcast, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
    return upcast.mul_(scale).to(inputs.dtype).mul_(weight), scale


class RMSNorm(torch.autograd.Function):
    """`rms_norm` with a gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, scale = rms_norm(inputs, weight, epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        """Run LayerNorm's fused backward with a mean of 0, and add back the term that its centring subtracts."""
        inputs, weight, scale = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        output_mask = [True, ctx.needs_input_grad[1], False]
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output, inputs, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, output_mask
        )
        centring = torch.mv(grad_output.flatten(0, -2), weight).view(scale.shape) * scale / len(weight)
        grad_weight = None if grad_weight is None else grad_weight.to(weight.dtype)
        return grad_inputs.add_(centring.to(inputs.dtype)), grad_weight, None


class GatedOutput(torch.autograd.Function):
    """SwiGLU: silu(gate) * up, followed by a linear layer if there is a weight. Their product is not saved."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        gated = F.silu(gate).mul_(up)
        return gated if weight is None else linear(gated, weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        gate, up, weight = ctx.saved_tensors
        activated = F.silu(gate)
        grad_weight = None
        if weight is not None:
            grad_weight = weight_gradient(grad_output, activated * up, None) if ctx.needs_input_grad[2] else None
            grad_output = matmul(grad_output, weight)
        return torch.ops.aten.silu_backward(grad_output * up, gate), activated.mul_(grad_output), grad_weight
