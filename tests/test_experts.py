"""Mixtures of experts: adapters on fused experts, 4-bit loading, and the passes of the balancing loss."""

import json
from pathlib import Path

import families
import peft
import pytest
import torch
from packaging.version import Version
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from burnish import BurnishError
from burnish.cli import main
from burnish.models.adapters import add_adapter

import plain
import steps
import tiny

FOUR_BITS = {"model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}}
TARGETS = [
    {"target_modules": ["q_proj", "experts"]},
    {"target_modules": ["q_proj", "gate_up_proj", "down_proj"]},
    {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
]
SWITCHES = [{"micro_batch_tokens": 90}, {"activation_checkpointing": True, "activation_offloading": True}]
needs_recent_peft = pytest.mark.skipif(
    Version(peft.__version__) < Version("0.22"), reason="An older peft misreads the names of experts."
)


@needs_recent_peft
@pytest.mark.parametrize(
    ("architecture", "targets", "switch"), tiny.covering(["experts", "sinks"], TARGETS, SWITCHES), ids=str
)
def test_an_adapter_on_the_experts_gets_the_plain_gradient(architecture, targets, switch, tmp_path):
    config = LoraConfig(r=2, init_lora_weights=False, **targets)
    model = add_adapter(tiny.model(architecture), config, "CAUSAL_LM", False, [])
    assert sum("experts" in name and "lora_A" in name for name, _ in model.named_parameters()) == 2 * 2
    step = steps.sft(model, tmp_path, switch)
    assert step[0].memory_plan.activations.needs.adapted_weights == 4 * 4 * 3 * 32 * 48
    plain.assert_same_step(*step)


def test_targets_that_miss_the_experts_are_reported(tmp_path, caplog):
    config = LoraConfig(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
    steps.make("SFT", tiny.model("sinks"), tmp_path, tiny.completion_rows(), {}, peft_config=config)
    assert "add experts to the target modules" in caplog.text
    config = LoraConfig(target_modules=["experts"], lora_dropout=0.05)
    with pytest.raises(BurnishError, match="Set lora_dropout to 0"):
        steps.make("SFT", tiny.model("sinks"), tmp_path, tiny.completion_rows(), {}, peft_config=config)


@needs_recent_peft
def test_4_bit_loading_says_what_stays_large_and_plans_for_it(tmp_path, caplog):
    pytest.importorskip("bitsandbytes")
    base, config = tiny.save(tmp_path / "base", "experts"), LoraConfig(target_modules=["q_proj", "experts"])
    trainer = steps.make("SFT", base, tmp_path / "out", tiny.completion_rows(), FOUR_BITS, peft_config=config)
    assert "the fused experts stay in 32 bits" in caplog.text
    assert trainer.memory_plan.breakdown["unquantized experts"] == 4 * 2 * 4 * 3 * 32 * 48
    trainer.train()
    trainer.save_model()
    opened = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "out")
    assert all(weight.any() for name, weight in opened.named_parameters() if "experts" in name and "lora_B" in name)


def passes_without_gradients(folder, switch):
    """Return their number, and that of the others."""
    model, modes = tiny.model("experts"), []
    step = steps.sft(model, folder, switch)
    model.model.layers[0].register_forward_pre_hook(lambda *_: modes.append(torch.is_grad_enabled()))
    plain.assert_same_step(*step)
    return modes.count(False), modes.count(True)


def test_the_first_micro_batch_counts_its_own_routing(tmp_path):
    assert passes_without_gradients(tmp_path, {"micro_batch_tokens": 1}) == (7, 8)


def test_a_step_that_fits_is_not_split(tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.models.planner._CPU_TOKENS", 100)
    assert passes_without_gradients(tmp_path, {}) == (0, 1)


@needs_recent_peft
@pytest.mark.parametrize(
    ("name", "flags"),
    tiny.covering(
        ["deepseek_v3", "mixtral", "mamba2", "gpt_oss", "qwen3_next", "llama4_text", "nemotron_h", "falcon_h1"],
        ["", "--lora_target_modules all-linear", "--lora_target_modules all-linear experts --lora_dropout 0"],
        unless=lambda name, flags: "experts" in flags and name in ("mamba2", "falcon_h1"),
    ),
)
def test_the_commands_usual_adapters_are_trained_and_saved(name, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    families.model(name).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    Path("rows.json").write_text(json.dumps(tiny.completion_rows(2)), encoding="utf-8")
    usual = "sft --model_name_or_path base --dataset_name rows.json --output_dir out --max_steps 1 --use_cpu --use_peft"
    assert main([*usual.split(), "--save_strategy=no", *flags.split()]) == 0
    keys = load_file("out/adapter_model.safetensors")
    assert any(".experts." in key for key in keys) == ("experts" in flags)
    assert any(".experts." not in key for key in keys) and not any("lm_head" in key for key in keys)


def test_names_that_peft_reads_as_the_experts_cannot_have_dropout():
    config = LoraConfig(target_modules=["gate_proj", "up_proj", "down_proj"], lora_dropout=0.1)
    with pytest.raises(BurnishError, match="Set lora_dropout to 0"):
        add_adapter(families.model("qwen3_moe"), config, "CAUSAL_LM", False, [])


@pytest.mark.skipif(Version(peft.__version__) >= Version("0.20"), reason="This peft loads such an adapter.")
def test_an_adapter_that_an_old_peft_could_not_load_again_is_refused(tmp_path):
    config = LoraConfig(target_modules=["q_proj"])
    with pytest.raises(BurnishError, match=r"cannot load an adapter for mixtral .* upgrade it"):
        steps.make("SFT", tiny.model("experts"), tmp_path, tiny.completion_rows(), {}, peft_config=config)
