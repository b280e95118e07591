"""A norm and a gated MLP that save less for backward than autograd would, and pass over it less often."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.products import linear, linear_gradients


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Without a gradient: the result, and each row's scale."""
    wide = inputs.to(torch.float32, copy=True)
    scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
    return wide.mul_(scale).to(inputs.dtype).mul_(weight), scale


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, scale = rms_norm(inputs, weight, epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """LayerNorm's fused backward with a mean of 0, and then the term added back that centring took off."""
        inputs, weight, scale = ctx.saved_tensors
        upstream, wanted = upstream.contiguous(), [True, ctx.needs_input_grad[1], False]
        of_inputs, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, inputs, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, wanted
        )
        centring = torch.mv(upstream.flatten(0, -2), weight).view(scale.shape) * scale / len(weight)
        return (
            of_inputs.add_(centring.to(inputs.dtype)),
            None if of_weight is None else of_weight.to(weight.dtype),
            None,
        )


class GatedOutput(torch.autograd.Function):
    """silu(gate) * up, times a weight if there is one. Only `gate` and `up` are saved."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        inner = F.silu(gate).mul_(up)
        return inner if weight is None else linear(inner, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        opened, of_weight, needs_weight = F.silu(gate), None, ctx.needs_input_grad[2]
        if weight is not None:
            upstream, of_weight = linear_gradients(upstream, opened * up if needs_weight else up, weight, needs_weight)
        return torch.ops.aten.silu_backward(upstream * up, gate), opened.mul_(upstream), of_weight
