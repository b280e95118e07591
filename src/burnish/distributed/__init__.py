"""Running one job in several processes. This package needs only torch."""

from burnish.distributed.mesh import Mesh, build_mesh
from burnish.distributed.sharding import ShardedModel, TensorShard, is_sharded, to_local
from burnish.distributed.world import RankGroup, init_distributed, run_on_main, world_group
