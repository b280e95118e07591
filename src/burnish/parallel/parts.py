"""A rank's part of a tensor, and the ways to and from the whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


def part_of(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of `whole` if it were laid out as `like`. Tensor parallelism cuts first, and then FSDP."""
    for axis, placement in reversed(list(enumerate(getattr(like, "placements", ())))):
        if (dim := getattr(placement, "dim", None)) is not None:
            size = -(-whole.shape[dim] // like.device_mesh.size(axis))
            start = min(size * like.device_mesh.get_local_rank(axis), whole.shape[dim])
            whole = whole.narrow(dim, start, min(size, whole.shape[dim] - start))
    return whole


@dataclass(frozen=True)
class Part:
    values: Tensor
    like: Any = None  # a DTensor with the same layout; None if the values are the whole

    @property
    def shape(self) -> list[int]:
        return list((self.values if self.like is None else self.like).shape)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.values.itemsize

    def whole(self) -> Tensor:
        """All ranks must call this together."""
        if (like := self.like) is None:
            return self.values.detach()
        layout = {"shape": like.shape, "stride": like.stride()}
        return type(like.data).from_local(self.values, like.device_mesh, like.placements, **layout).full_tensor()

    def fill(self, whole: Tensor) -> None:
        self.values.detach().copy_(part_of(whole, self.like))
