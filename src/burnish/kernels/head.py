"""An output head that runs one tile of the vocabulary at a time.

No more than a tile of logits ever exists: a forward pass keeps a few statistics of each, and the
backward pass computes it again. Tiling the vocabulary, not the tokens, makes each part of the weight's
gradient one product that is written once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import CustomOpDef

from burnish.kernels.layers import linear, suits_onednn
from burnish.utils.modules import GradientBuffer

# Logits in a tile: within a CPU's cache, and enough to fill an accelerator.
_CPU_TILE = 1 << 18
_ACCELERATOR_TILE = 1 << 27
_CPU_ROWS = 1024  # a tile has at least 512 columns, and large ones leave holes in the heap
IMPOSSIBLE = -1e30  # finite, so that a probability of zero times its logit is zero


@dataclass(frozen=True)
class LMHead:
    """logits = softcap(scale * (hidden @ weight.T + bias)) / temperature

    Without a weight, the hidden states stand for that product.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    suppressed: Sequence[int] = ()  # tokens that get no probability
    weight_grad: GradientBuffer | None = None

    def flat(self) -> tuple[Any, ...]:
        """The fields, as an operator takes them."""
        return self.weight, self.bias, self.scale, self.softcap, self.temperature, list(self.suppressed)

    def width(self, hidden: Tensor) -> int:
        return hidden.shape[1] if self.weight is None else self.weight.shape[0]

    def tiles(self, hidden: Tensor) -> Iterator[slice]:
        budget = _CPU_TILE if hidden.device.type == "cpu" else _ACCELERATOR_TILE
        size, width = max(budget // max(len(hidden), 1) // 256, 2) * 256, self.width(hidden)
        return (slice(start, min(start + size, width)) for start in range(0, width, size))

    def product(self, hidden: Tensor, tile: slice) -> Tensor:
        return hidden[:, tile] if self.weight is None else linear(hidden, self.weight[tile])

    def ban(self, values: Tensor, tile: slice, fill: float) -> Tensor:
        """Overwrite the suppressed tokens' columns of a tile."""
        columns = tuple(token - tile.start for token in self.suppressed if tile.start <= token < tile.stop)
        return values.index_fill_(-1, _placed(columns, values.device), fill) if columns else values

    def logits(self, hidden: Tensor, tile: slice | None = None) -> Tensor:
        """A new fp32 tensor of logits. It is made in place, so autograd cannot follow it."""
        tile = tile or slice(0, self.width(hidden))
        logits = self.product(hidden, tile).to(torch.float32, copy=self.weight is None)
        if self.bias is not None:
            logits += self.bias[tile]
        if self.weight is None or self.bias is not None:  # a mask of -inf can come in by either
            logits.clamp_(min=IMPOSSIBLE)
        if self.softcap is not None:
            logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        elif self.scale != self.temperature:
            logits *= self.scale / self.temperature
        return self.ban(logits, tile, IMPOSSIBLE)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of the logits by the linear layer's output."""
        if self.softcap is None:
            return self.scale / self.temperature
        tanh = (logits * (self.temperature / self.softcap)).clamp_(min=-1)
        return tanh.square_().neg_().add_(1).mul_(self.scale / self.temperature)


class Side(NamedTuple):
    """A model's logits at some positions, with their log-sum-exp."""

    head: LMHead
    hidden: Tensor
    normaliser: Tensor  # [2, positions]: the largest logit and the rest, which added would lose digits


def row_parts(hidden: Tensor) -> list[slice]:
    """The positions that go through the tiles together."""
    size = _CPU_ROWS if hidden.is_cpu else max(len(hidden), 1)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


class HeadGradient:
    """Collects the gradients of a head's inputs from those of its linear layer's output, tile by tile.

    The weight's is added to `total` if there is one, and never held whole.
    """

    def __init__(self, head: LMHead, hidden: Tensor, needs_weight: bool, total: Tensor | None = None) -> None:
        self._head, self._hidden, self._is_returned = head, hidden, needs_weight and total is None
        self._of_hidden = hidden.new_zeros(hidden.shape, dtype=hidden.dtype if head.weight is None else torch.float32)
        self._of_weight = total if needs_weight else None
        if self._is_returned and head.weight is not None:
            is_summed = len(row_parts(hidden)) > 1
            self._of_weight = head.weight.new_zeros(head.weight.shape, dtype=torch.float32 if is_summed else None)
        self._of_bias = hidden.new_zeros(0 if head.bias is None else len(head.bias), dtype=torch.float32)

    def add(self, rows: slice, tile: slice, gradient: Tensor) -> None:
        weight = self._head.weight
        if self._head.bias is not None:
            self._of_bias[tile] += gradient.sum(0, dtype=torch.float32)
        if weight is None:
            self._of_hidden[rows, tile] = gradient
            return
        gradient = gradient.to(weight.dtype)
        _add_product(self._of_hidden[rows], gradient, weight[tile])
        if self._of_weight is not None:
            _add_product(self._of_weight[tile], gradient.T, self._hidden[rows])

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        """Of the hidden states, the weight and the bias. An operator cannot return None, so a missing one is empty."""
        hidden, weight, bias = self._hidden, self._head.weight, self._head.bias
        of_weight = hidden.new_empty(0)
        if self._is_returned and self._of_weight is not None and weight is not None:
            of_weight = self._of_weight.to(weight.dtype)
        return self._of_hidden.to(hidden.dtype), of_weight, self._of_bias.to((hidden if bias is None else bias).dtype)


def register_backward(
    operator: CustomOpDef, name: str, compute_gradients: Callable[..., tuple[Tensor, Tensor, Tensor]]
) -> Callable[..., tuple[Tensor, ...]]:
    """Make a head operator differentiable, and return a version of it that takes `LMHead.weight_grad` last.

    The operator's inputs begin with the hidden states, the weight and the bias. Its outputs are differentiable vectors
    [positions] and then a matrix of statistics. `compute_gradients` takes those inputs, the statistics, the vectors'
    gradients and the last two arguments of `HeadGradient`.
    """
    backward_operator = torch.library.custom_op(name, compute_gradients, mutates_args=())

    @backward_operator.register_fake
    def gradient_shapes(
        hidden: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: object
    ) -> tuple[Tensor, ...]:
        *_, needs_weight_grad, _ = rest
        inputs = hidden, weight if needs_weight_grad else None, bias
        return tuple(hidden.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs)

    def setup_context(ctx: Any, inputs: Sequence[object], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in inputs), output[-1])
        ctx.options = {index: value for index, value in enumerate(inputs) if not torch.is_tensor(value)}
        ctx.weight_grad = None
        ctx.mark_non_differentiable(output[-1])
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, grad_output: Tensor | None, *other_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = [ctx.options.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors)]
        arguments = *saved, torch.zeros_like(saved[-1][0]) if grad_output is None else grad_output, *other_grads[:-1]
        is_needed = list(ctx.needs_input_grad)
        if is_needed[1] and ctx.weight_grad is not None:  # An operator may not write to its input, so bypass it.
            gradients = compute_gradients(*arguments, True, ctx.weight_grad.total())
            is_needed[1] = False
        else:
            gradients = backward_operator(*arguments, is_needed[1], None)
        return tuple(gradient if needed else None for gradient, needed in zip_longest(gradients, is_needed))

    class WithBuffer(torch.autograd.Function):
        """The same formula outside the operator, whose schema has no type for a `GradientBuffer`."""

        @staticmethod
        def forward(ctx: Any, *inputs: object) -> tuple[Tensor, ...]:
            output = operator(*inputs[:-1])
            setup_context(ctx, inputs[:-1], output)
            ctx.weight_grad = inputs[-1]
            return output

        @staticmethod
        def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
            return backward(ctx, *grad_outputs)

    operator.register_autograd(backward, setup_context=setup_context)
    return lambda *inputs: operator(*inputs[:-1]) if inputs[-1] is None else WithBuffer.apply(*inputs)


@lru_cache(maxsize=256)
def _placed(columns: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, because a copy to an accelerator waits for all its work."""
    return torch.tensor(columns, device=device)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype and not suits_onednn(right):
        total.addmm_(left, right)
    else:
        total += linear(left, right.T)
