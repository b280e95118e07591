"""fp32 master weights and gradients for a module that computes in a lower precision."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from burnish.distributed import Mesh, ShardedModel, TensorShard, is_sharded, to_local, world_group
from burnish.utils import InputError, modules
from burnish.utils.modules import GradientBuffer, GradientBuffers


class MasterWeights:
    """Holds an fp32 master of every trained parameter. Outside `compute_precision`, the module keeps its own dtypes.

    With `on_host`, the masters, their gradients and the optimizer's state stay in host memory.
    """

    def __init__(self, net: nn.Module, dtype: torch.dtype, mesh: Mesh, buffers: GradientBuffers, on_host: bool) -> None:
        self.module, self.dtype, self.mesh, self._buffers = net, dtype, mesh, buffers
        self.parameters = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
        self.device = next(iter(self.parameters.values())).device
        self.master_device = torch.device("cpu") if on_host else self.device
        self.masters = {name: self._make_master(name) for name in self.parameters}
        self._in_compute_precision = False
        self._gradients: list[Tensor] = []
        self._gradient_buffers: dict[str, GradientBuffer] = {}
        # Weights that begin on bf16's grid would hide small updates if they were rounded to the nearest value.
        on_grid = (name for name, master in self.masters.items() if torch.equal(master.bfloat16().float(), master))
        self._dithered = {name for name in on_grid if self.masters[name].is_contiguous()}

    @property
    def gradients(self) -> list[Tensor]:
        """The masters' gradients. They are kept from step to step, because fresh memory is slow."""
        self._gradients = self._gradients or list(map(torch.empty_like, self.masters.values()))
        for master, gradient in zip(self.masters.values(), self._gradients, strict=True):
            master.grad = gradient  # A user's `optimizer.zero_grad()` may have taken it away.
        return self._gradients

    @contextmanager
    def compute_precision(self) -> Iterator[None]:
        """Cast the module to the compute dtype inside the block."""
        if self._in_compute_precision:
            yield
            return
        self._adopt_outside_changes()
        originals = {name: weight.data for name, weight in self.parameters.items()}
        frozen = (weight for weight in self.module.parameters() if not weight.requires_grad)
        uses_masters = self.dtype == torch.float32 and self.master_device == self.device
        try:
            self._in_compute_precision = True
            for name, weight in self.parameters.items():
                weight.grad = None
                if weight.dtype != self.dtype:
                    weight.data = self.masters[name] if uses_masters else self._rounded(name, self.dtype)
            with modules.cast_temporarily(frozen, self.dtype):
                yield
        finally:
            self._in_compute_precision = False
            for name, weight in self.parameters.items():
                weight.grad, weight.data = None, originals[name]
            self.copy_to_model()

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """Put the masters themselves into the module inside the block, so that they can be saved."""
        if not self._in_compute_precision:
            self._adopt_outside_changes()
        masters = {id(weight): nn.Parameter(self.masters[name]) for name, weight in self.parameters.items()}
        with modules.replace_parameters(self.module, masters):
            yield

    @contextmanager
    def accumulate(self, expose_grads: bool = False) -> Iterator[None]:
        """Sum the gradients of the block's backward passes, over all ranks, into the masters' gradients.

        A gradient leaves `.grad` as soon as it is computed. With `expose_grads`, it stays until `collect_grads`.
        """
        buffers = list(map(GradientBuffer, self.gradients))
        pairs = list(zip(self.parameters.values(), buffers, strict=True))
        with ExitStack() as stack:
            if expose_grads:
                self._gradient_buffers = dict(zip(self.parameters, buffers, strict=True))
                stack.callback(self._gradient_buffers.clear)
            else:
                stack.enter_context(self._buffers.offer(pairs if self.master_device == self.device else ()))
                for weight, buffer in pairs:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(buffer.collect))
            yield
        for buffer in buffers:
            buffer.total()  # This zeroes the gradient of a weight that got none.
        self.mesh.peers.all_reduce(self.gradients)

    def collect_grads(self) -> None:
        """Move what a micro-batch left in `.grad` to the masters."""
        for name, buffer in self._gradient_buffers.items():
            buffer.collect(self.parameters[name])

    def grad_norm(self) -> float:
        """Return the L2 norm of all gradients together."""
        return math.sqrt(squared_norm(self.gradients))

    def as_shard(self, name: str, values: Tensor) -> TensorShard:
        """Wrap `values` as this rank's shard of parameter `name`."""
        weight = self.parameters[name]
        return TensorShard(values, weight if is_sharded(weight) else None)

    def check_trainable_unchanged(self) -> None:
        """Refuse a module whose trainable parameters are no longer those that have masters."""
        if {name for name, weight in self.module.named_parameters() if weight.requires_grad} != self.parameters.keys():
            raise InputError("Weights were frozen or unfrozen after the trainer was made. Do that before making it.")

    def copy_to_model(self) -> None:
        """Round the masters into the module's weights."""
        for name, weight in self.parameters.items():
            if not self._is_its_own_master(weight):
                self.round_into(name, weight.data)

    def free_gradients(self) -> None:
        """Release the gradients' memory."""
        self._gradients = []
        for master in self.masters.values():
            master.grad = None

    def _make_master(self, name: str) -> Tensor:
        return self.parameters[name].detach().to(self.master_device).float()

    def _is_its_own_master(self, weight: Tensor) -> bool:
        return weight.dtype == torch.float32 and weight.device == self.master_device

    def _rounded(self, name: str, dtype: torch.dtype) -> Tensor:
        return self.round_into(name, torch.empty_like(self.parameters[name], dtype=dtype))

    def round_into(self, name: str, target: Tensor, master: Tensor | None = None) -> Tensor:
        """Round the master of parameter `name`, or other fp32 values in the same way, into `target`."""
        master = self.masters[name] if master is None else master
        if target.dtype != torch.bfloat16 or name not in self._dithered:
            return target.copy_(master)
        rounded = target if target.device == master.device else torch.empty_like(master, dtype=target.dtype)
        modules.round_with_dither(rounded, master)
        return target.copy_(rounded)

    def _adopt_outside_changes(self) -> None:
        """The user may have loaded other weights into the model since the masters were made."""
        for name, weight in self.parameters.items():
            if self._is_its_own_master(weight) or not torch.equal(self._rounded(name, weight.dtype), weight):
                self.masters[name].data = weight.data.to(self.master_device).float()


class ShardedMasterWeights(MasterWeights):
    """Masters for this rank's shards under FSDP or tensor parallelism. The module stays in the compute dtype."""

    def __init__(self, sharded: ShardedModel, dtype: torch.dtype, on_host: bool) -> None:
        sharded.reshard()
        self._sharded = sharded
        super().__init__(sharded.model, dtype, sharded.mesh, GradientBuffers(), on_host or sharded.mesh.offloads)
        self.device = sharded.device
        self.copy_to_model()

    @contextmanager
    def compute_precision(self) -> Iterator[None]:
        yield
        self._sharded.reshard()

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        with self._sharded.gathered(self.masters):
            yield

    @contextmanager
    def accumulate(self, expose_grads: bool = False) -> Iterator[None]:
        torch._foreach_zero_(self.gradients)
        yield
        self.mesh.replicas.all_reduce(self.gradients)
        ranks = self.mesh.tensor
        if ranks.size == 1:
            return
        # Partial gradients must be summed. The others are averaged, or rounding would let the copies drift apart.
        replicated = []
        for (name, weight), gradient in zip(self.parameters.items(), self.gradients, strict=True):
            if "tensor" not in _split_axes(weight):
                replicated.append(gradient if name in self._sharded.partial else gradient.div_(ranks.size))
        ranks.all_reduce(replicated)

    def collect_grads(self) -> None:
        for weight, total in zip(self.parameters.values(), self.gradients, strict=True):
            if weight.grad is not None:  # FSDP leaves the mean over its ranks, and we need the sum.
                total.add_(to_local(weight.grad).to(total.device), alpha=self.mesh.shards.size)
                weight.grad = None

    def grad_norm(self) -> float:
        by_replicas = defaultdict(list)
        for weight, gradient in zip(self.parameters.values(), self.gradients, strict=True):
            by_replicas[world_group().size // math.prod(_split_axes(weight).values())].append(gradient)
        local_sum = sum(squared_norm(gradients) / replicas for replicas, gradients in by_replicas.items())
        return sum(world_group().all_gather_object(local_sum)) ** 0.5

    def copy_to_model(self) -> None:
        self._sharded.reshard()
        for name, weight in self.parameters.items():
            self.round_into(name, to_local(weight))

    def _make_master(self, name: str) -> Tensor:
        return self._sharded.masters.pop(name).to(self.master_device)


def squared_norm(gradients: list[Tensor]) -> float:
    """Return the sum of the squares of all values."""
    if gradients[0].device.type != "cpu":
        return torch.nn.utils.get_total_norm(gradients).item() ** 2
    # On a CPU, `norm` runs on one thread and loses digits over millions of values.
    chunks = (chunk for gradient in gradients for chunk in gradient.reshape(-1).split(1 << 20))
    return sum(torch.dot(chunk, chunk).item() for chunk in chunks)


def _split_axes(weight: Tensor) -> dict[str, int]:
    """The size of every mesh axis along which a DTensor is split."""
    mesh, placements = getattr(weight, "device_mesh", None), getattr(weight, "placements", ())
    if mesh is None:
        return {}
    return {mesh.mesh_dim_names[axis]: mesh.size(axis) for axis, kind in enumerate(placements) if hasattr(kind, "dim")}
