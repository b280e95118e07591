"""Matrix products by the quickest way that a CPU has."""

import platform
from typing import Any

import torch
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
