"""The settings of sharded, tensor-parallel and context-parallel training."""

import os
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator
from typing_extensions import TypeAliasType

from burnish.config.settings import Count, Kwargs, Settings, option
from burnish.utils import InputError, process_info

_FSDP_WORDS = {"full_shard", "auto_wrap", "shard_grad_op", "hybrid_shard"}
_FSDP_CONFIG_KEYS = {  # Except for cpu_offload, these keys of transformers describe what burnish does anyway.
    "cpu_offload", "version", "fsdp_version", "auto_wrap_policy", "transformer_layer_cls_to_wrap", "use_orig_params",
    "reshard_after_forward", "cpu_ram_efficient_loading", "state_dict_type", "sync_module_states",
}  # fmt: skip


def _parse_fsdp(value: object) -> object:
    words = value.split() if isinstance(value, str) else value
    if not isinstance(words, list) or set(words) - _FSDP_WORDS:
        return value or False
    return "hybrid_shard" if "hybrid_shard" in words else bool(words)


FSDP = TypeAliasType("FSDP", Annotated[bool | Literal["hybrid_shard"], BeforeValidator(_parse_fsdp)])


@dataclass(frozen=True)
class ParallelLayout:
    shards: int = 1
    tensor: int = 1
    context: int = 1
    offloads: bool = False


@dataclass(kw_only=True)
class ScalingConfig(Settings):
    fsdp: FSDP = option(False, "Shard the model and optimizer over all processes, or within a node if hybrid_shard.")
    fsdp_cpu_offload: bool = option(False, "Keep FSDP's shards in CPU memory.")
    fsdp_config: Kwargs | None = option(None, "transformers' FSDP options, as JSON. Only cpu_offload has an effect.")
    tp_size: Count = option(1, "The number of processes that split each layer by tensor parallelism.")
    cp_size: Count = option(1, "The number of processes that split a micro-batch's tokens by context parallelism.")

    @property
    def data_parallel_size(self) -> int:
        return max(process_info().size // (self.tp_size * self.cp_size), 1)

    def layout(self) -> ParallelLayout:
        """Return how the running processes divide the model, or raise if their number does not fit."""
        _, world_size, _, node_size = process_info()
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise InputError("burnish does not use DeepSpeed. Launch without it, and set fsdp.")
        if unknown := (self.fsdp_config or {}).keys() - _FSDP_CONFIG_KEYS:
            raise InputError(f"fsdp_config cannot hold {min(unknown)!r}. It takes cpu_offload.")
        if world_size % (needed := self.tp_size * self.cp_size):
            problem = f"tp_size={self.tp_size} and cp_size={self.cp_size} need a multiple of {needed} processes"
            raise InputError(f"{problem}, but the run has {world_size}. Use --num_processes or torchrun.")
        fsdp = self.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        group_size = node_size if fsdp == "hybrid_shard" else world_size
        if fsdp and (group_size % self.tp_size or world_size % group_size):
            raise InputError("hybrid_shard needs as many processes on each machine, and a multiple of tp_size.")
        shards = group_size // self.tp_size if fsdp else 1
        offloads = self.fsdp_cpu_offload or bool((self.fsdp_config or {}).get("cpu_offload"))
        offloads |= bool(fsdp) and os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true"
        if offloads and shards == 1:
            raise InputError("fsdp_cpu_offload needs fsdp over several processes. For one, use optimizer_offloading.")
        return ParallelLayout(shards, self.tp_size, self.cp_size, offloads)
