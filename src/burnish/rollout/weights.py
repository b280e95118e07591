"""Copies of the weights for decoding: adapters folded in, projections of one input joined, and packed for a CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from peft.tuners import lora
from torch import Tensor, nn

from burnish.kernels.layers import linear, packed
from burnish.kernels.native.matmul import PackedLinear
from burnish.kernels.rounding import select_rounding
from burnish.models.layers import has_hooks

_HEAP_BLOCK = 30_000_000  # The C library maps larger blocks anew each time, which faults in every page.
BLOCK_ROWS = 16  # A CPU multiplies so few rows in about the time that it takes to read the weights.
Multiply = Callable[[Tensor], Tensor]
Pack = Callable[[Sequence[Tensor], Tensor | None], Multiply]  # It takes the parts of a weight, and a bias.
_PACKED: WeakValueDictionary[int, Multiply] = WeakValueDictionary()
Copies = dict[nn.Module, nn.Module]
Group = list[nn.Module]  # linear layers, with or without an adapter, in the order in which they get the same input


@contextmanager
def recording_inputs(layers: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """Yield a dict that gets the input of each linear layer, in the order of their calls."""
    inputs: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if len(args) == 1:
            inputs[module] = args[0]

    with ExitStack() as stack:
        for module in (module for layer in layers for module in layer.modules()):
            if type(module) in (nn.Linear, lora.Linear):
                stack.enter_context(module.register_forward_pre_hook(record))
        yield inputs


def group_by_input(layers: Sequence[nn.Module], inputs: dict[nn.Module, Tensor]) -> list[Group]:
    """Return the children of one module that got the very same tensor."""
    parents = {child: parent for layer in layers for parent in layer.modules() for child in parent.children()}
    groups: dict[tuple[nn.Module, int], Group] = {}
    for module, tensor in inputs.items():
        groups.setdefault((parents[module], id(tensor)), []).append(module)
    return list(groups.values())


def select_groups(groups: Sequence[Group], folds: bool) -> list[Group]:
    """Return those that a copy can stand for. An adapter that is not folded leaves its own layers to be copied."""
    adapters = {module for group in groups for module in group if folds and _can_fold(module)}
    inside = {part for adapter in adapters for part in adapter.modules()}
    plain = {m for group in groups for m in group if type(m) is nn.Linear and _runs_own_code(m)} - inside
    selected = ([module for module in group if module in plain or module in adapters] for group in groups)
    return [group for group in selected if len(group) > 1 or (group and (group[0] in adapters or _base(*group).is_cpu))]


def copied_bytes(groups: Sequence[Group]) -> int:
    return sum(_base(module).nbytes for group in groups for module in group)


def has_adapters(groups: Sequence[Group]) -> bool:
    return any(type(module) is lora.Linear for group in groups for module in group)


def make_copies(groups: Sequence[Group], pack: Pack | None) -> Copies:
    """Return a stand-in for each module. On a CPU, `pack` lays out the weights."""
    copies: Copies = {}
    for group in groups:
        weights = [_folded(module) for module in group]
        bias = None
        biases: list[Any] = [module.bias for module in group]
        if any(part is not None for part in biases):
            pairs = zip(weights, biases, strict=True)
            bias = torch.cat([matrix.new_zeros(len(matrix)) if part is None else part for matrix, part in pairs])
        joined = _JoinedLinear(weights, bias, pack)
        copies |= {module: _Part(module, joined, index) for index, module in enumerate(group)}
    return copies


def packed_linear(weights: Sequence[Tensor], bias: Tensor | None, rows: int | None) -> Multiply:
    """Return a linear layer with a copy of the joined weights, in the fastest layout for `rows` rows on this CPU.

    Without `rows`, it is batch-invariant, which the kernel in C always is.
    """
    if all(map(PackedLinear.suits, weights)):
        return PackedLinear(weights, bias)
    multiply = partial(linear, weight=packed(_join(weights), rows or BLOCK_ROWS), bias=bias)
    return multiply if rows else in_blocks(multiply)


def in_blocks(multiply: Multiply) -> Multiply:
    """Return a function that gives `multiply` always the same number of rows, since a library's sums depend on it."""

    def multiply_blocks(inputs: Tensor) -> Tensor:
        rows = inputs.flatten(end_dim=-2)
        blocks = nn.functional.pad(rows, (0, 0, 0, -len(rows) % BLOCK_ROWS)).split(BLOCK_ROWS)
        return torch.cat(list(map(multiply, blocks)))[: len(rows)].unflatten(0, inputs.shape[:-1])

    return multiply_blocks


def packed_head(weight: Tensor, pack: Pack) -> Multiply:
    """Return the function that multiplies by the head's weight. Its parts fit into memory that the heap has kept."""
    parts = [pack([part], None) for part in weight.detach().chunk(-(-weight.nbytes // _HEAP_BLOCK))]
    return lambda hidden: torch.cat([multiply(hidden) for multiply in parts], dim=1)


class _JoinedLinear:
    def __init__(self, weights: Sequence[Tensor], bias: Tensor | None, pack: Pack | None) -> None:
        self.sizes, self._handle = list(map(len, weights)), None
        self.last: tuple[Tensor, Sequence[Tensor]] | None = None  # an input and its outputs, until the last is taken
        self._multiply = partial(linear, weight=_join(weights), bias=bias) if pack is None else pack(weights, bias)
        if pack is not None:
            _PACKED[id(self._multiply)] = self._multiply
            self._handle = torch.tensor([id(self._multiply)], device="cpu")

    def multiply(self, inputs: Tensor) -> Tensor:
        if self._handle is not None and torch.compiler.is_compiling():
            return _multiply_packed(inputs, self._handle, sum(self.sizes))
        return self._multiply(inputs)


@torch.library.custom_op("burnish::multiply_packed", mutates_args=(), device_types="cpu")
def _multiply_packed(inputs: Tensor, handle: Tensor, width: int) -> Tensor:
    """A graph cannot take a packed weight as an input, so it passes the `id` of its function."""
    return _PACKED[handle.tolist()[0]](inputs)


_multiply_packed.register_fake(lambda inputs, handle, width: inputs.new_empty(*inputs.shape[:-1], width))


class _Part(nn.Module):
    """Stands in for a linear layer. torch.compile would make a graph for each layer if only `forward` were replaced."""

    def __init__(self, original: Any, joined: _JoinedLinear, index: int) -> None:
        super().__init__()
        self.joined, self.index = joined, index
        vars(self).update(weight=original.weight, bias=original.bias)  # Some models read their dtype.

    def forward(self, inputs: Tensor) -> Tensor:
        joined, index = self.joined, self.index
        if len(joined.sizes) == 1:
            return joined.multiply(inputs)
        last = joined.last if index else None
        if last is None or last[0] is not inputs:
            last = inputs, joined.multiply(inputs).split_with_sizes(joined.sizes, -1)
        joined.last = last if index < len(joined.sizes) - 1 else None
        return last[1][index]


def _join(weights: Sequence[Tensor]) -> Tensor:
    return weights[0] if len(weights) == 1 else torch.cat(list(weights))


def _base(module: Any) -> Tensor:
    return getattr(module, "base_layer", module).weight


def _runs_own_code(module: nn.Module) -> bool:
    return not any(has_hooks(part) or "forward" in vars(part) for part in module.modules())


def _can_fold(module: Any) -> bool:
    if type(module) is not lora.Linear or type(module.base_layer) is not nn.Linear or not _runs_own_code(module):
        return False
    return not (module.lora_variant or module.merged or module.disable_adapters or any(module.lora_bias.values()))


def _folded(module: Any) -> Tensor:
    base = _base(module).detach()
    if type(module) is nn.Linear:
        return base
    weight = base.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for name in (name for name in module.active_adapters if name in module.lora_A):
        weight.addmm_(
            module.lora_B[name].weight.float(), module.lora_A[name].weight.float(), alpha=module.scaling[name]
        )
    if base.dtype != torch.bfloat16:
        return weight.to(base.dtype)
    rounded = base.new_empty(base.shape)
    select_rounding(base.device)([rounded], [weight])  # Rounding to the nearest would drop a small adapter entirely.
    return rounded
