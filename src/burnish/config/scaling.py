"""The settings that spread a run over several processes."""

import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from burnish.config.settings import Count, Keywords, Settings, option
from burnish.utils.errors import InputError
from burnish.utils.process import process_info

# Of transformers' words and keys, those that describe what burnish does anyway.
_USUAL_WORDS = {"full_shard", "auto_wrap", "shard_grad_op"}
_USUAL_KEYS = {
    "version", "fsdp_version", "auto_wrap_policy", "transformer_layer_cls_to_wrap", "reshard_after_forward",
    "cpu_ram_efficient_loading", "state_dict_type", "sync_module_states", "use_orig_params",
}  # fmt: skip


def _sharding(value: Any) -> Any:
    words = set(value.split()) if isinstance(value, str) else set(value) if isinstance(value, list) else None
    if words is None or words - _USUAL_WORDS - {"hybrid_shard"}:
        return value or False
    return "hybrid_shard" if "hybrid_shard" in words else bool(words)


@dataclass(frozen=True)
class ParallelLayout:
    shards: int = 1
    tensor: int = 1
    context: int = 1
    offloads: bool = False

    @property
    def splits_weights(self) -> bool:
        return self.shards * self.tensor > 1


@dataclass(kw_only=True)
class ScalingConfig(Settings):
    fsdp: Annotated[bool | Literal["hybrid_shard"], BeforeValidator(_sharding)] = option(
        False, "Shard weights and optimizer over the processes; hybrid_shard does so within each machine."
    )
    fsdp_cpu_offload: bool = option(False, "Keep the shards in host memory.")
    fsdp_config: Keywords | None = option(None, "transformers' form of the field above: cpu_offload, as JSON.")
    tp_size: Count = option(1, "Processes that split each layer, by the model's own tensor-parallel plan.")
    cp_size: Count = option(1, "Processes that split the tokens of each micro-batch.")

    @property
    def data_parallel_size(self) -> int:
        return max(process_info().size // (self.tp_size * self.cp_size), 1)

    def layout(self) -> ParallelLayout:
        """For the processes that there are."""
        _, size, _, local_size = process_info()
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise InputError("burnish does not use DeepSpeed. Launch without it, and set fsdp.")
        if unknown := (self.fsdp_config or {}).keys() - _USUAL_KEYS - {"cpu_offload"}:
            raise InputError(f"fsdp_config cannot hold {min(unknown)!r}. It takes cpu_offload.")
        if size % (self.tp_size * self.cp_size):
            raise InputError(
                f"tp_size={self.tp_size} and cp_size={self.cp_size} need a multiple of {self.tp_size * self.cp_size} "
                f"processes, but the run has {size}. Use --num_processes or torchrun."
            )
        fsdp = self.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        among = local_size if fsdp == "hybrid_shard" else size
        if fsdp and (among % self.tp_size or size % among):
            raise InputError("hybrid_shard needs as many processes on each machine, and a multiple of tp_size.")
        shards = among // self.tp_size if fsdp else 1
        offloads = self.fsdp_cpu_offload or bool((self.fsdp_config or {}).get("cpu_offload"))
        offloads |= bool(fsdp) and os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true"
        if offloads and shards == 1:
            raise InputError("fsdp_cpu_offload needs fsdp over several processes. For one, use optimizer_offloading.")
        return ParallelLayout(shards, self.tp_size, self.cp_size, offloads)
