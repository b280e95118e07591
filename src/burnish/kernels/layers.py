"""Linear layers, RMSNorm and SwiGLU in the forms that are fastest on a CPU."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Gradients = tuple[Tensor | None, ...]  # what a backward pass returns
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
    return F.linear(inputs, weight, bias)


def packed(weight: Tensor, rows: int) -> Tensor:
    """Return the weight for `linear` on `rows` rows, in the layout that oneDNN would otherwise build every time."""
    is_fast = weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if weight.dtype != torch.float16 and is_fast and suits_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    return weight


def _linear_backward(grad: Tensor, inputs: Tensor, weight: Tensor, is_trained: bool) -> tuple[Tensor, Tensor | None]:
    return linear(grad, weight.T), linear(grad.flatten(0, -2).T, inputs.flatten(0, -2).T) if is_trained else None


class Linear(torch.autograd.Function):
    """`linear` with a gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        grad_bias = grad_output.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        inputs, weight = ctx.saved_tensors
        return *_linear_backward(grad_output, inputs, weight, ctx.needs_input_grad[1]), grad_bias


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
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        gate, up, weight = ctx.saved_tensors
        activated = F.silu(gate)
        grad_weight = None
        if weight is not None:
            gated = activated * up if ctx.needs_input_grad[2] else up  # Only the weight's gradient reads it.
            grad_output, grad_weight = _linear_backward(grad_output, gated, weight, ctx.needs_input_grad[2])
        return torch.ops.aten.silu_backward(grad_output * up, gate), activated.mul_(grad_output), grad_weight
