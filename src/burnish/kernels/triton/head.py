"""The five functions of `tiles` in Triton. Each is one matmul, and one kernel that reads its result once.

A program takes one row of a tile, in blocks of columns. A head is passed as its `kernel_arguments`.
Sums are fp32 and offsets are 64-bit. Names that end in `_2` belong to the teacher.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.head import Distribution, LMHead
from burnish.kernels.triton import Number, Pointer, launch

_for_any_rows = triton.jit(do_not_specialize=["rows"])  # Otherwise, some numbers of rows would compile again.


def softmax_sums(head: LMHead, hidden: Tensor, tile: slice) -> Tensor:
    return statistics(head, hidden, tile, hidden.new_zeros(len(hidden), dtype=torch.long))[:2]


def statistics(head: LMHead, hidden: Tensor, tile: slice, targets: Tensor) -> Tensor:
    out = hidden.new_empty(len(hidden), 6, dtype=torch.float32)
    return _launch(_statistics_kernel, out, tile, targets - tile.start, *head.kernel_arguments(hidden, tile)).T


def score_gradient(
    model: Distribution, tile: slice, targets: Tensor, entropy: Tensor,
    grad_logps: Tensor, grad_entropy: Tensor | None, grad_mean: Tensor | None = None,
) -> Tensor:  # fmt: skip
    values = model.gradient_terms(entropy, grad_logps, grad_entropy, grad_mean)
    x, *rest = model.head.kernel_arguments(model.hidden, tile)
    return _launch(_score_gradient_kernel, x.new_empty(x.shape), tile, targets - tile.start, values, x, *rest)


def divergence_sums(student: Distribution, teacher: Distribution, tile: slice, beta: float) -> Tensor:
    out = student.hidden.new_empty(len(student.hidden), 3, dtype=torch.float32)
    return _launch_divergence(out, student, teacher, tile, beta).T


def divergence_gradient(
    student: Distribution, teacher: Distribution, tile: slice, beta: float, derivative_sum: Tensor, grad_output: Tensor
) -> Tensor:
    out = student.hidden.new_empty(len(student.hidden), tile.stop - tile.start)
    return _launch_divergence(out, student, teacher, tile, beta, derivative_sum, grad_output)


def _launch_divergence(
    out: Tensor, student: Distribution, teacher: Distribution, tile: slice, beta: float, *backward_inputs: Tensor
) -> Tensor:
    values = torch.stack([*student.logsumexp, *teacher.logsumexp, *backward_inputs])
    heads = student.head.kernel_arguments(student.hidden, tile) + teacher.head.kernel_arguments(teacher.hidden, tile)
    kind = int(beta) if beta in (0, 1) else 2
    return _launch(_divergence_kernel, out, tile, float(beta), values, *heads, kind, bool(backward_inputs))


def _launch(kernel: triton.JITFunction, out: Tensor, tile: slice, *arguments: object) -> Tensor:
    launch(kernel, (len(out),), out, len(out), tile.stop - tile.start, *arguments, BLOCK=1024)
    return out


@triton.jit
def _logits(
    x_ptr: Pointer, bias_ptr: Pointer, columns: Number, width: Number, inner: Number, outer: Number, CAP: tl.constexpr
) -> tuple[Number, Number]:
    """Return the logits and their slope. Columns beyond the width get less than a suppressed token."""
    is_inside = columns < width
    bias = tl.load(bias_ptr + columns, mask=is_inside, other=0.0)
    x = tl.load(x_ptr + columns, mask=is_inside, other=0.0).to(tl.float32) + bias
    x = tl.where(x < -1e30, -1e30, x) * inner
    slope = tl.zeros_like(x) + inner * outer
    if CAP:
        decay = tl.exp(-2.0 * tl.abs(x))
        x = tl.where(x < 0, -1.0, 1.0) * (1.0 - decay) / (1.0 + decay)
        slope = slope * (1.0 - x * x)
    is_suppressed = bias < -1e35
    x = tl.where(is_suppressed, -1e30, x * outer)
    return tl.where(is_inside, x, -2e37), tl.where(is_suppressed, 0.0, slope)


@triton.jit
def _divergence_terms(student: Number, teacher: Number, beta: Number, KIND: tl.constexpr) -> tuple[Number, Number]:
    """Mirror the function of this name in `tiles`. KIND is beta if that is 0 or 1, and else 2."""
    if KIND == 0:
        terms = tl.exp(teacher) * (teacher - student)
        derivative = -tl.exp(teacher)
    elif KIND == 1:
        terms = tl.exp(student) * (student - teacher)
        derivative = terms
    else:
        larger = tl.maximum(student, teacher)
        mixture = larger + tl.log((1.0 - beta) * tl.exp(student - larger) + beta * tl.exp(teacher - larger))
        derivative = (1.0 - beta) * tl.exp(student) * (student - mixture)
        terms = derivative + beta * tl.exp(teacher) * (teacher - mixture)
    return terms, derivative


@_for_any_rows
def _statistics_kernel(
    out: Pointer, rows: Number, width: Number, targets: Pointer,
    x_ptr: Pointer, stride: Number, bias_ptr: Pointer, inner: Number, outer: Number, CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    maximum, sum_exp, moment, total, target_logit, hit = -1e37, 0.0, 0.0, 0.0, 0.0, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, _slope = _logits(x_ptr + row * stride, bias_ptr, columns, width, inner, outer, CAP)
        block_max = tl.max(x, 0)
        first = tl.min(tl.where(x == block_max, columns, width), 0)
        hit = tl.where(block_max > maximum, (first == target).to(tl.float32), hit)
        new_maximum = tl.maximum(maximum, block_max)
        rescale = tl.exp(maximum - new_maximum)
        weights = tl.exp(x - new_maximum)
        moment = (moment + (maximum - new_maximum) * sum_exp) * rescale + tl.sum(weights * (x - new_maximum), 0)
        sum_exp = sum_exp * rescale + tl.sum(weights, 0)
        maximum = new_maximum
        total += tl.sum(tl.where(columns < width, x, 0.0), 0)
        target_logit += tl.sum(tl.where((columns == target) & (columns < width), x, 0.0), 0)
    tl.store(out + row * 6, maximum)
    tl.store(out + row * 6 + 1, sum_exp)
    tl.store(out + row * 6 + 2, moment)
    tl.store(out + row * 6 + 3, total)
    tl.store(out + row * 6 + 4, target_logit)
    tl.store(out + row * 6 + 5, hit)


@_for_any_rows
def _score_gradient_kernel(
    out: Pointer, rows: Number, width: Number, targets: Pointer, values: Pointer,
    x_ptr: Pointer, stride: Number, bias_ptr: Pointer, inner: Number, outer: Number, CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`values` is [7, rows]: both parts of the log-sum-exp, the entropy, three gradients, and the last per token."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    maximum, remainder, entropy = tl.load(values + row), tl.load(values + rows + row), tl.load(values + 2 * rows + row)
    grad_logprob, grad_entropy = tl.load(values + 3 * rows + row), tl.load(values + 4 * rows + row)
    grad_mean, per_token = tl.load(values + 5 * rows + row), tl.load(values + 6 * rows + row)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, slope = _logits(x_ptr + row * stride, bias_ptr, columns, width, inner, outer, CAP)
        logprobs = x - maximum - remainder
        probs = tl.exp(logprobs)
        gradient = grad_logprob * (tl.where(columns == target, 1.0, 0.0) - probs)
        gradient -= grad_entropy * (probs * (logprobs + entropy))
        gradient += per_token - grad_mean * probs
        tl.store(out + row * width + columns, gradient * slope, mask=columns < width)


@_for_any_rows
def _divergence_kernel(
    out: Pointer, rows: Number, width: Number, beta: Number, values: Pointer,
    x_ptr: Pointer, stride: Number, bias_ptr: Pointer, inner: Number, outer: Number, CAP: tl.constexpr,
    x_ptr_2: Pointer, stride_2: Number, bias_ptr_2: Pointer, inner_2: Number, outer_2: Number, CAP_2: tl.constexpr,
    KIND: tl.constexpr, BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`values` holds both log-sum-exps and, for the backward pass, `derivative_sum` and `grad_output`."""
    row = tl.program_id(0).to(tl.int64)
    maximum, remainder = tl.load(values + row), tl.load(values + rows + row)
    maximum_2, remainder_2 = tl.load(values + 2 * rows + row), tl.load(values + 3 * rows + row)
    total, derivative_sum, entropy = 0.0, 0.0, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, slope = _logits(x_ptr + row * stride, bias_ptr, columns, width, inner, outer, CAP)
        y, _slope = _logits(x_ptr_2 + row * stride_2, bias_ptr_2, columns, width, inner_2, outer_2, CAP_2)
        student = x - maximum - remainder
        terms, derivative = _divergence_terms(student, y - maximum_2 - remainder_2, beta, KIND)
        if BACKWARD:
            gradient = derivative - tl.exp(student) * tl.load(values + 4 * rows + row)
            gradient *= slope * tl.load(values + 5 * rows + row)
            tl.store(out + row * width + columns, gradient, mask=columns < width)
        else:
            total += tl.sum(terms, 0)
            derivative_sum += tl.sum(derivative, 0)
            entropy -= tl.sum(tl.exp(student) * student, 0)
    if not BACKWARD:
        tl.store(out + row * 3, total)
        tl.store(out + row * 3 + 1, derivative_sum)
        tl.store(out + row * 3 + 2, entropy)
