"""`burnish verify`: one small step the plain way, and one with every switch that a run uses."""

import gc
import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, field
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor

from burnish.config.language_model import FastPath, LanguageModelConfig
from burnish.config.online import GroupConfig, RewardedConfig, SamplingConfig
from burnish.config.settings import field_types
from burnish.data.sequence import TokenSequence
from burnish.distributed import RankGroup
from burnish.models import CausalLM
from burnish.rollout.requests import Completion, Sampler, SamplingParams, SamplingRequest, Turns
from burnish.rollout.sampler import LocalSampler
from burnish.rollout.turns import WholeTurns
from burnish.trainers.model_trainer import ModelTrainer
from burnish.trainers.online import OnlineTrainer
from burnish.utils import first_line
from burnish.utils.hardware import PeakMemory, compute_dtype, trim_heap_above

AnyTrainer = ModelTrainer[Any, Any, Any]
Build = Callable[..., AnyTrainer]  # takes a config, and trainer arguments that replace the run's own

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
_NUM_EXAMPLES, _CANDIDATES, _GROUP_SIZE, _NEW_TOKENS, _LONG_EXAMPLE = 4, 256, 4, 24, 1200
_NO_COMPILE = {"torch_compile": False, "torch_compile_backend": None, "torch_compile_mode": None}
_PLAIN = {
    "disabled_fast_paths": list(get_args(FastPath)),
    "micro_batch_tokens": 10**9,
    "gradient_checkpointing": None,
    "memory_budget": 1e18,  # The step has no optimizer, which the planner would count.
    **dict.fromkeys(("activation_checkpointing", "activation_offloading", "optimizer_offloading"), False),
    **dict.fromkeys(("bf16", "fp16"), False),
    **_NO_COMPILE,
}
# These would make the step large, or its loss depend on more than the weights. Each applies if the config has it.
_SMALL = {
    "batch_size": _NUM_EXAMPLES,
    "log_level": "error",
    "top_entropy_quantile": 1.0,  # Rounding moves tokens across the quantile, which is no fault of a switch.
    **dict.fromkeys(("packing", "dynamic_sampling", "mask_truncated_completions", "log_completions"), False),
    **dict.fromkeys(("generation_batch_size", "steps_per_generation", "reward_weights")),
}
_ONE_PROCESS = {"fsdp_config": None, "tp_size": 1, "cp_size": 1} | dict.fromkeys(("fsdp", "fsdp_cpu_offload"), False)
_NO_EVALUATION = {"eval_fraction": None, "eval_strategy": "no", "eval_on_start": False, "load_best_model_at_end": False}


@dataclass(frozen=True)
class Switch:
    """A way to save time or memory that must not change the gradient, with the settings that turn it on."""

    name: str
    settings: Mapping[str, object] = field(default_factory=dict)
    fast_paths: tuple[str, ...] = ()
    depends_on: tuple[str, ...] = ()  # the other switches that are on in its step


@dataclass(frozen=True)
class Finding:
    """How the step with one switch compares with the plain step."""

    switch: str
    verdict: str  # "ok", "at fault", or "follows" if a switch that it depends on is at fault
    loss_error: float | None = None  # for the sampler, the mean error of its log-probabilities
    gradient_error: float | None = None
    tolerance: float | None = None
    seconds: float | None = None
    peak_bytes: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class _StepResult:
    loss: float
    gradients: dict[str, Tensor]
    tolerance: float
    seconds: float
    peak_bytes: int
    sampler_error: float | None  # how far the sampler's log-probabilities are from this step's model


def verify(args: LanguageModelConfig, build: Build) -> Iterator[Finding]:
    """Yield a finding for the plain step, and then one for every switch and for the sampler."""
    with TemporaryDirectory(prefix="burnish-verify-") as folder:
        changes = {"output_dir": folder, "save_strategy": "no", "precompute_ref_log_probs": False, "use_vllm": False}
        args = _changed(args, _ONE_PROCESS | _NO_EVALUATION | changes)
        switches, examples = _survey(build(args), args)
        small, replay, failed = _small(args), _ReplaySampler(), set[str]()

        def run(switch: Switch) -> _StepResult | Exception:
            disabled = [path for path in get_args(FastPath) if path not in switch.fast_paths]
            settings = {**_PLAIN, **switch.settings, "disabled_fast_paths": disabled}
            try:
                return _run_step(build, _changed(small, settings), examples, replay)
            except Exception as error:  # If the plain step runs, this is the switch's doing.
                return error.with_traceback(None)

        # If the method samples, the step with all switches goes first, so that the fast sampler draws for all steps.
        together = run(switches[-1]) if isinstance(args, SamplingConfig) else None
        eager = {"model_init_kwargs": (args.model_init_kwargs or {}) | {"attn_implementation": "eager"}}
        plain = _run_step(build, _changed(small, _PLAIN | eager), examples, replay)
        yield Finding("plain", "ok", seconds=plain.seconds, peak_bytes=plain.peak_bytes)
        for switch in switches:
            verdict = "follows" if failed & set(switch.depends_on) else "at fault"
            is_last = switch is switches[-1]
            if is_last and isinstance(together, _StepResult) and (error := plain.sampler_error) is not None:
                tolerance = together.tolerance
                yield Finding("sampler", "ok" if error <= tolerance else verdict, error, None, tolerance)
            finding = _compare(switch.name, together if together and is_last else run(switch), plain, verdict)
            if finding.verdict != "ok":
                failed.add(switch.name)
            yield finding


def _survey(trainer: AnyTrainer, args: LanguageModelConfig) -> tuple[list[Switch], list[object]]:
    """Return the switches that the run's plan uses, and four examples: one that spans tiles, and a short one twice."""
    runner, plan = trainer.model_wrapper.runner, trainer.memory_plan
    policy = plan.activations.activation_policy(plan.activations.needs.row_tokens)
    packing = ("packing",) if runner.can_pack else ()
    checkpointing = {"activation_checkpointing": "selective" if policy.keeps_attention else True}
    candidates = [
        (True, Switch("micro-batches", {"micro_batch_tokens": 1})),
        (runner.can_pack, Switch("packing", {}, packing)),
        (runner.can_share_prefixes, Switch("shared prefixes", {}, (*packing, "shared_prefixes"), packing)),
        (trainer.model_wrapper.uses_kernels, Switch("kernels", {}, ("kernels",))),
        (runner.fused, Switch("fused layers", {}, ("fused_layers",))),
        (policy.recomputed, Switch("checkpointing", checkpointing, packing, packing)),
        (policy.offloads, Switch("offloading", {"activation_offloading": True})),
        (plan.offloads_optimizer, Switch("optimizer on the host", {"optimizer_offloading": True})),
        (args.compiles, Switch("compile", {name: getattr(args, name) for name in _NO_COMPILE}, packing, packing)),
    ]
    switches = [switch for is_used, switch in candidates if is_used]
    if compute_dtype(args.device, args.bf16, args.fp16) != torch.float32:
        precision = Switch("precision", {"bf16": args.bf16, "fp16": args.fp16})
        switches += [_combine("all but precision", switches), precision]

    def num_tokens(example: object) -> int:
        return sum(map(len, trainer.preprocessor.sequences(example).values()))

    examples = sorted(trainer.train_examples[:_CANDIDATES], key=num_tokens)
    long = max(bisect_right(examples, _LONG_EXAMPLE, key=num_tokens) - 1, 0)
    switches.append(_combine("all together", switches))
    return switches, [examples[index % len(examples)] for index in (long, 0, 1, 1)]


def _combine(name: str, switches: Sequence[Switch]) -> Switch:
    # The first switch is left out of the settings, so that the examples share one micro-batch.
    settings = {key: value for switch in switches[1:] for key, value in switch.settings.items()}
    fast_paths = tuple(path for switch in switches for path in switch.fast_paths)
    return Switch(name, settings, fast_paths, tuple(switch.name for switch in switches))


def _small(args: LanguageModelConfig) -> LanguageModelConfig:
    changes = dict(_SMALL)
    if isinstance(args, SamplingConfig):
        changes |= {"max_completion_length": min(args.max_completion_length, _NEW_TOKENS), "max_new_tokens": None}
    if isinstance(args, GroupConfig):
        changes |= {"num_generations": _GROUP_SIZE, "batch_size": 2 * _GROUP_SIZE}
    return _changed(args, changes)


def _changed(args: LanguageModelConfig, changes: Mapping[str, object]) -> LanguageModelConfig:
    args = copy(args)
    for name in changes.keys() & field_types(type(args)).keys():
        setattr(args, name, changes[name])
    return args


class _ReplaySampler:
    """Samples once, and gives every later step the same completions."""

    requests: Sequence[SamplingRequest] = ()
    _sampler: Sampler | None = None
    ranks = RankGroup()

    def around(self, sampler: Sampler) -> Self:
        """Draw with `sampler`, unless the completions exist already."""
        self._sampler = None if self.requests else sampler
        return self

    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        if self._sampler is not None:  # It is dropped afterwards, because it holds its model.
            self._completions, self._sampler = self._sampler.sample(requests, sampling), None
            self.requests, self._head_options = requests, sampling.head_options
        return self._completions

    def push_weights(self, sampling: SamplingParams) -> None:
        return

    def share(self, count: int) -> slice:
        return slice(count)

    @contextmanager
    def turns(self, first: Sequence[SamplingRequest], sampling: SamplingParams, go_on: bool) -> Iterator[Turns]:
        sampler, self._sampler, numbers = self._sampler, None, count()
        if sampler is not None:
            self.requests, self._completions, self._head_options = [], [], sampling.head_options

        def sample(request: SamplingRequest) -> list[Completion]:
            if sampler is not None:
                self._completions += sampler.sample([request], sampling)
                self.requests = [*self.requests, request]
            return self._completions[next(numbers)]

        yield WholeTurns(sample)

    def logprob_error(self, model: CausalLM) -> float:
        """Return the mean absolute difference between the sampler's log-probabilities and the model's."""
        errors = []
        for request, completions in zip(self.requests, self._completions, strict=True):
            prompt = TokenSequence.from_ids(request.prompt, len(request.prompt), request.images)
            for completion in completions:
                expected = model.logprobs(prompt.with_completion(completion.ids), **self._head_options)
                errors.append(expected - completion.logprobs)
        return float(np.abs(np.concatenate(errors)).mean())


def _uneven_rewards(completions: Sequence[object], **columns: object) -> list[float]:
    """The run's own rewards may tie, which would leave no gradient to compare."""
    return [math.sin(1 + index) for index in range(len(completions))]


def _run_step(build: Build, args: LanguageModelConfig, examples: list[object], replay: _ReplaySampler) -> _StepResult:
    gc.collect()
    trim_heap_above(0)
    rewards = {"reward_funcs": _uneven_rewards} if isinstance(args, RewardedConfig) else {}
    trainer = build(args, train_dataset=None, eval_dataset=None, lazy=True, **rewards)
    trainer.setup_data()
    trainer.setup_models()
    if isinstance(trainer, OnlineTrainer):
        trainer.setup_training(sampler=replay.around(LocalSampler(trainer.model_wrapper)))
    else:
        trainer.setup_training()
    with PeakMemory(args.device) as peak:
        started = time.perf_counter()
        loss, gradients = trainer.compute_gradients(deepcopy(examples[: trainer.batch_schedule.examples]))
        seconds = time.perf_counter() - started
    sampler_error = replay.logprob_error(trainer.model_wrapper) if replay.requests else None
    gradients = {name: gradient.cpu() for name, gradient in gradients.items()}
    tolerance = _TOLERANCES[compute_dtype(args.device, args.bf16, args.fp16)]
    if getattr(trainer.model, "is_loaded_in_8bit", False):  # Such layers round their inputs too.
        tolerance = _TOLERANCES[torch.bfloat16]
    return _StepResult(loss, gradients, tolerance, seconds, peak.bytes, sampler_error)


def _compare(name: str, step: _StepResult | Exception, plain: _StepResult, verdict_if_wrong: str) -> Finding:
    """The gradient's error is that of its worst tensor. A tiny tensor is measured against a share of the whole."""
    if isinstance(step, Exception):
        return Finding(name, verdict_if_wrong, error=f"{type(step).__name__}: {first_line(step)}")
    norms = {key: gradient.norm().item() for key, gradient in plain.gradients.items()}
    floor = 0.05 * math.hypot(*norms.values()) or 1e-30
    errors = [(step.gradients[key] - plain.gradients[key]).norm() / (norm + floor) for key, norm in norms.items()]
    gradient_error = torch.stack(errors).max().item()
    loss_error = abs(step.loss - plain.loss) / max(abs(plain.loss), 1)
    if not math.isfinite(gradient_error + loss_error):
        return Finding(name, verdict_if_wrong, error="the loss or the gradient is not finite")
    verdict = "ok" if max(gradient_error, loss_error) <= step.tolerance else verdict_if_wrong
    return Finding(name, verdict, loss_error, gradient_error, step.tolerance, step.seconds, step.peak_bytes)
