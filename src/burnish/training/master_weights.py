"""fp32 masters and gradients for a module that computes in a lower precision."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from burnish.distributed.mesh import Mesh
from burnish.distributed.sharding import ShardedModel, TensorShard, is_sharded, to_local
from burnish.distributed.world import world_group
from burnish.utils.errors import InputError
from burnish.utils.modules import (
    GradientBuffer,
    GradientBuffers,
    cast_temporarily,
    replace_parameters,
    round_with_dither,
)


class MasterWeights:
    """Outside `computing`, the module has the precisions that its owner gave it."""

    def __init__(
        self,
        module: nn.Module,
        dtype: torch.dtype,
        on_host: bool = False,
        mesh: Mesh | None = None,
        buffers: GradientBuffers | None = None,
    ) -> None:
        """With `on_host`, the masters and all that the optimizer builds on them stay off the device."""
        self._module, self._dtype, self.mesh = module, dtype, mesh or Mesh()
        self._trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.device = next(iter(self._trained.values())).device
        self.home = torch.device("cpu") if on_host else self.device
        self.masters = {name: self._first_master(name) for name in self._trained}
        self._buffers = buffers or GradientBuffers()
        self._is_computing = False
        on_grid = (name for name, each in self.masters.items() if torch.equal(each.bfloat16().float(), each))
        self._dithered = {name for name in on_grid if self.masters[name].is_contiguous()}

    @property
    def gradients(self) -> list[Tensor]:
        """Kept from step to step, because fresh memory is slow."""
        for master in self.masters.values():
            if master.grad is None:
                master.grad = torch.empty_like(master)
        return [each.grad for each in self.masters.values() if each.grad is not None]

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Put the module into the compute precision."""
        if self._is_computing:
            yield
            return
        self._adopt_changes()
        stored = {name: each.data for name, each in self._trained.items()}
        frozen = (each for each in self._module.parameters() if not each.requires_grad)
        try:
            self._is_computing = True
            for name, weight in self._trained.items():
                weight.grad = None
                if weight.dtype != self._dtype:
                    is_master = self._dtype == torch.float32 and self.home == self.device
                    weight.data = self.masters[name] if is_master else self._rounded(name, self._dtype)
            with cast_temporarily(frozen, self._dtype):
                yield
        finally:
            self._is_computing = False
            for name, weight in self._trained.items():
                weight.grad, weight.data = None, stored[name]
            self.copy_to_model()

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Put the masters into the module, to be saved."""
        if not self._is_computing:
            self._adopt_changes()
        masters = {id(weight): nn.Parameter(self.masters[name]) for name, weight in self._trained.items()}
        with replace_parameters(self._module, masters):
            yield

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Sum the gradients of the block's backward passes, on all ranks, into those of the masters."""
        sums = list(map(GradientBuffer, self.gradients))
        with ExitStack() as stack:
            if self.home == self.device:
                stack.enter_context(self._buffers.offer(zip(self._trained.values(), sums, strict=True)))
            for weight, own in zip(self._trained.values(), sums, strict=True):
                stack.enter_context(weight.register_post_accumulate_grad_hook(own.collect))
                if self.home == self.device:
                    weight.gradient_sum = own  # type: ignore[attr-defined]
                    stack.callback(delattr, weight, "gradient_sum")
            yield
        for own in sums:
            own.total()  # which is 0 for a weight that got no gradient
        self.mesh.peers.all_reduce(self.gradients)

    def after_backward(self) -> None:
        """Called after each backward pass inside `collecting`."""

    def norm(self) -> float:
        return math.sqrt(squared_norm(self.gradients))

    def part(self, name: str, values: Tensor) -> TensorShard:
        """Of a tensor that is laid out as this master."""
        return TensorShard(values)

    def check_unchanged(self) -> None:
        if {name for name, each in self._module.named_parameters() if each.requires_grad} != self._trained.keys():
            raise InputError("Weights were frozen or unfrozen after the trainer was made. Do that before making it.")

    def copy_to_model(self) -> None:
        """Bring the module's weights up to date with the masters."""
        for name, weight in self._trained.items():
            if not self._is_own_master(weight):
                self._round_into(name, weight.data)

    def free_gradients(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def _first_master(self, name: str) -> Tensor:
        return self._trained[name].detach().to(self.home).float()

    def _is_own_master(self, weight: Tensor) -> bool:
        return weight.dtype == torch.float32 and weight.device == self.home

    def _rounded(self, name: str, dtype: torch.dtype) -> Tensor:
        return self._round_into(name, torch.empty_like(self._trained[name], dtype=dtype))

    def _round_into(self, name: str, low: Tensor) -> Tensor:
        master = self.masters[name]
        if low.dtype != torch.bfloat16 or name not in self._dithered:
            return low.copy_(master)
        beside = low if low.device == self.home else torch.empty_like(master, dtype=low.dtype)
        round_with_dither(beside, master)
        return low.copy_(beside)

    def _adopt_changes(self) -> None:
        """The owner may have loaded other weights since the masters were made."""
        for name, weight in self._trained.items():
            if self._is_own_master(weight) or not torch.equal(self._rounded(name, weight.dtype), weight):
                self.masters[name].data = weight.data.to(self.home).float()


def squared_norm(gradients: list[Tensor]) -> float:
    if gradients[0].device.type != "cpu":
        return torch.nn.utils.get_total_norm(gradients).item() ** 2
    # On a CPU, `norm` runs on one thread and loses digits over millions of values.
    flat = (part for each in gradients for part in each.reshape(-1).split(1 << 20))
    return sum(torch.dot(part, part).item() for part in flat)


class ShardedMasterWeights(MasterWeights):
    def __init__(self, sharded: ShardedModel, dtype: torch.dtype, on_host: bool) -> None:
        sharded.reshard()
        self._sharded = sharded
        super().__init__(sharded.model, dtype, on_host or sharded.mesh.offloads, sharded.mesh)
        self.device = sharded.device
        self.copy_to_model()

    def part(self, name: str, values: Tensor) -> TensorShard:
        return TensorShard(values, self._trained[name] if is_sharded(self._trained[name]) else None)

    @contextmanager
    def computing(self) -> Iterator[None]:
        yield
        self._sharded.reshard()

    @contextmanager
    def exact(self) -> Iterator[None]:
        with self._sharded.gathered(self.masters):
            yield

    @contextmanager
    def collecting(self) -> Iterator[None]:
        torch._foreach_zero_(self.gradients)
        yield
        self.mesh.replicas.all_reduce(self.gradients)
        if (ranks := self.mesh.tensor).size > 1:
            # The others are equal but for an accelerator's rounding, by which the copies would drift apart.
            totals = dict(zip(self.masters, self.gradients, strict=True))
            whole = {name: totals[name] for name, each in self._trained.items() if not _is_split(each)}
            ranks.all_reduce(
                [each if name in self._sharded.partial else each.div_(ranks.size) for name, each in whole.items()]
            )

    def after_backward(self) -> None:
        for weight, total in zip(self._trained.values(), self.gradients, strict=True):
            if weight.grad is not None:  # FSDP leaves the mean over its shards
                total.add_(to_local(weight.grad).to(total.device), alpha=self.mesh.shards.size)
                weight.grad = None

    def norm(self) -> float:
        by_copies = defaultdict(list)
        for weight, gradient in zip(self._trained.values(), self.gradients, strict=True):
            by_copies[_copies(weight)].append(gradient)
        return (
            sum(world_group().all_gather_object(sum(squared_norm(each) / copies for copies, each in by_copies.items())))
            ** 0.5
        )

    def copy_to_model(self) -> None:
        self._sharded.reshard()
        for name, weight in self._trained.items():
            self._round_into(name, to_local(weight))

    def _first_master(self, name: str) -> Tensor:
        return self._sharded.masters.pop(name).to(self.home)


def _is_split(weight: Any) -> bool:
    """By tensor parallelism, whose axis is the last."""
    return is_sharded(weight) and weight.device_mesh.mesh_dim_names[-1] == "tensor" and weight.placements[-1].is_shard()


def _copies(weight: Tensor) -> int:
    """How many ranks hold the same part."""
    copies = world_group().size
    for axis, placement in enumerate(getattr(weight, "placements", ())):
        copies //= weight.device_mesh.size(axis) if hasattr(placement, "dim") else 1  # type: ignore[attr-defined]
    return copies
