"""Sharding a model with FSDP2 and tensor parallelism, and converting between shards and full tensors."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor, nn

from burnish.distributed.mesh import Mesh
from burnish.distributed.world import run_on_main, run_on_main_with_peers, world_group
from burnish.utils import InputError, is_main_process
from burnish.utils.fingerprint import values_of
from burnish.utils.hardware import HeapTrimmer
from burnish.utils.modules import override_attributes, parameter_aliases, replace_parameters, set_tensor

if TYPE_CHECKING:  # It takes long to import, and a single process does not need it.
    from torch.distributed.tensor.parallel import ParallelStyle

    TPStyles = Mapping[nn.Module, ParallelStyle]

Result = TypeVar("Result")


def is_sharded(tensor: Tensor) -> bool:
    """Return whether this is a DTensor."""
    return hasattr(tensor, "_local_tensor")


def to_local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor itself, detached."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def as_dtensor(local: Tensor, like: Any) -> Any:
    """Return the DTensor of which `local` is this rank's shard, laid out as the DTensor `like`."""
    return like.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def shard_ranges(shape: Sequence[int], like: Tensor | None) -> list[range]:
    """Return this rank's part of each dimension, laid out as `like`. Tensor parallelism splits first, and then FSDP."""
    ranges = list(map(range, shape))
    for axis, placement in reversed(list(enumerate(getattr(like, "placements", ())))):
        if (dim := getattr(placement, "dim", None)) is not None:
            mesh = like.device_mesh  # type: ignore[union-attr]
            size, rank = -(-len(ranges[dim]) // mesh.size(axis)), mesh.get_local_rank(axis)
            ranges[dim] = ranges[dim][size * rank : size * (rank + 1)]
    return ranges


def shard_of(full: Tensor, like: Tensor | None) -> Tensor:
    """Return this rank's shard of `full`, laid out as `like`."""
    return full[tuple(slice(part.start, part.stop) for part in shard_ranges(full.shape, like))]


@dataclass(frozen=True)
class TensorShard:
    """This rank's `values` of a tensor that is sharded like `like`, or not at all if that is no DTensor."""

    values: Tensor
    like: Tensor | None = None

    @classmethod
    def of(cls, values: Tensor, weight: Tensor) -> Self:
        """Return `values` as this rank's part of a tensor that is laid out as `weight`, which may be whole."""
        return cls(values, weight if is_sharded(weight) else None)

    @property
    def shape(self) -> list[int]:
        """The shape of the whole tensor."""
        return list((self.values if self.like is None else self.like).shape)

    @property
    def nbytes(self) -> int:
        """Return the size of the whole tensor."""
        return math.prod(self.shape) * self.values.itemsize

    @property
    def offsets(self) -> tuple[int, ...]:
        """Where this rank's values begin in each dimension of the whole tensor."""
        return tuple(part.start for part in shard_ranges(self.shape, self.like))

    def full_tensor(self) -> Tensor:
        """Gather the full tensor, which is of `shape`. All ranks call this together."""
        if (like := self.like) is None or not is_sharded(like):
            return values_of(self.values)
        return as_dtensor(self.values, like).full_tensor()


@dataclass
class ShardedModel:
    """A model with its place on a mesh. Every method also works on a model that is not sharded."""

    model: nn.Module
    mesh: Mesh
    device: torch.device
    masters: dict[str, Tensor] = field(default_factory=dict)  # fp32 shards of trainable weights, which the loop takes.
    partial: Collection[str] = ()  # Replicated weights that see only their rank's heads, so gradients must be summed.
    gathered: Collection[str] | None = None  # The weights that an adapter's export reads whole.
    _fsdp_modules: list = field(default_factory=list)  # Each is an nn.Module and an FSDPModule. The root is last.

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP or tensor parallelism divides the weights."""
        return self.mesh.devices is not None

    def replicate(self) -> None:
        """Broadcast the main process's weights, since each process may have initialized its own at random."""
        if world_group().size == 1:
            return
        for weight in self.model.parameters():
            if weight.is_floating_point():
                weight.data = world_group().broadcast(weight.data.contiguous())

    def shard(self, root: nn.Module, layers: Sequence[nn.Module], styles: "TPStyles", dtype: torch.dtype) -> None:
        """Shard the main process's weights, one layer at a time. The other ranks' may be on the meta device."""
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
        from torch.distributed.tensor.parallel import parallelize_module

        model, mesh = self.model, self.mesh
        assert mesh.devices is not None
        # The fused layers return views, which nothing changes in place. FSDP would warn of them in every step.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        aliases, trim_heap = parameter_aliases(model), HeapTrimmer()
        paths = {module: name for name, module in model.named_modules()}
        specs = run_on_main(lambda: _tensor_specs(model))
        if any(world_group().all_gather_object(specs.keys() != _tensor_specs(model).keys())):
            raise InputError("The ranks have different models. Load it in each process, and pass that.")
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            set_tensor(model, name, self._receive(buffer, *specs[name]))
        for unit in (*layers, root):
            names = [name for name in aliases if unit is root or name.startswith(f"{paths[unit]}.")]
            trainable = {name: model.get_parameter(name).requires_grad for name in names}
            full = {name: self._receive(model.get_parameter(name), *specs[name]) for name in names}
            for name in names:
                weight = nn.Parameter(full[name].to(dtype), trainable[name])
                for alias in aliases.pop(name):
                    set_tensor(model, alias, weight)
            for module in list(unit.modules()):
                if module in styles and not is_sharded(module.get_parameter("weight")):
                    parallelize_module(module, mesh.devices["tensor"], styles[module])
            for name in names:
                model.get_parameter(name).requires_grad_(trainable[name])
            if mesh.shards.size > 1:
                # The head runs after the root's forward, and needs it.
                stays_gathered = unit is root or (not mesh.reshards and any(trainable.values()))
                fully_shard(
                    unit,
                    mesh=mesh.devices["shards"],
                    reshard_after_forward=not stays_gathered,
                    mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
                    offload_policy=CPUOffloadPolicy(self.device.type != "cpu") if mesh.offloads else OffloadPolicy(),
                )
                self._fsdp_modules.append(unit)
                if self.device.type == "cpu":
                    unit.register_forward_hook(torch.compiler.disable(trim_heap.__call__))
            for name in filter(trainable.get, names):
                weight = model.get_parameter(name)
                self.masters[name] = shard_of(full[name], weight).to(to_local(weight).device, torch.float32, copy=True)
            del full  # Otherwise two layers would be held at once.
            trim_heap()

    def reshard(self) -> None:
        """Free the full copies that FSDP keeps after a pass without gradients, which would go stale."""
        for module in self._fsdp_modules:
            module.reshard()
        if self.mesh.offloads and self.device.type != "cpu":  # Its copies may still be reading the host's shards.
            torch.get_device_module(self.device).synchronize()

    def recover(self) -> None:
        """Reset FSDP after a pass that ended in an exception."""
        # Before torch 2.13 there is no such method, and the next pass resets the state.
        if self._fsdp_modules and hasattr(self._fsdp_modules[-1], "reset_iter_state"):
            self._fsdp_modules[-1].reset_iter_state()
        for module in self._fsdp_modules:  # A backward pass leaves gradients on the gathered weights.
            group = module._get_fsdp_state()._fsdp_param_group
            for weight in group.fsdp_params if group else ():
                weight.unsharded_accumulated_grad = None
                getattr(weight, "_unsharded_param", weight.sharded_param).grad = None
        self.reshard()

    @property
    def exports_shards(self) -> bool:
        """Whether the main process lacks whole weights even inside `run_on_main`."""
        return self.is_sharded and self.gathered is None

    def run_on_main(self, values: Mapping[str, Tensor], action: Callable[[], Result]) -> Result:
        """Run an export in the main process, with the shards in `values` for the model's own. All ranks call this.

        There, the `gathered` weights are whole and on the host, and `call_on_all` reaches the other ranks.
        """
        self.reshard()
        named = dict(self.model.named_parameters())
        aliases = {alias for names in parameter_aliases(self.model).values() for alias in names[1:]}
        stored = self.model.state_dict(keep_vars=True) if self.exports_shards else named
        shards = {
            name: TensorShard.of(values.get(name, to_local(tensor)), tensor)
            for name, tensor in stored.items()
            if name not in aliases
        }
        replacements = {}
        for name in self.gathered or ():
            full = shards[name].full_tensor()
            if is_main_process():
                replacements[id(named[name])] = nn.Parameter(full.cpu(), named[name].requires_grad)

        def lead(call: Callable[[object], object]) -> Result:
            with replace_parameters(self.model, replacements), override_attributes([self], _call=call):
                return action()

        return run_on_main_with_peers(lead, lambda request: request[0](self.model, shards, *request[1]))

    def call_on_all(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Have every rank call `function(model, shards by name, *arguments)`. Only the main process may raise there."""
        return vars(self)["_call"]((function, arguments))

    @contextmanager
    def synchronized_passes(self, idle_pass: Callable[[], object]) -> Iterator[None]:
        """Let ranks make different numbers of forward passes. Those that finish run `idle_pass` for FSDP's gathers."""
        if not self._fsdp_modules:
            yield
            return

        def announce_pass(*hook_args: object) -> None:
            self.mesh.shards.all_reduce_max(True)

        with self._fsdp_modules[-1].register_forward_pre_hook(announce_pass, prepend=True):
            yield
        while any(self.mesh.shards.all_reduce_max(False)):
            idle_pass()

    def _receive(self, tensor: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        source = values_of(tensor) if is_main_process() else torch.empty(shape, dtype=dtype, device=self.device)
        return world_group().broadcast(source.to(self.device).contiguous())


def _tensor_specs(model: nn.Module) -> dict[str, tuple[torch.Size, torch.dtype]]:
    tensors = (*model.named_parameters(), *model.named_buffers(remove_duplicate=False))
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors}
