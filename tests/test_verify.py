"""`burnish verify` passes a sound run, and names the switch in which a fault is planted."""

import gc
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from burnish.cli import main
from burnish.config.registry import METHODS
from burnish.kernels import lm_head
from burnish.memory import stores
from burnish.models import attention, batch, causal_lm, kernel_layers, layers, runner
from burnish.rollout import kv_cache
from burnish.training import master_weights

import tiny

EVERYTHING = ["--activation_checkpointing", "--activation_offloading", "--bf16", "--torch_compile_backend", "eager"]


@pytest.fixture
def verify(llama, tmp_path, capsys):
    gc.freeze()  # verify collects before each step, which takes long in a process that has run many tests

    def run(job, *flags, rows=None):
        rows = rows or (tiny.preference_rows() if job in ("dpo", "kto", "orpo", "reward") else tiny.completion_rows())
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        places = ["--model_name_or_path", llama, "--dataset_name", str(tmp_path / "rows.jsonl")]
        code = main(["verify", job, *places, "--use_cpu", "--output_dir", str(tmp_path / "out"), *flags])
        assert not (tmp_path / "out").exists()
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("job", tiny.quick(METHODS, "sft", "kto", "reward", "grpo", "online-dpo", "distill"))
def test_a_sound_run_passes(job, verify, tmp_path):
    flags = ["--reward_funcs", "think_format_reward"] if job in ("grpo", "rloo", "online-dpo") else []
    flags += ["--teacher_model_name_or_path", tiny.save(tmp_path / "teacher", seed=1)] if job == "distill" else []
    code, out, _ = verify(job, "--json", "--bf16", "false", *flags)
    report = json.loads(out)
    assert code == 0 and report["at_fault"] == [] and report["environment"]["torch"]
    used = [
        "plain",
        "micro-batches",
        "packing",
        "shared prefixes",
        *["kernels"] * (job != "reward"),
        "fused layers",
        *["sampler"] * (job in ("grpo", "rloo", "online-dpo", "distill")),
        "all together",
    ]
    assert [finding["switch"] for finding in report["switches"]] == used
    assert 0 < report["switches"][-1]["gradient_error"] < 1e-4 and report["switches"][-1]["peak_bytes"] > 0


@pytest.mark.slow
def test_the_table_has_a_row_for_each_switch(verify):
    code, out, _ = verify("sft", *EVERYTHING)
    assert code == 0 and [line[:18].strip() for line in out.splitlines()[5:]] == [
        "kernels", "checkpointing", "offloading", "compile", "all but precision", "precision", "all together"
    ]  # fmt: skip


def wrap(monkeypatch, owner, name, change):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(right(*args, **kwargs), *args))


def steeper(tensor):
    """Return the same values with another gradient, which no check of a forward pass can see."""
    return tensor + 0.5 * (tensor - tensor.detach())


def with_a_wrong_gradient(backend, *args):
    return SimpleNamespace(**vars(backend) | {"score_gradient": lambda *args: 1.01 * backend.score_gradient(*args)})


def in_bf16(values, *args):
    return values.mul_(1.5) if values.dtype == torch.bfloat16 else values


def misplaced(micro_batches, *args):
    """Give the micro-batches positions that do not count the shared prefix."""
    return [
        replace(batch, positions=torch.cat([torch.arange(s.stop - s.start) for s in batch.segments]))
        for batch in micro_batches
    ]


FAULTS = {
    "micro-batches": (causal_lm, "split_into_micro_batches", lambda runs, *args: runs[: max(len(runs) - 1, 1)]),
    "packing": (attention.PackedAttention, "attend", lambda output, *args: steeper(output)),
    "shared prefixes": (causal_lm.ModelWrapper, "make_micro_batches", misplaced),
    "kernels": (lm_head, "select_backend", with_a_wrong_gradient),
    "fused layers": (kernel_layers, "_norm", lambda output, *args: steeper(output)),
    "checkpointing": (runner, "checkpointing", lambda context, recomputed, *args: 1 / 0 if recomputed else context),
    "offloading": (stores.StoredCopy, "get", lambda data, *args: torch.zeros_like(data)),
    "compile": (layers, "_call_compiled", lambda output, *args: steeper(output)),
    "precision": (master_weights.MasterWeights, "_rounded", in_bf16),
}


@pytest.mark.xdist_group("dynamo")
@pytest.mark.parametrize("switch", FAULTS)
def test_a_planted_fault_is_named(switch, verify, monkeypatch):
    wrap(monkeypatch, *FAULTS[switch])
    flags = ["--bf16=false", *EVERYTHING[3:]] if switch == "compile" else EVERYTHING[:3]
    code, out, err = verify("sft", *flags, "--json", rows=tiny.completion_rows(4))
    assert code == 1 and json.loads(out)["at_fault"] == [switch] and f"At fault: {switch}. Train with" in err


def test_a_fault_in_the_samplers_cache_is_named(verify, monkeypatch):
    wrap(monkeypatch, kv_cache.Decode, "attend", lambda output, *args: 0.5 * output)
    code, out, _ = verify("grpo", "--reward_funcs", "think_format_reward", "--bf16", "false", "--json")
    assert code == 1 and json.loads(out)["at_fault"] == ["sampler"]


def test_a_disabled_fast_path_is_not_used(verify, monkeypatch):
    wrap(monkeypatch, *FAULTS["kernels"])
    monkeypatch.setattr(batch, "shared_tokens", None)
    monkeypatch.setattr(causal_lm, "probe_packing", None)
    assert verify("dpo", "--disabled_fast_paths", "kernels", "packing")[0] == 0
