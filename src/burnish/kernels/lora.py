"""A frozen linear layer and its LoRA update as one function, in which the matmuls do the scaling and the adding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.layers import add_matmul, linear, matmul, scaled_matmul


class LoRALinear(torch.autograd.Function):
    """base(inputs) + scale * dropped @ A.T @ B.T, for inputs of [rows, width].

    `dropped` is the inputs after dropout, or None without it. `unpack(weight)` is the matrix of `base`.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, dropped: Tensor | None, lora_A: Tensor, lora_B: Tensor, scale: float,
        base: Callable[[Tensor], Tensor], weight: Tensor, unpack: Callable[[Tensor], Tensor],
    ) -> Tensor:  # fmt: skip
        adapted = inputs if dropped is None else dropped
        low_rank = linear(adapted, lora_A)
        ctx.scale, ctx.unpack, ctx.has_dropout = scale, unpack, dropped is not None
        ctx.save_for_backward(adapted, low_rank, lora_A, lora_B, weight)
        return add_matmul(base(inputs), low_rank, lora_B.T, scale)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        adapted, low_rank, lora_A, lora_B, weight = ctx.saved_tensors
        for_inputs, for_dropped, for_A, for_B = ctx.needs_input_grad[:4]
        grad_low_rank = scaled_matmul(grad_output, lora_B, ctx.scale)
        grad_inputs = None
        if for_inputs:
            matrix = ctx.unpack(weight)  # A quantized layer may compute in a dtype of its own.
            grad_inputs = matmul(grad_output.to(matrix.dtype), matrix).to(grad_output.dtype)
        if grad_inputs is not None and not ctx.has_dropout:
            add_matmul(grad_inputs, grad_low_rank, lora_A)
        grad_dropped = matmul(grad_low_rank, lora_A) if for_dropped else None
        grad_A = matmul(grad_low_rank.T, adapted) if for_A else None
        grad_B = scaled_matmul(grad_output.T, low_rank, ctx.scale) if for_B else None
        return grad_inputs, grad_dropped, grad_A, grad_B, None, None, None, None
