"""Translates a DeepSpeed config into burnish's settings. ZeRO becomes FSDP2, and DeepSpeed itself is never imported."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from burnish.config.language_model import LanguageModelConfig
from burnish.utils import InputError

# A key as the user wrote it, the field that it stands for, and that field's value.
ImpliedSetting = tuple[str, str, object]

_FIELDS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
    "tensor_parallel.autotp_size": "tp_size",
    "sequence_parallel_size": "cp_size",
}
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear"}
_OFFLOADS = {"offload_optimizer": "optimizer_offloading", "offload_param": "fsdp_cpu_offload"}
# The keys that work only with certain values, and what to do about another. The first pattern that fits counts.
_LIMITS: dict[str, tuple[tuple[object, ...], str]] = {
    "zero_optimization.stage": ((0, 1, 2, 3), "ZeRO has the stages 0 to 3."),
    "zero_optimization.offload_*.device": (("none", "cpu"), "Offload to cpu."),
    "zero_optimization.zero_quantized_*": ((False,), "Shards are sent in the compute precision."),
    "zero_optimization.zero_hpz_partition_size": ((0, 1), "Use fsdp='hybrid_shard'."),
    "zero_optimization.mics_shard_size": ((-1, 0), "Use fsdp='hybrid_shard'."),
    "optimizer.type": (("AdamW", "Adam", "adamw", "adam"), "Leave the optimizer out, and set optim."),
    "optimizer.params.adam_w_mode": ((True,), "Weight decay is always AdamW's."),
    "scheduler.type": (tuple(_SCHEDULES), "Leave the scheduler out, and set lr_scheduler_type."),
    "scheduler.params.warmup_min_lr": ((0,), "The warmup starts at 0."),
    "scheduler.params.warmup_type": (("linear", "log"), "The warmup is linear."),
}
_READ_SEPARATELY = "train_batch_size optimizer.params.betas"
# These tune DeepSpeed's own buffers, loss scaling and printing, so they cannot change the result.
_HARMLESS = """
    zero_optimization.* zero_allow_untested_optimizer zero_force_ds_cpu_optimizer fp16.* bf16.* bfloat16.* aio.*
    optimizer.params.torch_adam activation_checkpointing.* checkpoint.* data_types.* communication_data_type dump_state
    prescale_gradients gradient_predivide_factor steps_per_print wall_clock_breakdown memory_breakdown
"""


def read_deepspeed(config: Mapping[str, object], args: LanguageModelConfig) -> Iterator[ImpliedSetting]:
    """Yield the settings that the config asks for. Each is to be applied to `args` before the next is read."""
    values = {key: value for key, value in _flatten(config) if value not in ("auto", None)}
    for key, value in values.items():
        _check_supported(key, value)
    yield from ((key, name, values[key]) for key, name in _FIELDS.items() if key in values)
    yield from _read_sharding(values, args)
    yield from _read_optimizer(values, args)
    if values.get("train_batch_size", args.examples_per_step) != args.examples_per_step:
        parts = ("per_device_train_batch_size", "gradient_accumulation_steps")
        if any(getattr(args, name) != getattr(type(args), name) for name in parts):
            problem = f"DeepSpeed's train_batch_size is {values['train_batch_size']}"
            raise InputError(f"{problem}, but a step has {args.examples_per_step} examples. Set it to auto.")
        yield "train_batch_size", "batch_size", values["train_batch_size"]


def _flatten(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value under its dotted key. A block that is switched off says nothing, unless it is a precision."""
    for key, value in config.items():
        if not isinstance(value, Mapping):
            yield f"{prefix}{key}", value
        elif value.get("enabled") is not False or f"{prefix}{key}.enabled" in _FIELDS:
            yield from _flatten(value, f"{prefix}{key}.")


def _check_supported(key: str, value: object) -> None:
    for allowed, advice in (limit for pattern, limit in _LIMITS.items() if fnmatchcase(key, pattern)):
        if value not in allowed:
            raise InputError(f"burnish does not support DeepSpeed's {key}={value!r}. {advice}")
    if not any(
        fnmatchcase(key, pattern) for pattern in (*_FIELDS, *_LIMITS, *f"{_READ_SEPARATELY} {_HARMLESS}".split())
    ):
        raise InputError(f"burnish does not support DeepSpeed's {key}. It runs ZeRO as FSDP2; leave the rest out.")


def _read_sharding(values: Mapping[str, object], args: LanguageModelConfig) -> Iterator[ImpliedSetting]:
    if not (stage := values.get("zero_optimization.stage", 0)):
        return
    yield "zero_optimization.stage", "fsdp", args.fsdp or True
    if stage != 3:  # FSDP cannot shard the optimizer alone, so stage 1 runs as stage 2.
        yield "zero_optimization.stage", "fsdp_config", {"reshard_after_forward": False} | args.fsdp_options
    for block, name in _OFFLOADS.items():
        is_on = values.get(key := f"zero_optimization.{block}.device") == "cpu"
        if is_on and (stage == 3 or block == "offload_optimizer"):  # Only stage 3 has weights to offload.
            yield key, name, True
    if values.get("zero_optimization.cpu_offload"):
        yield "zero_optimization.cpu_offload", "optimizer_offloading", True


def _read_optimizer(values: Mapping[str, object], args: LanguageModelConfig) -> Iterator[ImpliedSetting]:
    if "optimizer.type" in values and "adamw" not in args.optim:
        raise InputError(f"DeepSpeed's optimizer is AdamW, but optim is {args.optim!r}. Leave one out.")
    if (betas := values.get(key := "optimizer.params.betas")) is not None:
        if not isinstance(betas, list) or len(betas) != 2:
            raise InputError(f"DeepSpeed's {key} must be a list of two numbers, or auto.")
        yield from ((key, name, beta) for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=True))
    if "scheduler.type" in values:
        if args.warmup_steps and values.get("scheduler.params.warmup_type") != "linear":
            problem = "burnish does not support DeepSpeed's logarithmic warmup"
            raise InputError(f"{problem}. Set scheduler.params.warmup_type to linear, or leave the scheduler out.")
        yield "scheduler.type", "lr_scheduler_type", _SCHEDULES[str(values["scheduler.type"])]
