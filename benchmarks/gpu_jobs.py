"""The parts of `on_gpu.py`, from the most valuable to the least, and the jobs in each."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gpu_checks import VERIFIED, run_tests, run_verify
from gpu_peers import Tuning, sample_with_vllm
from gpu_workloads import BUDGETS, TOY_BUDGETS, WORKLOADS, Generated, toy, toy_shape
from random_models import QWEN_SMALL
from worker import ROOT

PARTS = ("gpu-sft", "tests", "gpu-lora", "gpu-dpo", "verify", "gpu-grpo", "gpu-sae", "plans", "gpu-lora-4bit")
TEST_LOG = "tests.jsonl"
_PLANNED = ("gpu-sft", "gpu-lora")
_VERIFIED_SHAPE = replace(QWEN_SMALL, name=f"{QWEN_SMALL.name}-4-layers", layers=4)  # Each switch loads it again.


@dataclass(frozen=True)
class Job:
    name: str
    call: Callable  # It takes a `Tuning` first if the job has one.
    workload: object = None
    needs: tuple = ()  # packages
    tuning: Tuning | None = None
    python: str | None = None
    profiled_step: int | None = None


def make_jobs(part, args, machine):
    def sized(name, shape=None):
        workload = toy(WORKLOADS[name]) if args.toy else WORKLOADS[name]
        if not isinstance(workload, Generated):
            return workload
        shape = (toy_shape(shape) if args.toy else shape) if shape else workload.shape
        return replace(workload, shape=shape, model=str(args.models / shape.name))

    if part == "tests":
        yield Job(part, partial(run_tests, args.output / TEST_LOG, ROOT), needs=("pytest", "xdist"))
    elif part == "verify":
        for name, (source, *flags) in VERIFIED.items():
            workload = sized(source, _VERIFIED_SHAPE)
            yield Job(f"{part}/{name}", partial(run_verify, workload, flags), workload)
    elif part == "plans":
        budgets = [each for each in (TOY_BUDGETS if args.toy else BUDGETS) if each <= (machine["bytes"] or each)]
        for name in _PLANNED:
            for budget in budgets:
                workload = replace(sized(name), memory_budget=budget, steps=2)
                yield Job(f"{part}/{name}/{budget / 1e9:g}GB", partial(workload.run, "burnish", None), workload)
    else:
        yield from _sides(part, sized(part), machine, args.profile)


def _sides(part, workload, machine, profiles):
    is_sae = not isinstance(workload, Generated)
    needs = ("bitsandbytes",) if not is_sae and workload.is_quantized else ()
    # A step of GRPO has so many operations that its profile would take minutes to read.
    profiled_step = workload.steps + 1 if profiles and (is_sae or workload.method != "GRPO") else None
    ours = replace(workload, steps=profiled_step or workload.steps)
    call = partial(ours.run, "burnish", {} if is_sae else None)
    yield Job(f"{part}/burnish", call, workload, needs, profiled_step=profiled_step)
    if is_sae:
        yield Job(f"{part}/dense-torch", partial(workload.run, "torch", {}), workload)
        for name, settings in workload.peer_settings.items():
            yield Job(f"{part}/saelens-{name}", partial(workload.run, "sae_lens", settings), workload, ("sae_lens",))
        return

    liger = machine["device"] == "cuda" and "liger_kernel" in machine["installed"]
    padding_free = workload.method == "SFT" and machine["has_flash_attention"]  # TRL has it for SFT alone.
    best = Tuning(workload.best_rows, is_best=True, liger=liger, padding_free=padding_free, checkpointing=False)
    for name, tuning in {"best": best, "defaults": Tuning(workload.rows)}.items():
        yield Job(f"{part}/trl-{name}", partial(workload.run, "trl"), workload, ("trl", *needs), tuning)
    if workload.method == "GRPO":
        python = os.environ.get("BURNISH_VLLM_PYTHON")
        yield Job(
            f"{part}/vllm", partial(sample_with_vllm, workload), workload, () if python else ("vllm",), None, python
        )
