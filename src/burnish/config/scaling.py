"""The settings of sharded, tensor-parallel and context-parallel training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from typing_extensions import TypeAliasType

from burnish.config.settings import Count, Kwargs, PathStr, Settings, option
from burnish.utils import InputError, process_info
from burnish.utils.text import read_json_file

KEEP_GATHERED = {"false", "shard_grad_op", "hybrid_shard_zero2"}  # the values of reshard_after_forward that mean no
_FSDP_WORDS = {"full_shard", "auto_wrap", "shard_grad_op", "hybrid_shard"}
_FSDP_CONFIG_KEYS = ("cpu_offload", "reshard_after_forward", "activation_checkpointing")
_HARMLESS_FSDP_KEYS = {  # These keys of transformers describe what burnish does anyway, or tune its own wrapper.
    "version", "auto_wrap_policy", "transformer_layer_cls_to_wrap", "min_num_params", "use_orig_params",
    "cpu_ram_efficient_loading", "state_dict_type", "sync_module_states", "backward_prefetch", "forward_prefetch",
    "limit_all_gathers",
}  # fmt: skip


def _parse_fsdp(value: object) -> object:
    words = value.split() if isinstance(value, str) else value
    if not isinstance(words, list) or set(words) - _FSDP_WORDS:
        return value or False
    return "hybrid_shard" if "hybrid_shard" in words else bool(words)


FSDP = TypeAliasType("FSDP", Annotated[bool | Literal["hybrid_shard"], BeforeValidator(_parse_fsdp)])
JsonOrFile = TypeAliasType("JsonOrFile", Annotated[Kwargs | PathStr | None, Field(union_mode="left_to_right")])


def read_json_setting(value: dict[str, object] | str | None, name: str) -> dict[str, object] | None:
    """Return the object of a setting that may also name a JSON file."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        raise InputError(f"{name} is neither valid JSON nor the name of a file.")
    return read_json_file(Path(value), 1) if isinstance(value, str) else value or None


@dataclass(frozen=True)
class ParallelLayout:
    """The number of processes for FSDP's shards, for tensor parallelism and for context parallelism."""

    shards: int = 1
    tensor: int = 1
    context: int = 1
    offloads: bool = False
    reshards: bool = True


@dataclass(kw_only=True)
class ScalingConfig(Settings):
    """The settings that divide a model over several processes."""

    fsdp: FSDP = option(False, "Shard the model and optimizer over all processes, or within a node if hybrid_shard.")
    fsdp_cpu_offload: bool = option(False, "Keep FSDP's shards in CPU memory.")
    fsdp_config: JsonOrFile = option(None, "transformers' FSDP options, as JSON or a file, such as cpu_offload.")
    deepspeed: JsonOrFile = option(None, "A DeepSpeed config, as JSON or a file. Its ZeRO stage runs as FSDP2.")
    tp_size: Count = option(1, "The number of processes that split each layer by tensor parallelism.")
    cp_size: Count = option(1, "The number of processes that split a micro-batch's tokens by context parallelism.")

    @property
    def data_parallel_size(self) -> int:
        """The number of groups of processes that take different examples."""
        return max(process_info().size // (self.tp_size * self.cp_size), 1)

    @property
    def fsdp_options(self) -> dict[str, object]:
        """Return `fsdp_config`, with its keys as they are without the optional prefix."""
        options = read_json_setting(self.fsdp_config, "fsdp_config") or {}
        return {key.removeprefix("fsdp_"): value for key, value in options.items()}

    def layout(self) -> ParallelLayout:
        """Return how the running processes divide the model, or raise if their number does not fit."""
        _, world_size, _, node_size = process_info()
        fsdp, options = self.fsdp, self.fsdp_options
        if unknown := options.keys() - _HARMLESS_FSDP_KEYS - set(_FSDP_CONFIG_KEYS):
            raise InputError(f"fsdp_config cannot hold {min(unknown)!r}. It takes {', '.join(_FSDP_CONFIG_KEYS)}.")
        if world_size % (needed := self.tp_size * self.cp_size):
            problem = f"tp_size={self.tp_size} and cp_size={self.cp_size} need a multiple of {needed} processes"
            raise InputError(f"{problem}, but the run has {world_size}. Use --num_processes or torchrun.")
        group_size = node_size if fsdp == "hybrid_shard" else world_size
        if fsdp and (group_size % self.tp_size or world_size % group_size):
            raise InputError("hybrid_shard needs as many processes on each machine, and a multiple of tp_size.")
        shards = group_size // self.tp_size if fsdp else 1
        offloads = self.fsdp_cpu_offload or bool(options.get("cpu_offload"))
        if offloads and shards == 1:
            raise InputError("fsdp_cpu_offload needs fsdp over several processes. For one, use optimizer_offloading.")
        reshards = str(options.get("reshard_after_forward")).lower() not in KEEP_GATHERED
        return ParallelLayout(shards, self.tp_size, self.cp_size, offloads, reshards)
