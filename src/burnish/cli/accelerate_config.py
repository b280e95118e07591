"""`--accelerate_config`, which exports what `accelerate launch` would. burnish then starts the processes itself."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from burnish.utils import InputError
from burnish.utils.text import read_text_file
from burnish.utils.yaml_text import MAX_MEGABYTES, parse_value

_FSDP = {"distributed_type": "FSDP"}
PRESETS: dict[str, Mapping[str, object]] = {  # They have the names and the sharding of TRL's.
    "single_gpu": {"distributed_type": "NO"},
    "multi_gpu": {"distributed_type": "MULTI_GPU"},
    **dict.fromkeys(("fsdp1", "fsdp2"), _FSDP),
    **{f"zero{n}": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": n}} for n in (1, 2, 3)},
}
_UNPREFIXED = ("gradient_accumulation_steps", "gradient_clipping")
_DEVICES = ("CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def export_accelerate_config(name: str) -> object:
    """Export the variables of a file of `accelerate config`, or of a preset, and return its number of processes."""
    path = Path(name)
    is_file = path.exists() and not path.is_dir()  # A run's folder may well be named for a preset.
    if not is_file and name not in PRESETS:
        raise InputError(f"accelerate_config must be a file or one of {', '.join(PRESETS)}, not {name!r}.")
    config = parse_value(read_text_file(path, MAX_MEGABYTES), name) if is_file else PRESETS[name]
    if not isinstance(config, Mapping) or "distributed_type" not in config:
        raise InputError(f"{name} is not a file of `accelerate config`: it has no distributed_type.")
    kind = str(config["distributed_type"] or "NO").upper()  # YAML reads a bare NO as false.
    if kind not in ("NO", "FSDP", "DEEPSPEED") and not kind.startswith("MULTI_"):
        raise InputError(f"{name}: burnish does not support distributed_type {kind}. Use MULTI_GPU, FSDP or DEEPSPEED.")
    if config.get("num_machines", 1) != 1 or config.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE":
        problem = f"{name}: accelerate_config starts processes on this machine only, so num_machines must be 1"
        raise InputError(f"{problem}. Run `accelerate launch --config_file FILE -m burnish` on each machine.")
    for variable, value in _variables(config, kind, name):
        try:
            os.environ[variable.upper()] = "no" if value is False and "PRECISION" in variable else str(value)
        except (ValueError, OSError) as error:
            raise InputError(f"{name}: cannot export {variable!r}: {error}.") from None
    return 1 if kind == "NO" else config.get("num_processes")


def _variables(config: Mapping[str, object], kind: str, name: str) -> Iterator[tuple[str, object]]:
    def block(title: str, prefix: str) -> Iterator[tuple[str, object]]:
        if not isinstance(values := config.get(title) or {}, Mapping):
            raise InputError(f"{name}: {title} must hold lines of the form `name: value`.")
        return ((str(key).removeprefix(prefix), value) for key, value in values.items())

    yield f"ACCELERATE_USE_{kind}", True
    yield "ACCELERATE_USE_CPU", bool(config.get("use_cpu")) or kind == "MULTI_CPU"
    yield "ACCELERATE_MIXED_PRECISION", config.get("mixed_precision", "no")
    yield "ACCELERATE_USE_PARALLELISM_CONFIG", bool(config.get("parallelism_config"))
    yield from ((variable, ids) for variable in _DEVICES if (ids := config.get("gpu_ids")) not in (None, "all"))
    yield from ((f"FSDP_{key}", value) for key, value in block("fsdp_config", "fsdp_"))
    yield from ((f"ACCELERATE_DYNAMO_{key}", value or "no") for key, value in block("dynamo_config", "dynamo_"))
    yield from ((f"PARALLELISM_CONFIG_{key}", n) for key, n in block("parallelism_config", "parallelism_config_"))
    for key, value in block("deepspeed_config", "deepspeed_"):
        yield f"ACCELERATE_{key}" if key in _UNPREFIXED else f"ACCELERATE_DEEPSPEED_{key}", value
