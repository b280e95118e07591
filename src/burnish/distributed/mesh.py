"""The groups of ranks for data, context and tensor parallelism and for FSDP."""

from dataclasses import dataclass
from functools import cache

import torch
from torch.distributed.device_mesh import DeviceMesh

from burnish.config.scaling import ParallelLayout
from burnish.distributed.world import RankGroup, new_subgroups, set_timeout, world_group
from burnish.utils import InputError, torch_version


@dataclass(frozen=True)
class Mesh:
    """This rank's groups. Ranks are numbered as [data, context, tensor], and also as [replicas, shards, tensor]."""

    data: RankGroup = RankGroup()  # These ranks take different examples.
    context: RankGroup = RankGroup()  # These take different tokens of the same examples.
    tensor: RankGroup = RankGroup()  # These take different columns of each layer.
    peers: RankGroup = RankGroup()  # Data and context together. Gradients are summed over these.
    shards: RankGroup = RankGroup()  # The peers that share one copy of the weights under FSDP.
    replicas: RankGroup = RankGroup()  # The peers that hold the same shard.
    devices: DeviceMesh | None = None  # None unless weights are sharded.
    offloads: bool = False  # Whether FSDP keeps the shards in host memory.
    reshards: bool = True  # Whether FSDP frees a trained layer after its forward pass, as ZeRO-3 does and ZeRO-2 not.


@cache
def build_mesh(layout: ParallelLayout, device: torch.device) -> Mesh:
    """Create the process groups of a layout, once. All ranks call this together."""
    if world_group().size == 1:
        return Mesh()
    if layout.shards > 1 and device.type == "cpu" and torch_version() < (2, 7):
        raise InputError("This torch's FSDP does not run on a CPU. Upgrade torch, or leave out fsdp.")
    by_work = torch.arange(world_group().size).view(-1, layout.context, layout.tensor)
    by_weight = by_work.view(-1, layout.shards, layout.tensor)
    data, context, tensor = (new_subgroups(by_work, dim) for dim in range(3))
    peers = new_subgroups(by_work.flatten(0, 1), 0)
    replicas, shards = (new_subgroups(by_weight, dim) for dim in range(2))
    devices = None
    if layout.shards * layout.tensor > 1:
        devices = DeviceMesh(device.type, by_weight, mesh_dim_names=("replicas", "shards", "tensor"))
        set_timeout(devices.get_all_groups())
    return Mesh(data, context, tensor, peers, shards, replicas, devices, layout.offloads, layout.reshards)
