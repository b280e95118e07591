"""How the ranks of a run divide its work."""

from dataclasses import dataclass
from functools import cache

import torch
from torch.distributed.device_mesh import DeviceMesh

from burnish.config.scaling import ParallelLayout
from burnish.distributed.world import RankGroup, group_among, with_timeout, world_group
from burnish.utils.errors import InputError
from burnish.utils.imports import can_shard_on


@dataclass(frozen=True)
class Mesh:
    """This rank's groups. Ranks are numbered as [data, context, tensor], and also as [replicas, shards, tensor]."""

    data: RankGroup = RankGroup()  # take different rows
    context: RankGroup = RankGroup()  # take different tokens of the same rows
    tensor: RankGroup = RankGroup()  # take different columns of each layer
    peers: RankGroup = RankGroup()  # data and context together, over which gradients are summed
    shards: RankGroup = RankGroup()  # the peers that share one copy of the weights, under FSDP
    replicas: RankGroup = RankGroup()  # the peers that hold the same shard
    devices: DeviceMesh | None = None  # if weights are sharded
    offloads: bool = False

    @property
    def reports_metrics(self) -> bool:
        """Whether this is the one rank that reports its rows."""
        return self.context.rank == self.tensor.rank == 0


@cache
def build_mesh(layout: ParallelLayout, device: torch.device) -> Mesh:
    if world_group().size == 1:
        return Mesh()
    if layout.shards > 1 and not can_shard_on(device.type):
        raise InputError("This torch's FSDP does not run on a CPU. Upgrade torch, or leave out fsdp.")
    by_work = torch.arange(world_group().size).view(-1, layout.context, layout.tensor)
    by_weight = by_work.view(-1, layout.shards, layout.tensor)

    def along(ranks: torch.Tensor, dim: int) -> RankGroup:
        return group_among(ranks.movedim(dim, -1).reshape(-1, ranks.shape[dim]))

    names = ("replicas", "shards", "tensor")
    return Mesh(
        data=along(by_work, 0),
        context=along(by_work, 1),
        tensor=along(by_work, 2),
        peers=along(by_work.flatten(0, 1), 0),
        shards=along(by_weight, 1),
        replicas=along(by_weight, 0),
        devices=with_timeout(DeviceMesh(device.type, by_weight, mesh_dim_names=names))
        if layout.splits_weights
        else None,
        offloads=layout.offloads,
    )
