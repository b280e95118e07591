"""One small step the plain way, and one with each switch that a run uses."""

import gc
import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from torch import Tensor

from burnish.config.online import GroupConfig, RewardedConfig, SamplingConfig
from burnish.config.settings import field_types
from burnish.config.training import FastPath, LanguageModelConfig
from burnish.rollout.sampling import Completion, Sampler, SamplingParams, SamplingRequest
from burnish.training.loop import in_mode
from burnish.training.optimizer import accumulate
from burnish.utils.errors import first_line
from burnish.utils.hardware import PeakMemory, trim_heap_above
from burnish.utils.logging import verbosity
from burnish.utils.terms import Round

Build = Callable[..., Any]  # (args, **arguments of the trainer that replace the run's own)

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}  # relative
_FP16_SCALE = 128.0
_ROWS, _CANDIDATES, _GROUP, _NEW_TOKENS, _LONG_ROW = 4, 256, 4, 24, 1200
_PLAIN = {
    "disabled_fast_paths": list(get_args(FastPath)),
    "micro_batch_tokens": 10**9,
    "activation_checkpointing": False,
    "gradient_checkpointing": None,
    "activation_offloading": False,
    "optimizer_offloading": False,
    "torch_compile": False,
    "torch_compile_backend": None,
    "torch_compile_mode": None,
    "bf16": False,
    "fp16": False,
    "memory_budget": 1e18,  # there is no optimizer, which the planner would count
}
# What would make the step large, or its loss depend on more than the weights. Each applies if the config has it.
_SMALL = {
    "batch_size": _ROWS,
    "packing": False,
    "generation_batch_size": None,
    "steps_per_generation": None,
    "dynamic_sampling": False,
    "mask_truncated_completions": False,
    "log_completions": False,
    "reward_weights": None,
}
_ALONE = {"fsdp": False, "fsdp_cpu_offload": False, "fsdp_config": None, "tp_size": 1, "cp_size": 1}
_ALWAYS = _ALONE | {
    "eval_fraction": None,
    "eval_strategy": "no",
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "save_strategy": "no",
}


@dataclass(frozen=True)
class Switch:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    fast_paths: tuple[str, ...] = ()
    rests_on: tuple[str, ...] = ()  # switches that are on in its step too


@dataclass(frozen=True)
class Finding:
    switch: str
    verdict: str  # "ok", "at fault", or "follows" where a switch that it rests on is at fault
    loss_error: float | None = None
    gradient_error: float | None = None
    tolerance: float | None = None
    seconds: float | None = None
    peak_bytes: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class _Step:
    loss: float
    gradients: dict[str, Tensor]
    tolerance: float
    seconds: float
    peak_bytes: int


def verify(args: LanguageModelConfig, build: Build) -> Iterator[Finding]:
    """The plain step first, then one finding a switch."""
    with TemporaryDirectory(prefix="burnish-verify-") as folder:
        args = _changed(args, _ALWAYS | {"output_dir": folder, "precompute_ref_log_probs": False, "use_vllm": False})
        switches, rows = _survey(build(args), args)
        small, samples = _small(args), _Replay()
        plain = _step(build, _changed(small, _PLAIN | _eager(args)), rows, samples)
        yield Finding("plain", "ok", seconds=plain.seconds, peak_bytes=plain.peak_bytes)
        failed: set[str] = set()
        for switch in switches:
            disabled = [each for each in get_args(FastPath) if each not in switch.fast_paths]
            settings = _changed(small, _PLAIN | switch.settings | {"disabled_fast_paths": disabled})
            blame = "follows" if failed & set(switch.rests_on) else "at fault"
            try:
                finding = _compared(switch.name, _step(build, settings, rows, samples), plain, blame)
            except Exception as error:  # the plain step ran, so this is the switch's doing
                finding = Finding(switch.name, blame, error=f"{type(error).__name__}: {first_line(error)}")
            failed |= set() if finding.verdict == "ok" else {switch.name}
            yield finding


def _survey(trainer: Any, args: LanguageModelConfig) -> tuple[list[Switch], list[Any]]:
    """The switches that the run's own plan uses, and four rows: one that spans tiles, and a short one twice."""
    method = trainer._method
    runner, plan = method.model.runner, method.memory_plan.activations
    activation_policy, packed = plan.activation_policy(plan.needs.row_tokens), ("packing",) * runner.can_pack
    compiling = {name: getattr(args, name) for name in _PLAIN if name.startswith("torch_compile")}
    recomputing = {"activation_checkpointing": "selective" if activation_policy.keeps_attention else True}
    candidates = [
        (True, Switch("micro-batches", {"micro_batch_tokens": 1})),
        (runner.can_pack, Switch("packing", {}, packed)),
        (runner.can_share_prefixes, Switch("shared prefixes", {}, (*packed, "shared_prefixes"), packed)),
        (method.model.uses_kernels, Switch("kernels", {}, ("kernels",))),
        (runner.fused, Switch("fused layers", {}, ("fused_layers",))),
        (activation_policy.recomputed, Switch("checkpointing", recomputing, packed, packed)),
        (activation_policy.offloads, Switch("offloading", {"activation_offloading": True})),
        (method.memory_plan.offloads_optimizer, Switch("optimizer on the host", {"optimizer_offloading": True})),
        (args.compiles, Switch("compile", compiling, packed, packed)),
    ]
    switches = [switch for is_used, switch in candidates if is_used]
    together = _together("all together", switches)
    if method.dtype != torch.float32:
        precision = Switch("precision", {"bf16": args.bf16, "fp16": args.fp16})
        exact = _together("all but precision", switches)
        switches += [exact, precision]
        together = _together("all together", switches)

    def size(row: Any) -> int:
        return sum(map(len, trainer._preprocessor.sequences(row).values()))

    rows = sorted(trainer._rows[:_CANDIDATES], key=size)
    long = max(bisect_right(rows, _LONG_ROW, key=size) - 1, 0)
    return [*switches, together], [rows[each % len(rows)] for each in (long, 0, 1, 1)]


def _together(name: str, switches: Sequence[Switch]) -> Switch:
    settings = {key: value for each in switches[1:] for key, value in each.settings.items()}  # in one micro-batch
    return Switch(
        name, settings, tuple(path for each in switches for path in each.fast_paths), tuple(s.name for s in switches)
    )


def _small(args: LanguageModelConfig) -> LanguageModelConfig:
    changes: dict[str, Any] = dict(_SMALL)
    if isinstance(args, SamplingConfig):
        changes |= {"max_completion_length": min(args.max_completion_length, _NEW_TOKENS), "max_new_tokens": None}
    if isinstance(args, GroupConfig):
        changes |= {"num_generations": _GROUP, "batch_size": 2 * _GROUP}
    return _changed(args, changes)


def _eager(args: LanguageModelConfig) -> dict[str, Any]:
    return {"model_init_kwargs": (args.model_init_kwargs or {}) | {"attn_implementation": "eager"}}


def _changed(args: LanguageModelConfig, changes: dict[str, Any]) -> LanguageModelConfig:
    args = copy(args)
    for name in changes.keys() & field_types(type(args)).keys():
        setattr(args, name, changes[name])
    return args


class _Replay:
    """Every step trains on the samples of the first."""

    sampler: Sampler

    def __init__(self) -> None:
        self._samples: list[list[Completion]] = []

    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        self._samples = self._samples or self.sampler.sample(requests, sampling)
        return self._samples


def _uneven_rewards(completions: Sequence[Any], **columns: Any) -> list[float]:
    """The run's own may tie, which would leave no gradient to compare."""
    return [math.sin(1 + each) for each in range(len(completions))]


def _step(build: Build, args: LanguageModelConfig, rows: list[Any], samples: _Replay) -> _Step:
    gc.collect()
    trim_heap_above(0)
    rewards = {"reward_funcs": _uneven_rewards} if isinstance(args, RewardedConfig) else {}
    with verbosity("error"):
        trainer = build(args, train_dataset=None, eval_dataset=None, **rewards)
    method, weights = trainer._method, trainer._weights
    if isinstance(args, SamplingConfig):
        samples.sampler, method.generator.sampler = method.generator.sampler, samples
    scale = _FP16_SCALE if method.dtype == torch.float16 else 1.0
    with (
        verbosity("error"),
        weights.computing(),
        in_mode(method.module, training=False),
        PeakMemory(weights.device) as peak,
    ):
        started = time.perf_counter()
        step = next(iter(method.prepare(deepcopy(rows[: method.batch_schedule.examples]), Round(0))))
        loss = accumulate(method, weights, step, lambda number: number, scale).means()["loss"]
        seconds = time.perf_counter() - started
    vars(samples).pop("sampler", None)  # it holds the model
    gradients = {name: each.div_(scale).cpu() for name, each in zip(weights.masters, weights.gradients, strict=True)}
    return _Step(loss, gradients, _TOLERANCES[method.dtype], seconds, peak.bytes)


def _compared(name: str, step: _Step, plain: _Step, blame: str) -> Finding:
    """The gradient's error is that of its worst tensor. A tiny tensor is measured by a share of the whole."""
    norms = {key: each.norm().item() for key, each in plain.gradients.items()}
    floor = 0.05 * math.hypot(*norms.values()) or 1e-30
    errors = [(step.gradients[key] - each).norm() / (norms[key] + floor) for key, each in plain.gradients.items()]
    gradient, loss = torch.stack(errors).max().item(), abs(step.loss - plain.loss) / max(abs(plain.loss), 1)
    if not math.isfinite(gradient + loss):
        return Finding(name, blame, error="the loss or the gradient is not finite")
    verdict = "ok" if max(gradient, loss) <= step.tolerance else blame
    return Finding(name, verdict, loss, gradient, step.tolerance, step.seconds, step.peak_bytes)
