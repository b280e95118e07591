"""Plans for accelerators, made for models without weights and cards that are only a size."""

from dataclasses import replace
from functools import cache
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from burnish import BurnishError, SFTConfig
from burnish.kernels import devices, head
from burnish.memory.plan import ActivationPolicy
from burnish.models import estimate
from burnish.models.causal_lm import CausalLM
from burnish.models.estimate import Workload
from burnish.models.placement import cast_weights
from burnish.models.planner import MemoryPlanner

import steps
import tiny

GIB = 2**30
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "0.5B": ("qwen2", 151_936, True, (896, 4864, 24, 14, 2)),
    "1.5B": ("qwen2", 151_936, True, (1536, 8960, 28, 12, 2)),
    "3B": ("qwen2", 151_936, True, (2048, 11_008, 36, 16, 2)),
    "8B": ("llama", 128_256, False, (4096, 14_336, 32, 32, 8)),
}
ROWS = Workload(row_tokens=2000, step_tokens=32 * 2000)
FUSED = SimpleNamespace(covers_norms_and_mlps=True)


@cache
def meta_model(name, has_adapter, dtype):
    kind, vocabulary, is_tied, sizes = SHAPES[name]
    shape = dict(zip(_FIELDS, sizes, strict=True))
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocabulary, tie_word_embeddings=is_tied, **shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")) if has_adapter else model
    cast_weights(model.parameters(), dtype)
    return model


@pytest.fixture
def card(monkeypatch):
    """An idle card beside a large host. A test may change its `total_memory` and `is_integrated`."""
    card = SimpleNamespace(total_memory=80 * GIB, is_integrated=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.total_memory, card.total_memory))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: card.total_memory)
    monkeypatch.setattr("burnish.models.planner.total_memory", lambda device: 128 * GIB)
    return card


def planner_for(name, has_adapter, device="cuda", dtype=torch.bfloat16, fused=FUSED, **settings):
    args = SFTConfig("unused", **settings)
    model = CausalLM(meta_model(name, has_adapter, dtype), dtype, args)
    model.runner = replace(model.runner, fused=fused)
    return MemoryPlanner(model, torch.device(device), dtype, args, ROWS)


@pytest.mark.parametrize(("name", "size"), [("0.5B", 4), ("3B", 14.7)])
def test_a_small_card_takes_an_adapter_in_fp16(name, size, card):
    card.total_memory = int(size * GIB)
    plan = planner_for(name, True, dtype=torch.float16, fused=None).plan()
    assert not plan.offloads_optimizer and not plan.activations.activation_policy(ROWS.row_tokens).offloads


@pytest.mark.parametrize("fused", [FUSED, None], ids=["fused", "plain"])
@pytest.mark.parametrize("size", [24, 22.5])
def test_micro_batches_have_a_floor_for_which_layers_are_recomputed(size, fused, card):
    card.total_memory = int(size * GIB)
    plan = planner_for("8B", True, fused=fused).plan()
    policy = plan.activations.activation_policy(plan.token_budget.limit)
    assert plan.token_budget.limit == 2048 and policy.recomputed and not policy.offloads
    assert sum(plan.breakdown.values()) <= plan.activations.budget
    assert plan.activations.activation_policy(100) == ActivationPolicy()


def test_the_floor_yields_to_the_users_settings_and_to_running_out_of_memory(card):
    card.total_memory = 24 * GIB
    assert planner_for("8B", True, micro_batch_tokens=300).plan().token_budget.limit == 300
    assert planner_for("8B", True, activation_checkpointing=False).plan().token_budget.limit < 1000
    planner = planner_for("8B", True)
    plan, limits = planner.plan(), []
    while plan is not None:
        limits.append(plan.token_budget.limit)
        plan = planner.reduce(plan)
    assert limits[0] > limits[-1]


def test_a_plan_tells_what_its_micro_batches_recompute_when_rows_are_short(card):
    card.total_memory = 24 * GIB
    plan = replace(planner_for("8B", True), workload=Workload(100, 10_000)).plan()
    assert "for the largest (2,048)" in str(plan) and "layers recomputed" in str(plan)


@pytest.mark.parametrize(
    ("name", "budget", "on_host", "tokens"),
    [("1.5B", 16, True, 8192), ("1.5B", 24, True, 8192), ("1.5B", 80, False, 8192), ("8B", 80, False, 8192)],
)
def test_plans_under_a_budget(name, budget, on_host, tokens, card):
    plan = planner_for(name, name == "8B", memory_budget=f"{budget}GB").plan()
    assert (plan.offloads_optimizer, plan.token_budget.preferred) == (on_host, tokens)
    assert sum(plan.breakdown.values()) <= budget * 1e9


def test_weights_that_do_not_fit_are_refused_unless_they_are_quantized(card):
    with pytest.raises(BurnishError, match="needs at least"):
        planner_for("8B", True, memory_budget="16GB").plan()
    four_bits = {"quantization_config": {"load_in_4bit": True}}
    plan = planner_for("8B", True, memory_budget="16GB", model_init_kwargs=four_bits).plan()
    assert plan.breakdown["workspace"] > 2 * 4096 * 14_336 + estimate._DITHER_BYTES


def test_frozen_weights_in_another_precision_count_twice(card):
    planner = planner_for("0.5B", True)
    assert replace(planner, dtype=torch.float16).plan().breakdown["weights"] > 1.9 * planner.plan().breakdown["weights"]


@pytest.mark.parametrize("device", ["mps", "cuda"])
def test_the_optimizer_stays_where_the_host_has_the_same_memory(device, card, caplog):
    card.total_memory, card.is_integrated = 24 * GIB, 1
    with pytest.raises(BurnishError, match=r"optimizer 24\.70 GB"):
        planner_for("1.5B", False, device).plan()
    assert not planner_for("0.5B", False, device, optimizer_offloading=True).plan().offloads_optimizer
    assert "share their memory" in caplog.text


def test_the_estimate_has_the_heads_tile():
    assert estimate._TILE_LOGITS == head._ACCELERATOR_TILE


def allocated_peak(run):
    """Return the most bytes that `run` holds at once in torch's CPU allocator."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    ("architecture", "has_adapter", "recomputes", "is_fused"),
    tiny.covering(["llama", "qwen3"], [False, True], [False, True], [False, True], together=1),
)
def test_the_estimate_is_what_the_layers_allocate(
    architecture, has_adapter, recomputes, is_fused, card, tmp_path, monkeypatch
):
    """An accelerator's layers run on the CPU, in Triton's interpreter if they are fused."""
    if is_fused and torch.accelerator.is_available():
        pytest.skip("Triton's interpreter is off.")
    monkeypatch.setattr(devices, "TRITON_DEVICES", ("cpu",) if is_fused else ())
    shape = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16, "num_hidden_layers": 4, "vocab_size": 272}
    settings = {"fp16": True, "activation_checkpointing": recomputes}
    settings |= {"disabled_fast_paths": [] if is_fused else ["fused_layers"]}
    rows = [{"text": tiny.words(63, seed)} for seed in range(8)]
    adapter = LoraConfig(r=2, target_modules="all-linear") if has_adapter else None
    trainer = steps.make("SFT", tiny.model(architecture, **shape), tmp_path, rows, settings, peft_config=adapter)
    model = trainer.model_wrapper
    assert type(model.runner.fused).__name__ == ("KernelLayers" if is_fused else "NoneType")
    (batch,) = model.make_micro_batches(trainer.train_examples[:])
    if is_fused:  # A kernel allocates nothing on a card, but the interpreter copies its arguments.
        monkeypatch.setattr("burnish.kernels.triton.layers.launch", lambda *_, **__: None)
    with trainer._weights.compute_precision(), trainer._weights.accumulate():
        peak = allocated_peak(lambda: model.read(batch)[0].sum().backward())
    plan = replace(trainer._planner, device=torch.device("cuda")).plan().activations
    needs = replace(plan.needs, logit_bytes=0)  # A CPU has other tiles, so the head does not run.
    expected = needs.peak_bytes(len(batch), plan.activation_policy(len(batch))) / estimate._ACCELERATOR_ALLOCATOR
    assert 0.9 < peak / expected < 1.1
