"""RMSNorm and SwiGLU in few operations of torch, for a CPU without a C compiler."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.layers import linear, matmul, weight_gradient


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
