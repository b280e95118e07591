"""The memory plan, and the padded forward pass that follows it."""

import json
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from burnish import BurnishError, SFTConfig, SFTTrainer
from burnish.cli import main
from burnish.data.images import ImageTokenizer, LazyImage
from burnish.memory.plan import ActivationPlan, ActivationPolicy, MemoryNeeds
from burnish.models.causal_lm import CausalLM
from burnish.models.estimate import Workload
from burnish.models.planner import MemoryPlanner
from burnish.models.policy import Policy
from burnish.models.policy_setup import PolicySetup
from burnish.models.runner import pad_rows
from burnish.trainers import sae
from burnish.utils import hardware

import plain
import runs
import seeing
import steps
import tiny

NEEDS = MemoryNeeds(
    {"weights": 100, "optimizer": 900},
    layers=10,
    saved_bytes=30,
    working_bytes=30,
    hidden_bytes=1,
    cache_bytes=2,
    row_tokens=10,
    typical_tokens=50,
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
def test_the_fastest_policy_that_fits_is_chosen(room, expected):
    plan = ActivationPlan(NEEDS, 1000 + room)
    plan.check()
    assert plan.activation_policy(10) == expected and plan.activation_policy(1) == ActivationPolicy()
    assert sum(plan.breakdown(plan.max_tokens).values()) <= plan.budget


def test_the_users_choices_are_kept():
    assert ActivationPlan(NEEDS, 10**6, "selective").activation_policy(1) == ActivationPolicy(10, True)
    assert ActivationPlan(NEEDS, 1600, False).activation_policy(10) == ActivationPolicy(0, False, True)
    with pytest.raises(
        BurnishError, match=r"leave activation_checkpointing on auto; allow activation_offloading; train a LoRA"
    ):
        ActivationPlan(NEEDS, 1600, False, False).check()
    with pytest.raises(BurnishError, match="sampler's cache"):
        ActivationPlan(replace(NEEDS, min_cache_tokens=5000), 4000).check()


@pytest.mark.parametrize(("text", "size"), [("4GB", 4e9), ("1.5 GiB", 1.5 * 2**30), ("500mb", 5e8), (4e9, 4e9)])
def test_sizes(text, size):
    assert SFTConfig(memory_budget=text).memory_budget == size


@pytest.mark.parametrize("text", ["4", "lots", -1])
def test_a_size_needs_a_unit(text):
    with pytest.raises(BurnishError, match="memory_budget cannot be"):
        SFTConfig(memory_budget=text)


def budget_for(method, folder, policy):
    """Return the smallest budget under which the longest row gets this activation policy."""
    plan = steps.METHODS[method](steps.build(method), folder, {})[0].model_wrapper.runner.plan.activations
    return plan.budget - plan.free_bytes + plan.activation_bytes(plan.needs.row_tokens, policy)


@pytest.mark.parametrize("policy", [ActivationPolicy(1, True), ActivationPolicy(2, True, True)], ids=str)
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_a_tight_budget_gives_the_plain_gradient(method, policy, tmp_path, capsys):
    step = steps.METHODS[method](steps.build(method), tmp_path, {"memory_budget": budget_for(method, tmp_path, policy)})
    plain.assert_same_step(*step)
    assert policy.describe(2) in capsys.readouterr().err


def test_if_nothing_fits_the_run_does_not_start(tmp_path):
    with pytest.raises(BurnishError, match=r"needs at least .* but the budget is 0\.10 GB"):
        steps.sft(tiny.model(), tmp_path, {"memory_budget": "100MB"})


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_running_out_of_memory_retries_the_step_with_a_tighter_plan(method, tmp_path, capsys):
    model = steps.build(method)
    step = steps.METHODS[method](model, tmp_path, {})

    longest = step[0].model_wrapper.runner.plan.activations.needs.row_tokens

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


def test_a_resumed_run_keeps_its_token_budget_where_that_still_fits(tmp_path, capsys):
    budget = budget_for("sft", tmp_path, ActivationPolicy(1, True))
    unbroken = runs.make("sft with lora", tmp_path / "unbroken", memory_budget=budget, batch_size=8)
    unbroken.train()
    with pytest.raises(runs.Crash):
        runs.make(
            "sft with lora", tmp_path / "moved", callbacks=[runs.crash_after(5)], memory_budget=budget, batch_size=8
        ).train()
    moved = runs.make("sft with lora", tmp_path / "moved", batch_size=8)
    assert moved.checkpoint_layout() != unbroken.checkpoint_layout()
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
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "Memory: " in line)
    (tmp_path / "model" / "model.safetensors").unlink()
    assert main(["plan", *flags]) == 0
    shown = capsys.readouterr()
    assert line in shown.err and "optimizer" in shown.out


def planner_for(model, folder, workload, **settings):
    args = SFTConfig(**tiny.settings(folder, **{"memory_budget": "2GB"} | settings))
    return MemoryPlanner(CausalLM(model, torch.float32, args), torch.device("cpu"), torch.float32, args, workload)


def test_planning_leaves_the_model_alone_until_the_plan_is_applied(tmp_path):
    planner = planner_for(tiny.model(), tmp_path, Workload(50, 5000))
    model, runner, budget = planner.model, planner.model.runner, planner.model.budget
    plan = planner.plan()
    smaller = planner.reduce(plan)
    assert smaller.token_budget.limit < plan.token_budget.limit
    assert planner.with_budget(plan, smaller.token_budget).token_budget == smaller.token_budget
    assert planner.with_budget(smaller, plan.token_budget) == smaller
    assert model.runner is runner and model.budget is budget
    model.apply_memory_plan(plan)
    assert model.runner.plan is plan and model.runner.can_pack and model.budget == plan.token_budget
    assert runner.plan is None


def test_padded_micro_batches_count_their_logits_and_are_not_split(tmp_path):
    model, workload = tiny.model(), Workload(50, 5000, padded_tokens=4000)
    plan = planner_for(model, tmp_path, workload).plan()
    assert plan.breakdown["logits"] == 4000 * model.config.vocab_size * 8 and "padded" in str(plan)
    tight = planner_for(model, tmp_path, workload, memory_budget=sum(plan.breakdown.values()) - 1).plan()
    assert [bool(made.activations.activation_policy(4000).recomputed) for made in (tight, plan)] == [True, False]
    with pytest.raises(BurnishError, match="lower per_device_train_batch_size"):
        planner_for(model, tmp_path, replace(workload, padded_tokens=10**7)).plan()


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize(
    ("adapter", "settings"),
    [
        (False, {"activation_checkpointing": "selective"}),
        (True, {"activation_checkpointing": True, "activation_offloading": True}),
    ],
    ids=["selective", "offloaded lora"],
)
def test_an_unpacked_forward_follows_the_plan_and_keeps_the_gradient(adapter, settings, backward_inside, tmp_path):
    model = steps.build("sft", "llama", adapter).eval()
    planner = planner_for(model, tmp_path, Workload(20, 40, padded_tokens=40), **settings)
    planner.model.apply_memory_plan(planner.plan())
    runner, calls = planner.model.runner, []
    runner.base_model.register_forward_pre_hook(lambda *_: calls.append("model"))  # FSDP's root has such a hook
    runner.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append("mlp"))
    ids = torch.arange(10, 50).view(2, 20)
    mask = (ids < 45).long()
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def gradients(context):
        with context:
            loss = sum(model(input_ids=rows, attention_mask=mask, labels=rows).loss for rows in (ids, ids + 1))
            if backward_inside:
                return torch.autograd.grad(loss, weights)
        return torch.autograd.grad(loss, weights)

    actual = gradients(runner.unpacked_forward(40))
    assert calls == ["model", "mlp", "model", "mlp", "mlp", "mlp"]
    assert (runner._offloading.offloaded_bytes > 0) == ("activation_offloading" in settings)
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(actual, gradients(nullcontext()))


@pytest.mark.parametrize("architecture", seeing.ARCHITECTURES)
def test_padded_rows_may_hold_different_images(architecture):
    model, rows = seeing.model(architecture).eval(), seeing.completion_rows(3)  # with no image, one and two
    runner = CausalLM(model, torch.float32, image_tokenizer=ImageTokenizer(seeing.processor(architecture))).runner
    alone = [seeing.inputs(architecture, row) for row in rows]
    inputs = pad_rows([row["input_ids"][0] for row in alone])
    images = [LazyImage(str(id(image)), image.size, image) for row in rows for image in row["images"]]
    with runner.unpacked_forward(inputs["input_ids"].numel()):
        logits = model(**inputs, **runner.vision.padded_inputs(inputs["input_ids"], images)).logits
    for padded, row in zip(logits[1:], alone[1:], strict=True):
        expected = model(**row).logits[0]
        torch.testing.assert_close(padded[: len(expected)], expected)


def test_a_loaded_model_without_weights_is_refused(tmp_path):
    setup = PolicySetup(tiny.model().to("meta"), tiny.tokenizer(), SFTConfig(**tiny.settings(tmp_path)))
    with pytest.raises(BurnishError, match="on the meta device"):
        Policy(setup, None, "CAUSAL_LM", meta=False)


@pytest.mark.parametrize(("limit", "free", "budget"), [("max", 100, 85), ("20000000000", 100, 17), ("max", 30.2, 30)])
def test_the_default_budget_is_most_of_what_the_container_has_and_is_free(limit, free, budget, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{limit}\n", encoding="utf-8")
    monkeypatch.setattr(hardware, "_CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "missing"])
    used = psutil.Process().memory_info().rss
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100e9, available=free * 1e9 - used))
    assert hardware.default_memory_budget(torch.device("cpu")) == budget * 1e9
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10e9)
    assert hardware.default_memory_budget(torch.device("mps")) == 8.5e9


@pytest.mark.parametrize(
    ("architecture", "hook"),
    [("llama", "blocks.1.hook_mlp_out"), ("llama", "layers.0.mlp.down_proj:input"), ("gpt2", "h.0.mlp.c_fc")],
)
def test_an_sae_run_is_planned_without_weights(architecture, hook, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.json").write_text(json.dumps(tiny.completion_rows()), encoding="utf-8")
    flags = ["sae", "--model_name_or_path", tiny.save("model", architecture), "--dataset_name", "rows.json", "--k", "2"]
    flags += ["--max_steps", "1", "--train_batch_size_tokens", "32", "--hook_name", hook, "--n_batches_in_buffer", "4"]
    plans, plan_saes = [], sae.plan_saes
    monkeypatch.setattr(sae, "plan_saes", lambda *arguments: plans.append(plan_saes(*arguments)) or plans[-1])
    assert main(flags) == 0 and "Memory: about" in capsys.readouterr().err
    (tmp_path / "model" / "model.safetensors").unlink()
    assert main(["plan", *flags]) == 0 and "buffer" in capsys.readouterr().out
    assert plans[0].breakdown == plans[1].breakdown


def test_an_sae_run_over_its_budget_is_told_which_buffer_fits(tmp_path):
    def planned(**changes):
        return runs.make("topk saes", tmp_path, **{"n_batches_in_buffer": 40} | changes).memory_plan

    budget = sum(planned(n_batches_in_buffer=7).breakdown.values())
    assert planned(n_batches_in_buffer=7, memory_budget=budget).breakdown["buffer"] == 7 * 32 * 32 * 4
    with pytest.raises(BurnishError, match="n_batches_in_buffer=7 would fit"):
        planned(memory_budget=budget + 1)
    with pytest.raises(BurnishError, match="Lower d_sae"):
        planned(memory_budget=budget // 2)


@pytest.mark.parametrize("architecture", tiny.quick([*seeing.ARCHITECTURES, *seeing.TODAYS], *seeing.ARCHITECTURES))
def test_the_plan_covers_what_a_vision_tower_saves(architecture, tmp_path):
    def measured(**settings):
        """Return the plan's needs, and the bytes that the tower saves for a token."""
        model, rows, saved = seeing.model(architecture), seeing.completion_rows(3), {}
        args = SFTConfig(**tiny.settings(tmp_path, batch_size=3, max_steps=1, **settings))
        trainer = SFTTrainer(model, args, train_dataset=rows, processing_class=seeing.processor(architecture))
        inputs, weights = seeing.inputs(architecture, rows[1]), {weight.data_ptr() for weight in model.parameters()}

        def pack(tensor):
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = 0 if storage.data_ptr() in weights else storage.nbytes(), tensor
            return tensor

        pixels = {key: value for key, value in inputs.items() if key.startswith(("pixel_values", "image_"))}
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model.model.get_image_features(**pixels)
        tokens = (inputs["input_ids"] == model.config.image_token_id).sum()
        return trainer.memory_plan.activations.needs, sum(size for size, _ in saved.values()) / tokens

    (needs, saved), (frozen, _) = measured(gradient_checkpointing=False), measured(freeze_vision_tower=True)
    assert needs.fixed["vision tower"] == frozen.fixed["vision tower"] > 0 == frozen.tower_bytes
    assert 0.5 * saved < needs.tower_bytes < 3 * saved, (saved, needs.tower_bytes)
    assert 0 < measured()[0].tower_bytes < needs.tower_bytes
