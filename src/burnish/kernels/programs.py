"""The Triton programs behind `tiles_triton`. Each takes one row of a tile, in blocks of columns.

A head's part of the arguments is: its product and that tensor's row stride, `shift` (the bias, with -inf at
suppressed tokens), and the factors before and after the soft cap's tanh. All sums are fp32 and all offsets 64-bit.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor


@triton.jit
def _logits(
    product: Pointer, shift: Pointer, columns: Number, width: Number, inner: Number, outer: Number, CAP: tl.constexpr
) -> tuple[Number, Number]:
    """With their derivative by the product. Beyond the width they are below even an impossible one."""
    inside = columns < width
    bias = tl.load(shift + columns, mask=inside, other=0.0)
    x = tl.load(product + columns, mask=inside, other=0.0).to(tl.float32) + bias
    x = tl.where(x < -1e30, -1e30, x) * inner
    slope = tl.zeros_like(x) + inner * outer
    if CAP:
        decay = tl.exp(-2.0 * tl.abs(x))
        x = tl.where(x < 0, -1.0, 1.0) * (1.0 - decay) / (1.0 + decay)
        slope = slope * (1.0 - x * x)
    is_banned = bias < -1e35
    x = tl.where(is_banned, -1e30, x * outer)
    return tl.where(inside, x, -2e37), tl.where(is_banned, 0.0, slope)


@triton.jit
def _parts(student: Number, teacher: Number, beta: Number, KIND: tl.constexpr) -> tuple[Number, Number]:
    """As in `tiles`. KIND is 0 or 1 if beta is, else 2."""
    if KIND == 0:
        share = tl.exp(teacher) * (teacher - student)
        derivative = -tl.exp(teacher)
    elif KIND == 1:
        share = tl.exp(student) * (student - teacher)
        derivative = share
    else:
        larger = tl.maximum(student, teacher)
        mixture = larger + tl.log((1.0 - beta) * tl.exp(student - larger) + beta * tl.exp(teacher - larger))
        derivative = (1.0 - beta) * tl.exp(student) * (student - mixture)
        share = derivative + beta * tl.exp(teacher) * (teacher - mixture)
    return share, derivative


@triton.jit
def statistics(
    out: Pointer, rows: Number, width: Number, offsets: Pointer,
    product: Pointer, stride: Number, shift: Pointer, inner: Number, outer: Number, CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(offsets + row)
    peak, mass, moment, total, picked, hit = -1e37, 0.0, 0.0, 0.0, 0.0, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, _slope = _logits(product + row * stride, shift, columns, width, inner, outer, CAP)
        largest = tl.max(x, 0)
        first = tl.min(tl.where(x == largest, columns, width), 0)
        hit = tl.where(largest > peak, (first == target).to(tl.float32), hit)
        new_peak = tl.maximum(peak, largest)
        rescale = tl.exp(peak - new_peak)
        weights = tl.exp(x - new_peak)
        moment = (moment + (peak - new_peak) * mass) * rescale + tl.sum(weights * (x - new_peak), 0)
        mass = mass * rescale + tl.sum(weights, 0)
        peak = new_peak
        total += tl.sum(tl.where(columns < width, x, 0.0), 0)
        picked += tl.sum(tl.where((columns == target) & (columns < width), x, 0.0), 0)
    tl.store(out + row * 6, peak)
    tl.store(out + row * 6 + 1, mass)
    tl.store(out + row * 6 + 2, moment)
    tl.store(out + row * 6 + 3, total)
    tl.store(out + row * 6 + 4, picked)
    tl.store(out + row * 6 + 5, hit)


@triton.jit
def score_gradient(
    out: Pointer, rows: Number, width: Number, offsets: Pointer, values: Pointer,
    product: Pointer, stride: Number, shift: Pointer, inner: Number, outer: Number, CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`values` is [5, rows]: the normaliser's two parts, the entropy, and the upstream of log-prob and of entropy."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(offsets + row)
    peak, rest, entropy = tl.load(values + row), tl.load(values + rows + row), tl.load(values + 2 * rows + row)
    of_logprob, of_entropy = tl.load(values + 3 * rows + row), tl.load(values + 4 * rows + row)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, slope = _logits(product + row * stride, shift, columns, width, inner, outer, CAP)
        logprobs = x - peak - rest
        chances = tl.exp(logprobs)
        gradient = of_logprob * (tl.where(columns == target, 1.0, 0.0) - chances)
        gradient -= of_entropy * (chances * (logprobs + entropy))
        tl.store(out + row * width + columns, gradient * slope, mask=columns < width)


@triton.jit
def divergence(
    out: Pointer, rows: Number, width: Number, beta: Number, values: Pointer,
    product: Pointer, stride: Number, shift: Pointer, inner: Number, outer: Number, CAP: tl.constexpr,
    product_2: Pointer, stride_2: Number, shift_2: Pointer, inner_2: Number, outer_2: Number, CAP_2: tl.constexpr,
    KIND: tl.constexpr, BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`values` holds the student's and the teacher's normalisers, and for backward the pull and the upstream."""
    row = tl.program_id(0).to(tl.int64)
    peak, rest = tl.load(values + row), tl.load(values + rows + row)
    peak_2, rest_2 = tl.load(values + 2 * rows + row), tl.load(values + 3 * rows + row)
    total, pull, entropy = 0.0, 0.0, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, slope = _logits(product + row * stride, shift, columns, width, inner, outer, CAP)
        y, _slope = _logits(product_2 + row * stride_2, shift_2, columns, width, inner_2, outer_2, CAP_2)
        student = x - peak - rest
        share, derivative = _parts(student, y - peak_2 - rest_2, beta, KIND)
        if BACKWARD:
            gradient = derivative - tl.exp(student) * tl.load(values + 4 * rows + row)
            gradient *= slope * tl.load(values + 5 * rows + row)
            tl.store(out + row * width + columns, gradient, mask=columns < width)
        else:
            total += tl.sum(share, 0)
            pull += tl.sum(derivative, 0)
            entropy -= tl.sum(tl.exp(student) * student, 0)
    if not BACKWARD:
        tl.store(out + row * 3, total)
        tl.store(out + row * 3 + 1, pull)
        tl.store(out + row * 3 + 2, entropy)
