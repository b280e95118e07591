"""RMSNorm, rotary embeddings and gated activations in Triton. `burnish.kernels.plain` has the formulas.

Each is one kernel forward and one backward, computes in fp32, and saves only its inputs. A program takes a tile of
rows. Only the model's widths are compiled in, so a new number of tokens compiles nothing. Offsets are 64-bit.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.layers import weight_gradient
from burnish.kernels.plain import Activation
from burnish.kernels.triton import Number, Pointer, launch
from burnish.utils.modules import GradientBuffer

_TILE = 2048  # The values in a program's tile, unless one row has more.
_NORM_PROGRAMS = 1024  # Each sums a part of the weight's gradient. Atomic additions would differ from run to run.


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Return `inputs` [..., width] over their root mean square, times `offset + weight`."""
    return _RMSNorm.apply(inputs.contiguous(), weight.contiguous(), epsilon, offset)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first values of `states` [batch, heads, tokens, width] by `cos` and `sin` [batch or 1, tokens, n]."""
    return _Rotate.apply(states, cos.contiguous(), sin.contiguous())


def gated(
    gate: Tensor, up: Tensor, activation: Activation, weight: Tensor | None = None, buffer: GradientBuffer | None = None
) -> Tensor:
    """Return activation(gate) * up, through a linear layer if there is a `weight`. The product is then not saved."""
    output = _Gated.apply(gate.flatten(0, -2), up.flatten(0, -2), activation, weight, buffer)
    return output.view(*gate.shape[:-1], output.shape[-1])


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        output, rows, tile = torch.empty_like(inputs), inputs.numel() // len(weight), _tile(len(weight))
        ctx.constants = {"WIDTH": len(weight), "EPSILON": epsilon, "OFFSET": offset, **tile}
        ctx.save_for_backward(inputs, weight)
        launch(_norm_kernel, (triton.cdiv(rows, tile["ROWS"]),), output, inputs, weight, rows, **ctx.constants)
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        inputs, weight = (saved.contiguous() for saved in ctx.saved_tensors)  # Offloading may change strides.
        rows, is_trained = inputs.numel() // len(weight), ctx.needs_input_grad[1]
        programs = min(triton.cdiv(rows, ctx.constants["ROWS"]), _NORM_PROGRAMS)
        grad_inputs = torch.empty_like(inputs)
        sums = inputs.new_empty(programs if is_trained else 1, len(weight), dtype=torch.float32)
        arguments = grad_inputs, sums, grad_output.contiguous(), inputs, weight, rows
        launch(_norm_backward_kernel, (programs,), *arguments, TRAINED=is_trained, **ctx.constants)
        return grad_inputs, sums.sum(0) if is_trained else None, None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _launch_rotation(states, cos, sin, is_backward=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        cos, sin = (saved.contiguous() for saved in ctx.saved_tensors)
        return _launch_rotation(grad_output, cos, sin, is_backward=True), None, None


def _launch_rotation(states: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    """The result is token-major, like a projection's output, so that a gradient reaches that without a copy."""
    states = states if states.stride(3) == 1 else states.contiguous()
    batch, heads, tokens, width = states.shape
    output = states.new_empty_strided(states.shape, (tokens * heads * width, width, heads * width, 1))
    rows, half, tile = batch * tokens * heads, cos.shape[2] // 2, _tile(width)
    launch(
        _rotation_kernel, (triton.cdiv(rows, tile["ROWS"]),),
        output, states, cos, sin, *states.stride()[:3], rows, tokens, len(cos) * tokens,
        HEADS=heads, WIDTH=width, HALF=half, HALF_BLOCK=triton.next_power_of_2(half), BACKWARD=is_backward, **tile,
    )  # fmt: skip
    return output


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, activation: Activation, weight: Tensor | None, buffer: GradientBuffer | None
    ) -> Tensor:
        ctx.activation, ctx.buffer = activation, buffer
        ctx.save_for_backward(gate, up, weight)
        product = gate.new_empty(gate.shape)
        _launch_gate(gate, up, activation, product)
        return product if weight is None else F.linear(product, weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        gate, up, weight = ctx.saved_tensors
        grad_product = grad_output.contiguous() if weight is None else grad_output @ weight
        grad_gate, grad_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        product = gate.new_empty(gate.shape) if ctx.needs_input_grad[3] else None
        _launch_gate(gate, up, ctx.activation, product, grad_product, grad_gate, grad_up)
        grad_weight = None if product is None else weight_gradient(grad_output, product, ctx.buffer)
        return grad_gate, grad_up, None, grad_weight, None


def _launch_gate(gate: Tensor, up: Tensor, activation: Activation, product: Tensor | None, *gradients: Tensor) -> None:
    gate, up = (half if half.stride(1) == 1 else half.contiguous() for half in (gate, up))  # Rows may have gaps.
    rows, width = gate.shape
    tile = _tile(min(width, _TILE // 2))
    launch(
        _gate_kernel, (triton.cdiv(rows, tile["ROWS"]), triton.cdiv(width, tile["BLOCK"])),
        gate, up, gate.stride(0), up.stride(0), rows, product, *(gradients or (None, None, None)),
        WIDTH=width, GELU=activation == "gelu_tanh", **tile,
    )  # fmt: skip


def _tile(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"ROWS": max(_TILE // block, 1), "BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}


@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    out_ptr: Pointer, x_ptr: Pointer, weight_ptr: Pointer, rows: Number,
    WIDTH: tl.constexpr, EPSILON: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    place, is_inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    weight = tl.load(weight_ptr + column, mask=column < WIDTH, other=0.0).to(tl.float32) + OFFSET
    x = tl.load(x_ptr + place, mask=is_inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + EPSILON)
    tl.store(out_ptr + place, x * scale * weight, mask=is_inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    grad_x_ptr: Pointer, sums_ptr: Pointer, grad_ptr: Pointer, x_ptr: Pointer, weight_ptr: Pointer, rows: Number,
    TRAINED: tl.constexpr,
    WIDTH: tl.constexpr, EPSILON: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, column = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    weight = tl.load(weight_ptr + column, mask=column < WIDTH, other=0.0).to(tl.float32) + OFFSET
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        place, is_inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        x = tl.load(x_ptr + place, mask=is_inside, other=0.0).to(tl.float32)
        grad = tl.load(grad_ptr + place, mask=is_inside, other=0.0).to(tl.float32)
        scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + EPSILON), 0.0)
        normed, grad_normed = x * scale, grad * weight
        along = tl.sum(grad_normed * normed, 1)[:, None] / WIDTH
        tl.store(grad_x_ptr + place, (grad_normed - normed * along) * scale, mask=is_inside)
        grad_weight += grad * normed
    if TRAINED:
        tl.store(sums_ptr + program * WIDTH + column, tl.sum(grad_weight, 0)[None, :], mask=column < WIDTH)


@triton.jit(do_not_specialize=["rows", "tokens", "angles"])
def _rotation_kernel(
    out_ptr: Pointer, x_ptr: Pointer, cos_ptr: Pointer, sin_ptr: Pointer,
    batch_stride: Number, head_stride: Number, token_stride: Number, rows: Number, tokens: Number, angles: Number,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token. `angles` is the number of tokens that cos and sin have."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    token, is_inside = row // HEADS, (row < rows) & (column < HALF)
    source = x_ptr + (token // tokens).to(tl.int64) * batch_stride + (token % tokens).to(tl.int64) * token_stride
    source += (row % HEADS).to(tl.int64) * head_stride
    target = out_ptr + row.to(tl.int64) * WIDTH
    angle = (token % angles).to(tl.int64) * (2 * HALF) + column
    cos_1 = tl.load(cos_ptr + angle, mask=is_inside, other=0.0).to(tl.float32)
    cos_2 = tl.load(cos_ptr + angle + HALF, mask=is_inside, other=0.0).to(tl.float32)
    sin_1 = tl.load(sin_ptr + angle, mask=is_inside, other=0.0).to(tl.float32)
    sin_2 = tl.load(sin_ptr + angle + HALF, mask=is_inside, other=0.0).to(tl.float32)
    if BACKWARD:  # This transposes the rotation.
        sin_1, sin_2 = -sin_2, -sin_1
    x_1 = tl.load(source + column, mask=is_inside, other=0.0).to(tl.float32)
    x_2 = tl.load(source + column + HALF, mask=is_inside, other=0.0).to(tl.float32)
    tl.store(target + column, x_1 * cos_1 - x_2 * sin_1, mask=is_inside)
    tl.store(target + column + HALF, x_2 * cos_2 + x_1 * sin_2, mask=is_inside)
    if 2 * HALF < WIDTH:
        rest = tl.arange(0, BLOCK)[None, :]
        is_kept = (row < rows) & (rest >= 2 * HALF) & (rest < WIDTH)
        tl.store(target + rest, tl.load(source + rest, mask=is_kept), mask=is_kept)


@triton.jit(do_not_specialize=["rows"])
def _gate_kernel(
    gate_ptr: Pointer, up_ptr: Pointer, gate_stride: Number, up_stride: Number, rows: Number,
    product_ptr: Pointer, grad_ptr: Pointer, grad_gate_ptr: Pointer, grad_up_ptr: Pointer,
    WIDTH: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write the product, the gradients or both. What is not wanted has None for a pointer."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    place, is_inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    gate = tl.load(gate_ptr + row * gate_stride + column, mask=is_inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + column, mask=is_inside, other=0.0).to(tl.float32)
    # Both activations are gate * sigmoid(z), since (1 + tanh(z / 2)) / 2 is sigmoid(z).
    if GELU:
        z = 1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate)
        slope = 1.5957691216057308 * (1.0 + 0.134145 * gate * gate)
    else:
        z = gate
        slope = 1.0
    sigmoid = tl.sigmoid(z)
    if product_ptr is not None:
        tl.store(product_ptr + place, gate * sigmoid * up, mask=is_inside)
    if grad_ptr is not None:
        grad = tl.load(grad_ptr + place, mask=is_inside, other=0.0).to(tl.float32)
        tl.store(grad_gate_ptr + place, grad * up * sigmoid * (1.0 + gate * (1.0 - sigmoid) * slope), mask=is_inside)
        tl.store(grad_up_ptr + place, grad * gate * sigmoid, mask=is_inside)
