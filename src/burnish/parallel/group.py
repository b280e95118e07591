"""Some ranks that talk to each other. A group of one needs no process group and costs nothing."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    handle: Any = None
    rank: int = 0
    size: int = 1

    def share(self, count: int) -> slice:
        """This rank's part of so many things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def objects(self, value: Value) -> list[Value]:
        """Each rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values

    def highest(self, *numbers: int) -> list[int]:
        """Of each number or flag."""
        found = torch.tensor(numbers, dtype=torch.long, device="cpu")
        if self.size > 1:
            dist.all_reduce(found, dist.ReduceOp.MAX, self.handle)
        return found.tolist()

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        for work in [dist.all_reduce(each, group=self.handle, async_op=True) for each in tensors if self.size > 1]:
            work.wait()

    def first(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with that of the group's first rank."""
        if self.size > 1:
            dist.broadcast(tensor, dist.get_global_rank(self.handle, 0), self.handle)
        return tensor

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else _Sum.apply(tensor, self)

    def gather(self, tensor: Tensor, count: int | None = None) -> Tensor:
        """The ranks' tensors end to end. With `count`, each holds its `share` of that many rows."""
        if self.size == 1:
            return tensor
        if count is None:
            return _Gather.apply(tensor, self, self.objects(len(tensor)))
        ends = [count * each // self.size for each in range(self.size + 1)]
        return _Gather.apply(tensor, self, [ends[each + 1] - ends[each] for each in range(self.size)])

    def exchange(self, tensor: Tensor) -> Tensor:
        """Row i goes to rank i, and row i of the result comes from it."""
        return _Exchange.apply(tensor, self)


# The loss is the sum of the ranks' losses, so each of these hands back the sum of the ranks' gradients.


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        group.add_up([total])
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum(upstream), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, sizes: list[int]) -> Tensor:
        ctx.group, ctx.sizes = group, sizes
        padded = F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, max(sizes) - len(tensor))).contiguous()
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group.handle)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.group.sum(upstream).split(ctx.sizes)[ctx.group.rank], None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group, received = group, tensor.new_empty(tensor.shape)
        dist.all_to_all_single(received, tensor.contiguous(), group=group.handle)
        return received

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.group.exchange(upstream), None
