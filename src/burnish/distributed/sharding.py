"""A rank's part of a tensor, and the ways to and from the whole."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from burnish.distributed.mesh import Mesh
from burnish.distributed.world import run_on_main, world_group
from burnish.utils.errors import InputError
from burnish.utils.imports import reset_fsdp_state
from burnish.utils.modules import replace_parameters
from burnish.utils.process import is_main_process


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def to_local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


def shard_of(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of `whole` if it were laid out as `like`. Tensor parallelism cuts first, and then FSDP."""
    for axis, placement in reversed(list(enumerate(getattr(like, "placements", ())))):
        if (dim := getattr(placement, "dim", None)) is not None:
            size = -(-whole.shape[dim] // like.device_mesh.size(axis))
            start = min(size * like.device_mesh.get_local_rank(axis), whole.shape[dim])
            whole = whole.narrow(dim, start, min(size, whole.shape[dim] - start))
    return whole


@dataclass(frozen=True)
class TensorShard:
    values: Tensor
    like: Any = None  # a DTensor with the same layout; None if the values are the whole

    @property
    def shape(self) -> list[int]:
        return list((self.values if self.like is None else self.like).shape)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.values.itemsize

    def full_tensor(self) -> Tensor:
        """All ranks must call this together."""
        if (like := self.like) is None:
            return self.values.detach()
        layout = {"shape": like.shape, "stride": like.stride()}
        return type(like.data).from_local(self.values, like.device_mesh, like.placements, **layout).full_tensor()

    def fill(self, whole: Tensor) -> None:
        self.values.detach().copy_(shard_of(whole, self.like))


@dataclass
class ShardedModel:
    model: nn.Module
    mesh: Mesh
    device: torch.device
    masters: dict[str, Tensor] = field(default_factory=dict)  # this rank's parts, for the loop to take
    partial: Collection[str] = ()  # whole weights that see only their rank's heads, so that gradients are summed
    unsaved: Collection[str] = ()  # weights that an export does not read
    _units: list[Any] = field(default_factory=list)  # of FSDP, the root last

    @property
    def is_sharded(self) -> bool:
        return self.mesh.devices is not None

    def replicate(self) -> None:
        """A model that each process built for itself may have other random weights in each."""
        for weight in self.model.parameters() if world_group().size > 1 else ():
            if weight.is_floating_point():
                weight.data = world_group().broadcast(weight.data.contiguous())

    def shard(
        self, root: nn.Module, layers: Sequence[nn.Module], styles: Mapping[nn.Module, Any], dtype: torch.dtype
    ) -> None:
        """From the first rank's weights, one layer at a time. The other ranks' may be on the meta device."""
        from torch.distributed.tensor.parallel import parallelize_module

        assert self.mesh.devices is not None
        aliases, paths = _aliases(self.model), {each: name for name, each in self.model.named_modules()}
        forms = run_on_main(lambda: _forms(self.model))
        if any(world_group().all_gather_object(forms.keys() != _forms(self.model).keys())):
            raise InputError("The ranks have different models. Load it in each process, and pass that.")
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            self._set(name, self._received(buffer, *forms[name]))
        for unit in (*layers, root):
            exact = {}
            for name in [each for each in aliases if unit is root or each.startswith(f"{paths[unit]}.")]:
                is_trained = self.model.get_parameter(name).requires_grad
                exact[name] = self._received(self.model.get_parameter(name), *forms[name]), is_trained
                weight = nn.Parameter(exact[name][0].to(dtype), is_trained)
                for alias in aliases.pop(name):
                    self._set(alias, weight)
            for module in [
                each for each in unit.modules() if each in styles and not is_sharded(each.get_parameter("weight"))
            ]:
                parallelize_module(module, self.mesh.devices["tensor"], styles[module])
            for name, (_, is_trained) in exact.items():
                self.model.get_parameter(name).requires_grad_(is_trained)
            if self.mesh.shards.size > 1:
                self._fully_shard(unit, dtype, is_root=unit is root)
            for name, (values, is_trained) in exact.items():
                if is_trained:
                    weight = self.model.get_parameter(name)
                    self.masters[name] = shard_of(values, weight).to(to_local(weight).device, torch.float32, copy=True)

    def reshard(self) -> None:
        """After a pass without gradients, FSDP's root holds whole copies, which would go stale."""
        for unit in self._units:
            unit.reshard()
        if self.mesh.offloads and self.device.type != "cpu":  # its copies may still be reading the host's shards
            torch.get_device_module(self.device).synchronize()

    def recover(self) -> None:
        """After a pass that ended in an exception."""
        if self._units:
            reset_fsdp_state(self._units[-1])
        self.reshard()

    @contextmanager
    def gathered(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Give the first rank's model whole weights, in host memory. `values` replace some of this rank's parts."""
        self.reshard()
        whole: dict[int, nn.Parameter] = {}
        for name, weight in self.model.named_parameters() if self.is_sharded else ():
            if name not in self.unsaved:
                found = TensorShard(
                    values.get(name, to_local(weight)), weight if is_sharded(weight) else None
                ).full_tensor()
                whole |= {id(weight): nn.Parameter(found.cpu(), weight.requires_grad)} if is_main_process() else {}
        with replace_parameters(self.model, whole):
            yield

    @contextmanager
    def synchronized_passes(self, idle_pass: Callable[[], Any]) -> Iterator[None]:
        """For a block in which ranks make different numbers of passes: those that finish keep lending their shards."""
        if not self._units:
            yield
            return

        def announce(*inputs: Any) -> None:
            self.mesh.shards.all_reduce_max(True)

        with self._units[-1].register_forward_pre_hook(announce, prepend=True):
            yield
        while any(self.mesh.shards.all_reduce_max(False)):
            idle_pass()

    def _fully_shard(self, unit: nn.Module, dtype: torch.dtype, is_root: bool) -> None:
        """The root stays whole from its forward pass to the end of backward, because the head runs outside it."""
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

        assert self.mesh.devices is not None
        fully_shard(
            unit,
            mesh=self.mesh.devices["shards"],
            reshard_after_forward=not is_root,
            mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(self.device.type != "cpu") if self.mesh.offloads else OffloadPolicy(),
        )
        self._units.append(unit)

    def _received(self, tensor: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        own = (
            tensor.detach().to(self.device)
            if is_main_process()
            else torch.empty(shape, dtype=dtype, device=self.device)
        )
        return world_group().broadcast(own.contiguous())

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, tensor)


def _aliases(model: nn.Module) -> dict[str, list[str]]:
    """All names of each weight, by its first."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return {each[0]: each for each in names.values()}


def _forms(model: nn.Module) -> dict[str, tuple[torch.Size, torch.dtype]]:
    tensors = (*model.named_parameters(), *model.named_buffers(remove_duplicate=False))
    return {name: (each.shape, each.dtype) for name, each in tensors}
