import json
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from burnish import BurnishError, SFTConfig
from burnish.cli import main
from burnish.memory.plan import ActivationPlan, ActivationPolicy, MemoryNeeds
from burnish.utils import hardware

import plain
import runs
import steps
import tiny

NEEDS = MemoryNeeds(
    {"weights": 100, "optimizer": 900}, layers=10, layer=30, stream=1, cache=2, row_tokens=10, likely_tokens=50
)


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (3600, ActivationPolicy()),
        (3599, ActivationPolicy(1, True)),
        (800, ActivationPolicy(10, True)),
        (700, ActivationPolicy(10)),
        (600, ActivationPolicy(10, True, True)),
    ],
)
def test_the_fastest_treatment_that_fits_is_chosen(room, expected):
    plan = ActivationPlan(NEEDS, 1000 + room)
    plan.check()
    assert plan.activation_policy(10) == expected and plan.activation_policy(1) == ActivationPolicy()
    assert sum(plan.breakdown(plan.fitting_tokens).values()) <= plan.budget


def test_the_users_choices_are_kept():
    assert ActivationPlan(NEEDS, 10**6, "selective").activation_policy(1) == ActivationPolicy(10, True)
    assert ActivationPlan(NEEDS, 1600, False).activation_policy(10) == ActivationPolicy(0, False, True)
    with pytest.raises(
        BurnishError, match=r"leave activation_checkpointing on auto; allow activation_offloading; train a LoRA"
    ):
        ActivationPlan(NEEDS, 1600, False, False).check()
    with pytest.raises(BurnishError, match="sampler's cache"):
        ActivationPlan(replace(NEEDS, least_cached=5000), 4000).check()


@pytest.mark.parametrize(("text", "size"), [("4GB", 4e9), ("1.5 GiB", 1.5 * 2**30), ("500mb", 5e8), (4e9, 4e9)])
def test_sizes(text, size):
    assert SFTConfig(memory_budget=text).memory_budget == size


@pytest.mark.parametrize("text", ["4", "lots", -1])
def test_a_size_needs_a_unit(text):
    with pytest.raises(BurnishError, match="memory_budget cannot be"):
        SFTConfig(memory_budget=text)


def budget_for(method, folder, activation_policy):
    """The least under which the longest row gets this treatment."""
    plan = steps.METHODS[method](steps.build(method), folder, {})[0]._method.planner.plan
    return plan.budget - plan.room + plan.activation_bytes(plan.needs.row_tokens, activation_policy)


@pytest.mark.parametrize("treatment", [ActivationPolicy(1, True), ActivationPolicy(2, True, True)], ids=str)
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_a_tight_budget_gives_the_plain_gradient(method, activation_policy, tmp_path, capsys):
    step = steps.METHODS[method](
        steps.build(method), tmp_path, {"memory_budget": budget_for(method, tmp_path, activation_policy)}
    )
    plain.assert_same_step(*step)
    assert activation_policy.describe(2) in capsys.readouterr().err


def test_if_nothing_fits_the_run_does_not_start(tmp_path):
    with pytest.raises(BurnishError, match=r"needs at least .* but the budget is 0\.10 GB"):
        steps.sft(tiny.model(), tmp_path, {"memory_budget": "100MB"})


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_running_out_of_memory_retries_the_step_with_a_tighter_plan(method, tmp_path, capsys):
    model = steps.build(method)
    step = steps.METHODS[method](model, tmp_path, {})

    longest = step[0]._method.planner.plan.needs.row_tokens

    def overflow(module, args):
        if args[0].shape[1] > longest and torch.is_grad_enabled():
            raise torch.OutOfMemoryError

    model.model.layers[1].register_forward_pre_hook(overflow)
    plain.assert_same_step(*step)
    assert "ran out of memory" in capsys.readouterr().err


def test_running_out_of_memory_with_the_smallest_plan_is_a_clear_error(tmp_path):
    model = tiny.model()
    trainer, *_ = steps.sft(model, tmp_path, {})

    def overflow(module, args):
        raise torch.OutOfMemoryError

    model.model.layers[1].register_forward_pre_hook(overflow)
    with pytest.raises(BurnishError, match="even with the smallest plan"):
        trainer.train()


def test_a_resumed_run_keeps_its_cut_where_that_still_fits(tmp_path, capsys):
    budget = budget_for("sft", tmp_path, ActivationPolicy(1, True))
    unbroken = runs.make("sft with lora", tmp_path / "unbroken", memory_budget=budget, batch_size=8)
    unbroken.train()
    with pytest.raises(runs.Crash):
        runs.make(
            "sft with lora", tmp_path / "moved", callbacks=[runs.crash_after(5)], memory_budget=budget, batch_size=8
        ).train()
    moved = runs.make("sft with lora", tmp_path / "moved", batch_size=8)
    assert moved._method.layout() != unbroken._method.layout()
    moved.train(resume_from_checkpoint=True)
    torch.testing.assert_close(runs.weights(moved), runs.weights(unbroken), atol=0, rtol=0)
    assert "not bit for bit" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ["sft"],
        ["dpo", "--use_peft"],
        ["kto", "--precompute_ref_log_probs"],
        ["reward"],
        ["grpo", "--beta", "0.1", "--reward_funcs", "think_format_reward"],
        ["distill", "--teacher_model_name_or_path", "model"],
    ],
    ids=lambda flags: flags[0],
)
def test_the_plan_command_needs_no_weights_and_tells_the_runs_plan(flags, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row | {"completion": row["chosen"], "label": True} for row in tiny.preference_rows()]
    (tmp_path / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
    flags = [
        *flags,
        "--model_name_or_path",
        tiny.save("model"),
        "--dataset_name",
        "rows.json",
        "--max_steps",
        "1",
        "--memory_budget",
        "2GB",
    ]
    flags += ["--max_completion_length", "4"] * (flags[0] in ("grpo", "distill"))
    assert main(flags) == 0
    (line,) = (each for each in capsys.readouterr().err.splitlines() if "Memory: " in each)
    (tmp_path / "model" / "model.safetensors").unlink()
    assert main(["plan", *flags]) == 0
    shown = capsys.readouterr()
    assert line in shown.err and "optimizer" in shown.out


@pytest.mark.parametrize(("limit", "free", "budget"), [("max", 100, 85), ("20000000000", 100, 17), ("max", 30.2, 30)])
def test_the_default_budget_is_most_of_what_the_container_has_and_is_free(limit, free, budget, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{limit}\n", encoding="utf-8")
    monkeypatch.setattr(hardware, "_CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "missing"])
    own = psutil.Process().memory_info().rss
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100e9, available=free * 1e9 - own))
    assert hardware.default_memory_budget(torch.device("cpu")) == budget * 1e9
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10e9)
    assert hardware.default_memory_budget(torch.device("mps")) == 8.5e9
