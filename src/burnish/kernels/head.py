"""An LM head that runs one tile of the vocabulary at a time, and the backward pass that its operators share.

The forward pass keeps a few statistics of every tile of logits, and the backward pass recomputes the tile. Tiling the
vocabulary rather than the tokens makes every part of the weight's gradient one matmul that is written once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import CustomOpDef

from burnish.kernels.autograd import Gradients, first_order
from burnish.kernels.layers import add_matmul, linear
from burnish.utils.modules import GradientBuffer

_CPU_TILE = 1 << 20  # This many logits fit in a CPU's cache.
_ACCELERATOR_TILE = 1 << 27  # This many keep an accelerator busy.
_CPU_ROWS = 1024  # A tile has at least 512 columns, and large tiles fragment the heap.
MIN_LOGIT = -1e30  # It is finite, so that a probability of zero times its logit is zero.


@dataclass(frozen=True)
class LMHead:
    """logits = softcap(scale * (hidden @ weight.T + bias)) / temperature

    The matmul runs in the dtype of `hidden`. Without a weight, `hidden` is taken to be its result.
    """

    weight: Tensor | None = None  # [vocabulary, hidden size]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    suppressed: Sequence[int] = ()  # These tokens get no probability.
    weight_grad: GradientBuffer | None = None  # If set, backward adds the weight's gradient here, bypassing autograd.

    def as_arguments(self) -> tuple[object, ...]:
        """Return the first six fields, as an operator takes them."""
        return self.weight, self.bias, self.scale, self.softcap, self.temperature, list(self.suppressed)

    def vocab_size(self, hidden: Tensor) -> int:
        """Return the number of logits at a position."""
        return hidden.shape[1] if self.weight is None else self.weight.shape[0]

    def tiles(self, hidden: Tensor) -> Iterator[slice]:
        """Split the vocabulary into tiles whose size suits the device and the number of positions."""
        budget = _CPU_TILE if hidden.is_cpu else _ACCELERATOR_TILE
        size = max(budget // max(len(hidden), 1) // 256, 2) * 256
        width = self.vocab_size(hidden)
        return (slice(start, min(start + size, width)) for start in range(0, width, size))

    def project(self, hidden: Tensor, tile: slice) -> Tensor:
        """Return `hidden @ weight.T` for one tile, [positions, tile]."""
        return hidden[:, tile] if self.weight is None else linear(hidden, self.weight[tile].to(hidden.dtype))

    def fill_suppressed(self, values: Tensor, tile: slice, fill: float) -> Tensor:
        """Overwrite the suppressed tokens' columns of `values` [..., tile] in place."""
        columns = tuple(token - tile.start for token in self.suppressed if tile.start <= token < tile.stop)
        return values.index_fill_(-1, _index_tensor(columns, values.device), fill) if columns else values

    def logits(self, hidden: Tensor, tile: slice | None = None) -> Tensor:
        """Return new fp32 logits [positions, tile or vocabulary], which are not differentiable."""
        tile = tile or slice(0, self.vocab_size(hidden))
        logits = self.project(hidden, tile).to(torch.float32, copy=self.weight is None)
        if self.bias is not None:
            logits += self.bias[tile]
        if self.weight is None or self.bias is not None:  # Either may hold a mask of -inf.
            logits.clamp_(min=MIN_LOGIT)
        if self.softcap is not None:
            logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        elif self.scale != self.temperature:
            logits *= self.scale / self.temperature
        return self.fill_suppressed(logits, tile, MIN_LOGIT)

    def kernel_arguments(self, hidden: Tensor, tile: slice) -> tuple[Tensor, int, Tensor, float, float, bool]:
        """Return a tile as a kernel takes it: the matmul's result and its row stride, the bias (-inf at suppressed
        tokens), the factors inside and outside the soft cap's tanh, and whether there is one."""
        x = self.project(hidden, tile)
        x = x if x.stride(1) == 1 else x.contiguous()
        bias = x.new_zeros(x.shape[1], dtype=torch.float32)
        if self.bias is not None:
            bias.copy_(self.bias[tile]).clamp_(min=MIN_LOGIT)
        self.fill_suppressed(bias, tile, -torch.inf)
        cap = self.softcap or 1.0
        return x, x.stride(0), bias, self.scale / cap, cap / self.temperature, self.softcap is not None

    def logits_of(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Return the fp32 logits of a few `tokens` [targets, count], with gradients. None counts as suppressed."""
        if self.weight is None:
            logits = hidden.gather(1, tokens).float().clamp(min=MIN_LOGIT)
        else:
            # Where the loop has a buffer, it takes a sparse gradient, which spares a tensor of the weight's size.
            is_sparse = self.weight_grad is not None and self.weight.is_cpu and self.weight.dtype != torch.float16
            rows = F.embedding(tokens, self.weight, sparse=is_sparse)
            logits = torch.einsum("tw,tcw->tc", hidden.float(), rows.float())
            logits = logits.to(hidden.dtype).float()  # `project` rounds so too.
        logits = (logits if self.bias is None else logits + self.bias[tokens]) * self.scale
        return (logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap) / self.temperature

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return the derivative of the logits with respect to the linear layer's output."""
        if self.softcap is None:
            return self.scale / self.temperature
        tanh = (logits * (self.temperature / self.softcap)).clamp_(min=-1)
        return tanh.square_().neg_().add_(1).mul_(self.scale / self.temperature)


class Distribution(NamedTuple):
    """What it takes to compute any tile of a model's next-token log-probabilities."""

    head: LMHead
    hidden: Tensor
    logsumexp: Tensor  # [2, positions]: the largest logit and the remainder, kept apart so that no digits are lost

    def gradient_terms(self, entropy: Tensor, grad_logps: Tensor, *other_grads: Tensor | None) -> Tensor:
        """Return [7, positions] for a kernel: the log-sum-exp, the entropy, the gradients of the log-probability, the
        entropy and the mean log-probability, and the last of them for each token."""
        grad_entropy, grad_mean = (torch.zeros_like(entropy) if grad is None else grad for grad in other_grads)
        per_token = grad_mean / self.head.vocab_size(self.hidden)
        return torch.stack([*self.logsumexp, entropy, grad_logps, grad_entropy, grad_mean, per_token])


def row_chunks(hidden: Tensor) -> list[slice]:
    """Split the positions into the chunks that go through the tiles together."""
    size = _CPU_ROWS if hidden.is_cpu else max(len(hidden), 1)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


class HeadGradient:
    """Accumulates the gradients of a head's inputs, tile by tile. The weight's goes into `buffer` if there is one."""

    def __init__(self, head: LMHead, hidden: Tensor, needs_weight_grad: bool, buffer: Tensor | None) -> None:
        self._head, self._hidden = head, hidden
        self._returns_weight_grad = needs_weight_grad and buffer is None
        self._grad_hidden = hidden.new_zeros(hidden.shape, dtype=None if head.weight is None else torch.float32)
        self._grad_weight = buffer
        if self._returns_weight_grad and head.weight is not None:
            is_summed = len(row_chunks(hidden)) > 1
            self._grad_weight = head.weight.new_zeros(head.weight.shape, dtype=torch.float32 if is_summed else None)
        self._grad_bias = hidden.new_zeros(0 if head.bias is None else len(head.bias), dtype=torch.float32)

    def add(self, rows: slice, tile: slice, grad_output: Tensor) -> None:
        """Backpropagate `grad_output` [rows, tile] through the linear layer."""
        weight = self._head.weight
        if self._head.bias is not None:
            self._grad_bias[tile] += grad_output.sum(0, dtype=torch.float32)
        if weight is None:
            self._grad_hidden[rows, tile] = grad_output
            return
        grad_output = grad_output.to(self._hidden.dtype)
        add_matmul(self._grad_hidden[rows], grad_output, weight[tile].to(grad_output.dtype))
        if self._grad_weight is not None:
            add_matmul(self._grad_weight[tile], grad_output.T, self._hidden[rows])

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of hidden, weight and bias. A missing one is empty: an operator cannot return None."""
        hidden, weight, bias = self._hidden, self._head.weight, self._head.bias
        grad_weight = hidden.new_empty(0)
        if self._returns_weight_grad and self._grad_weight is not None and weight is not None:
            grad_weight = self._grad_weight.to(weight.dtype)
        grad_bias = self._grad_bias.to(hidden.dtype if bias is None else bias.dtype)
        return self._grad_hidden.to(hidden.dtype), grad_weight, grad_bias


def register_backward(
    operator: CustomOpDef, name: str, compute_gradients: Callable[..., tuple[Tensor, ...]], rows: list[tuple[int, ...]]
) -> Callable[..., tuple[Tensor, ...]]:
    """Make a head operator differentiable, and return a version of it that takes `LMHead.weight_grad` last.

    The operator's inputs begin with hidden, weight and bias. Its outputs, of [*rows[i], positions], are differentiable
    vectors and then a matrix of statistics. `compute_gradients`, which becomes the operator `name`, takes those inputs,
    the statistics, the vectors' gradients and the last two arguments of `HeadGradient`.
    """
    operator.register_fake(lambda hidden, *_: tuple(hidden.new_empty(*size, hidden.shape[0]).float() for size in rows))
    backward_operator = torch.library.custom_op(name, compute_gradients, mutates_args=())

    @backward_operator.register_fake
    def fake_gradients(hidden: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: object) -> Gradients:
        needs_weight_grad = rest[-2]
        inputs = hidden, weight if needs_weight_grad else None, bias
        return tuple(hidden.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs)

    def setup_context(ctx: Any, inputs: Sequence[object], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in inputs), output[-1])
        ctx.non_tensors = {index: value for index, value in enumerate(inputs) if not torch.is_tensor(value)}
        ctx.weight_grad = None
        ctx.mark_non_differentiable(output[-1])
        ctx.set_materialize_grads(False)

    @first_order
    def backward(ctx: Any, first_grad: Tensor | None, *other_grads: Tensor | None) -> Gradients:
        *inputs, stats = (ctx.non_tensors.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors))
        arguments = *inputs, stats, torch.zeros_like(stats[0]) if first_grad is None else first_grad, *other_grads[:-1]
        needs_grad = list(ctx.needs_input_grad)
        if needs_grad[1] and ctx.weight_grad is not None and ctx.weight_grad.is_open():
            # An operator may not write to its input, so bypass it.
            gradients = compute_gradients(*arguments, True, ctx.weight_grad.total())
            needs_grad[1] = False
        else:
            gradients = backward_operator(*arguments, needs_grad[1], None)
        return tuple(gradient if is_needed else None for gradient, is_needed in zip_longest(gradients, needs_grad))

    class WithBuffer(torch.autograd.Function):
        """The same formula outside the operator, whose schema has no type for a `GradientBuffer`."""

        @staticmethod
        def forward(ctx: Any, *inputs: object) -> tuple[Tensor, ...]:
            output = operator(*inputs[:-1])
            setup_context(ctx, inputs[:-1], output)
            ctx.weight_grad = inputs[-1]
            return output

        @staticmethod
        def backward(ctx: Any, *grad_outputs: Tensor | None) -> Gradients:
            return backward(ctx, *grad_outputs)

    operator.register_autograd(backward, setup_context=setup_context)
    return lambda *inputs: operator(*inputs[:-1]) if inputs[-1] is None else WithBuffer.apply(*inputs)


@lru_cache(maxsize=256)  # A copy to an accelerator waits for all its queued work.
def _index_tensor(columns: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(columns, device=device)
