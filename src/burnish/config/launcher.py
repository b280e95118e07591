"""Gives a config the settings that `accelerate launch` exports, and those of a DeepSpeed config."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from burnish.config.deepspeed import ImpliedSetting, read_deepspeed
from burnish.config.language_model import LanguageModelConfig
from burnish.config.scaling import KEEP_GATHERED, read_json_setting
from burnish.utils import InputError, logger, process_info

_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")  # numbered from 1


def follow_launcher(args: LanguageModelConfig) -> None:
    """Set the fields that the launcher and `deepspeed` ask for, once, and say which. Refuse a contradiction."""
    if vars(args).get("_has_followed_launcher"):
        return
    _apply(args, "accelerate", _read_accelerate(args))
    config = read_json_setting(args.deepspeed, "deepspeed")
    if config is None and _is_set("ACCELERATE_USE_DEEPSPEED"):
        file = _variable("ACCELERATE_DEEPSPEED_CONFIG_FILE")
        config = read_json_setting(file, "deepspeed_config_file") if file else _deepspeed_of_accelerate()
    if config is not None:
        _apply(args, "DeepSpeed", read_deepspeed(config, args), always_tell=True)
    _apply(args, "fsdp_config", _read_fsdp_checkpointing(args, args.fsdp_options.get("activation_checkpointing")))
    args._has_followed_launcher = True


def _apply(
    args: LanguageModelConfig, source: str, implied: Iterable[ImpliedSetting], always_tell: bool = False
) -> None:
    changes: dict[str, object] = {}
    for key, name, value in implied:
        if (current := getattr(args, name)) == value:
            continue
        # What is asked of the two FSDP fields only adds to their values.
        if name not in ("fsdp", "fsdp_config") and (name in changes or current != getattr(type(args), name)):
            raise InputError(f"{source}'s {key} asks for {name}={value!r}, but that is {current!r}. Change one.")
        setattr(args, name, value)
        changes[name] = getattr(args, name)
    if changes or always_tell:
        how = "FSDP2" if args.fsdp else "data parallelism"
        listed = ", ".join(f"{name}={value!r}" for name, value in changes.items())
        logger.info(f"The settings of {source} run as burnish's own {how}{f', with {listed}' if listed else ''}.")


def _variable(name: str) -> str:
    value = os.environ.get(name, "")
    return "" if value.lower() in ("none", "no", "auto") else value


def _is_set(name: str) -> bool:
    return _variable(name).lower() in ("true", "1", "yes")


def _number(name: str, default: float | None = None) -> float | None:
    with suppress(ValueError, OverflowError):
        return default if not (text := _variable(name)) else int(text) if text.isdecimal() else float(text)
    raise InputError(f"{name} must be a number, not {text!r}.")


def _read_accelerate(args: LanguageModelConfig) -> Iterator[ImpliedSetting]:
    if _is_set("ACCELERATE_USE_MEGATRON_LM"):
        raise InputError("burnish does not support accelerate's Megatron-LM. Use fsdp, tp_size and cp_size.")
    if (precision := _variable("ACCELERATE_MIXED_PRECISION").lower()) not in ("", "bf16", "fp16"):
        raise InputError(f"burnish does not support accelerate's mixed_precision={precision!r}. Use bf16.")
    if precision and args.bf16 is None and not args.fp16:  # As in transformers, the config's own precision comes first.
        yield "mixed_precision", precision, True
    if _is_set("ACCELERATE_USE_CPU"):
        yield "use_cpu", "use_cpu", True
    if (backend := _variable("ACCELERATE_DYNAMO_BACKEND")) and not args.compiles:
        yield "dynamo_backend", "torch_compile_backend", backend.lower()
        if (mode := _variable("ACCELERATE_DYNAMO_MODE")) not in ("", "default"):
            yield "dynamo_mode", "torch_compile_mode", mode
    if _is_set("ACCELERATE_USE_PARALLELISM_CONFIG"):
        yield from _read_parallelism()
    if _is_set("ACCELERATE_USE_FSDP"):
        yield from _read_fsdp(args)


def _read_parallelism() -> Iterator[ImpliedSetting]:
    kinds = ("TP", "CP", "SP", "DP_REPLICATE")
    tensor, context, sequence, replicas = (_number(f"PARALLELISM_CONFIG_{kind}_SIZE") or 1 for kind in kinds)
    sizes = {"tp_size": tensor, "cp_size": context * sequence}
    yield from (("parallelism_config", name, size) for name, size in sizes.items() if size > 1)
    if replicas > 1 and _is_sharded_by_parallelism():
        _, world_size, _, node_size = process_info()
        if replicas * node_size != world_size:
            problem = f"burnish does not support accelerate's dp_replicate_size={replicas} here"
            raise InputError(f"{problem}. It shards over all processes, or with one replica on each machine.")
        yield "dp_replicate_size", "fsdp", "hybrid_shard"


def _is_sharded_by_parallelism() -> bool:
    """Return whether a parallelism config leaves any processes to shard over. Without one, all of them do."""
    sizes = (_number(f"PARALLELISM_CONFIG_{kind}_SIZE") or 1 for kind in ("DP_SHARD", "CP"))
    return not _is_set("ACCELERATE_USE_PARALLELISM_CONFIG") or max(sizes) > 1


def _read_fsdp(args: LanguageModelConfig) -> Iterator[ImpliedSetting]:
    numbered = {str(number): name for number, name in enumerate(_STRATEGIES, start=1)}
    words = (_variable(name).lower() for name in ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD"))
    strategies = {numbered.get(word, word) for word in words}
    if unknown := strategies - {"", "true", "false", *_STRATEGIES}:
        raise InputError(f"accelerate has no FSDP strategy {min(unknown)!r}. It has {', '.join(_STRATEGIES)}.")
    if _variable("FSDP_IGNORED_MODULES"):
        raise InputError("burnish does not support accelerate's fsdp_ignored_modules. Every weight is sharded.")
    if "no_shard" in strategies or not _is_sharded_by_parallelism():
        return
    is_hybrid = any(strategy.startswith("hybrid") for strategy in strategies)
    yield "fsdp_sharding_strategy", "fsdp", "hybrid_shard" if is_hybrid else args.fsdp or True
    if strategies & KEEP_GATHERED:
        yield "fsdp_reshard_after_forward", "fsdp_config", {"reshard_after_forward": False} | args.fsdp_options
    if _is_set("FSDP_OFFLOAD_PARAMS"):
        yield "fsdp_offload_params", "fsdp_cpu_offload", True
    if _is_set("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD"):
        yield "fsdp_activation_checkpointing_offload", "activation_offloading", True
    yield from _read_fsdp_checkpointing(args, _is_set("FSDP_ACTIVATION_CHECKPOINTING"))


def _read_fsdp_checkpointing(args: LanguageModelConfig, is_on: object) -> Iterator[ImpliedSetting]:
    """transformers wants its own checkpointing off when FSDP's is on, so a false there is no contradiction."""
    if is_on and not args.checkpoints_activations:
        args.gradient_checkpointing, args.activation_checkpointing = None, "auto"
        yield "activation_checkpointing", "activation_checkpointing", True


def _deepspeed_of_accelerate() -> dict[str, object]:
    """Return the DeepSpeed config that accelerate makes of its own settings."""
    zero: dict[str, object] = {"stage": _number("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2)}
    for block in ("offload_optimizer", "offload_param"):
        zero[block] = {"device": _variable(f"ACCELERATE_DEEPSPEED_{block.upper()}_DEVICE") or "none"}
    steps = _number("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1)  # `accelerate config` writes 1 unless it is told more.
    config = {"zero_optimization": zero, "gradient_accumulation_steps": "auto" if steps == 1 else steps}
    return config | {"gradient_clipping": _number("ACCELERATE_GRADIENT_CLIPPING")}
