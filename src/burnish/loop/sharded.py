"""Masters and gradients for this rank's parts of a sharded module, which stays in the compute precision."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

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
        totals = zip(self.masters, self.gradients, strict=True)
        self.mesh.tensor.add_up([total for name, total in totals if name in self._spread.partial])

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


def _copies(weight: Tensor) -> int:
    """How many ranks hold the same part."""
    copies = everyone().size
    for axis, placement in enumerate(getattr(weight, "placements", ())):
        copies //= weight.device_mesh.size(axis) if hasattr(placement, "dim") else 1  # type: ignore[attr-defined]
    return copies
