"""Matrix products by the quickest way that a CPU has."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_FEWEST_WEIGHTS = 1 << 16  # below this, finding oneDNN's kernel takes longer than the product


def suits_onednn(weight: Tensor) -> bool:
    is_large = weight.numel() >= _FEWEST_WEIGHTS and type(weight) in (Tensor, torch.nn.Parameter)
    return _HAS_ONEDNN and weight.is_cpu and is_large and bool(torch.backends.mkldnn.enabled)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Without a gradient. torch gives fp32 to MKL, which on AMD's CPUs is half as fast as oneDNN."""
    if weight.is_mkldnn or (weight.dtype == torch.float32 and inputs.numel() and suits_onednn(weight)):
        weight = weight if weight.is_mkldnn or weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return torch.nn.functional.linear(inputs, weight, bias)


def packed(weight: Tensor, rows: int) -> Tensor:
    """A copy for `linear`, in the layout that oneDNN would otherwise make anew for each product."""
    is_fast = weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if weight.dtype != torch.float16 and is_fast and suits_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    return weight


def linear_gradients(
    upstream: Tensor, inputs: Tensor, weight: Tensor, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Of the inputs and of the weight."""
    rows = upstream.flatten(0, -2)
    return linear(upstream, weight.T), linear(rows.T, inputs.flatten(0, -2).T) if needs_weight else None


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        of_bias = upstream.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return *linear_gradients(upstream, *ctx.saved_tensors, ctx.needs_input_grad[1]), of_bias  # type: ignore[call-arg]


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
