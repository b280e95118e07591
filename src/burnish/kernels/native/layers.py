"""RMSNorm, rotary embeddings and gated activations in C. `burnish.kernels.plain` has the formulas.

Each is one call forward and one backward, and saves only its inputs. Without gradients, autograd is passed by, since a
decoding step's tensors are so small that it would cost more than the kernel.
"""

from typing import Any

import torch
from torch import Tensor

from burnish.kernels import plain
from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.layers import linear, matmul, weight_gradient
from burnish.kernels.native.library import dense_rows, library, new_empty
from burnish.kernels.plain import Activation
from burnish.utils.modules import GradientBuffer

_NORM_ROWS = 64  # They give one part of the weight's gradient, so that its sum does not depend on the threads.


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Return `inputs` [..., width] over their root mean square, times `offset + weight`, which has their dtype."""
    run = _RMSNorm.apply if torch.is_grad_enabled() else _norm
    return run(inputs.contiguous(), weight.contiguous(), epsilon, offset)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first values of `states` [batch, heads, tokens, width] by `cos` and `sin` [batch or 1, tokens, n]."""
    return (_Rotate.apply if torch.is_grad_enabled() else _rotate)(states, cos, sin)


def gated(
    gate: Tensor, up: Tensor, activation: Activation, weight: Tensor | None = None, buffer: GradientBuffer | None = None
) -> Tensor:
    """Return activation(gate) * up, through a linear layer if there is a `weight`. The product is then not saved."""
    if torch.is_grad_enabled():
        return _Gated.apply(gate, up, activation, weight, buffer)
    return _gated(gate, up, activation, weight)


def _norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    # Outside of decoding, fp32 gets the bits of transformers' norm, since some models magnify another rounding.
    if inputs.dtype == torch.float32 and not torch.is_inference_mode_enabled():
        return plain.rms_norm(inputs, weight, epsilon, offset)
    output, width = new_empty(inputs), inputs.shape[-1]
    pointers = output.data_ptr(), inputs.data_ptr(), weight.data_ptr()
    library("layers", inputs.dtype).rms_norm(*pointers, inputs.numel() // width, width, epsilon, offset)
    return output


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        ctx.constants = epsilon, offset
        ctx.save_for_backward(inputs, weight)
        return _norm(inputs, weight, epsilon, offset)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        grad_output, inputs, weight = (each.contiguous() for each in (grad_output, *ctx.saved_tensors))
        rows, grad_inputs = inputs.numel() // len(weight), new_empty(inputs)
        sums = inputs.new_zeros(-(-rows // _NORM_ROWS), len(weight), dtype=torch.float32)
        pointers = (each.data_ptr() for each in (grad_inputs, sums, grad_output, inputs, weight))
        library("layers", inputs.dtype).rms_norm_backward(*pointers, rows, len(weight), *ctx.constants)
        return grad_inputs, sums.sum(0) if ctx.needs_input_grad[1] else None, None, None


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, is_backward: bool = False) -> Tensor:
    """The result is token-major, like a projection's output, so that a gradient reaches that without a copy."""
    states, cos, sin = dense_rows(states), cos.contiguous(), sin.contiguous()
    (_, heads, tokens, width), (sequences, _, size) = states.shape, cos.shape
    output = new_empty(states, (len(states), tokens, heads, width)).transpose(1, 2).data
    pointers = output.data_ptr(), states.data_ptr(), cos.data_ptr(), sin.data_ptr()
    sizes = *states.stride()[:3], *states.shape, sequences * tokens, size
    library("layers", states.dtype).rotate(*pointers, *sizes, is_backward)
    return output


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(states, cos, sin)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        cos, sin = ctx.saved_tensors
        return _rotate(grad_output, cos, sin, is_backward=True), None, None


def _gated(gate: Tensor, up: Tensor, activation: Activation, weight: Tensor | None) -> Tensor:
    product, gate, up = new_empty(gate), dense_rows(gate.flatten(0, -2)), dense_rows(up.flatten(0, -2))
    pointers = product.data_ptr(), gate.data_ptr(), up.data_ptr()
    library("layers", gate.dtype).gated(*pointers, gate.stride(0), up.stride(0), *gate.shape, activation != "silu")
    return product if weight is None else linear(product, weight)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, activation: Activation, weight: Tensor | None, buffer: GradientBuffer | None
    ) -> Tensor:
        ctx.is_gelu, ctx.buffer = activation != "silu", buffer
        ctx.save_for_backward(gate, up, weight)
        return _gated(gate, up, activation, weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        gate, up, weight = ctx.saved_tensors
        grad_gate, grad_up = new_empty(gate), new_empty(gate)
        grad_product = grad_output if weight is None else matmul(grad_output, weight)
        grad_product = grad_product.to(gate.dtype).contiguous()  # Autocast may have chosen another dtype.
        product = new_empty(grad_product) if weight is None else grad_product
        gate, up = dense_rows(gate.flatten(0, -2)), dense_rows(up.flatten(0, -2))
        pointers = (each.data_ptr() for each in (grad_gate, grad_up, product, grad_product, gate, up))
        library("layers", gate.dtype).gated_backward(*pointers, gate.stride(0), up.stride(0), *gate.shape, ctx.is_gelu)
        grad_weight = weight_gradient(grad_output, product, ctx.buffer) if ctx.needs_input_grad[3] else None
        return grad_gate, grad_up, None, grad_weight, None
