"""Masters and gradients for this rank's parts of a sharded module, which stays in the compute precision."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from burnish.loop.weights import Weights, squared_norm
from burnish.parallel.parts import Part, is_sharded, local
from burnish.parallel.spread import Spread
from burnish.parallel.world import everyone


class ShardedWeights(Weights):
    def __init__(self, spread: Spread, dtype: torch.dtype, on_host: bool) -> None:
        spread.reshard()
        self._spread = spread
        super().__init__(spread.model, dtype, on_host or spread.mesh.offloads, spread.mesh)
        self.device = spread.device
        self.publish()

    def part(self, name: str, values: Tensor) -> Part:
        return Part(values, self._trained[name] if is_sharded(self._trained[name]) else None)

    @contextmanager
    def computing(self) -> Iterator[None]:
        yield
        self._spread.reshard()

    @contextmanager
    def exact(self) -> Iterator[None]:
        with self._spread.gathered(self.masters):
            yield

    @contextmanager
    def collecting(self) -> Iterator[None]:
        torch._foreach_zero_(self.gradients)
        yield
        self.mesh.replicas.add_up(self.gradients)
        if (ranks := self.mesh.tensor).size > 1:
            # The others are equal but for an accelerator's rounding, by which the copies would drift apart.
            totals = dict(zip(self.masters, self.gradients, strict=True))
            whole = {name: totals[name] for name, each in self._trained.items() if not _is_split(each)}
            ranks.add_up(
                [each if name in self._spread.partial else each.div_(ranks.size) for name, each in whole.items()]
            )

    def after_backward(self) -> None:
        for weight, total in zip(self._trained.values(), self.gradients, strict=True):
            if weight.grad is not None:  # FSDP leaves the mean over its shards
                total.add_(local(weight.grad).to(total.device), alpha=self.mesh.shards.size)
                weight.grad = None

    def norm(self) -> float:
        by_copies = defaultdict(list)
        for weight, gradient in zip(self._trained.values(), self.gradients, strict=True):
            by_copies[_copies(weight)].append(gradient)
        return sum(everyone().objects(sum(squared_norm(each) / copies for copies, each in by_copies.items()))) ** 0.5

    def publish(self) -> None:
        self._spread.reshard()
        for name, weight in self._trained.items():
            self._round_into(name, local(weight))

    def _first_master(self, name: str) -> Tensor:
        return self._spread.masters.pop(name).to(self.home)


def _is_split(weight: Any) -> bool:
    """By tensor parallelism, whose axis is the last."""
    return is_sharded(weight) and weight.device_mesh.mesh_dim_names[-1] == "tensor" and weight.placements[-1].is_shard()


def _copies(weight: Tensor) -> int:
    """How many ranks hold the same part."""
    copies = everyone().size
    for axis, placement in enumerate(getattr(weight, "placements", ())):
        copies //= weight.device_mesh.size(axis) if hasattr(placement, "dim") else 1  # type: ignore[attr-defined]
    return copies
