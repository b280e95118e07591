"""Prompt tuning, p-tuning and prefix tuning, against peft's own forward pass on padded rows."""

import pytest
import torch
from peft import (
    MultitaskPromptTuningConfig,
    PeftModel,
    PrefixTuningConfig,
    PromptEncoderConfig,
    PromptTuningConfig,
    get_peft_model,
)
from test_equivalence import SWITCHES
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from burnish import BurnishError

import plain
import plain_losses
import runs
import steps
import tiny

ADAPTERS = {
    "prompt": lambda **fields: PromptTuningConfig(num_virtual_tokens=3, **fields),
    "p-tuning": lambda **fields: PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=16, **fields),
    "prefix": lambda **fields: PrefixTuningConfig(num_virtual_tokens=3, **fields),
    "projected prefix": lambda **fields: PrefixTuningConfig(num_virtual_tokens=3, prefix_projection=True, **fields),
}
ROWS = tiny.completion_rows()


def adapted(method, architecture, adapter):
    task = "SEQ_CLS" if method == "reward" else "CAUSAL_LM"
    return get_peft_model(steps.build(method, architecture), ADAPTERS[adapter](task_type=task))


@pytest.mark.parametrize(
    ("method", "adapter", "switch"),
    tiny.covering(
        ["sft", "dpo", "orpo", "reward", "grpo"],
        ["prompt", "p-tuning", "prefix"],
        ["uneven micro-batches", "both", "padded"],
        unless=lambda method, adapter, switch: (method, switch) == ("reward", "padded"),
    ),
)
def test_virtual_tokens_get_the_plain_gradient(method, adapter, switch, tmp_path):
    trainer, *rest = steps.METHODS[method](adapted(method, "llama", adapter), tmp_path, SWITCHES[switch])
    assert trainer.model_wrapper.runner.can_pack
    plain.assert_same_step(trainer, *rest)


@pytest.mark.slow
@pytest.mark.parametrize("switch", [{}, {"disabled_fast_paths": ["packing"]}, SWITCHES["padded"]], ids=str)
@pytest.mark.parametrize("adapter", ["prompt", "prefix"])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2"])
def test_other_models_and_neftune_go_with_virtual_tokens(architecture, adapter, switch, tmp_path):
    with plain.neftune(5):
        step = steps.sft(adapted("sft", architecture, adapter), tmp_path, switch | {"neftune_noise_alpha": 5})
    plain.assert_same_step(*step)


def test_the_reference_of_a_new_prompt_is_the_bare_base(tmp_path):
    rows = tiny.preference_rows()
    trainer = steps.make("DPO", tiny.model(), tmp_path, rows, {}, peft_config=ADAPTERS["prompt"]())
    copy = plain.copy_of(trainer.model)
    plain.assert_same_step(trainer, copy, plain_losses.dpo(copy, tiny.model().requires_grad_(False), rows))


@pytest.mark.parametrize(("adapter", "architecture"), tiny.covering(["prefix", "prompt"], ["llama", "gpt2"]))
def test_completions_are_sampled_with_the_virtual_tokens(adapter, architecture, tmp_path):
    arguments = {"peft_config": ADAPTERS[adapter](), "reward_funcs": runs.noisy_reward}
    settings = {"max_completion_length": 4}
    trainer = steps.make("GRPO", tiny.model(architecture), tmp_path, tiny.prompt_rows(), settings, **arguments)
    trainer.train()
    assert tiny.logged(trainer, "sampling/sampling_logp_difference/mean")[0] < 1e-4


@pytest.mark.parametrize(
    ("adapter", "source"), tiny.covering(ADAPTERS, ["float32", "bfloat16", "in memory", "reward model"])
)
def test_the_saved_adapter_is_the_trained_one(adapter, source, tmp_path):
    is_reward, is_half = source == "reward model", source == "bfloat16"
    base = tiny.save(tmp_path / "base", dtype=torch.bfloat16 if is_half else torch.float32)
    settings = {"max_steps": 2, "learning_rate": 1e-2, "bf16": is_half}
    method, rows = ("Reward", tiny.preference_rows()) if is_reward else ("SFT", ROWS)
    model = tiny.model() if source == "in memory" else base
    trainer = steps.make(method, model, tmp_path / "out", rows, settings, peft_config=ADAPTERS[adapter]())
    trainer.train()
    trainer.save_model()
    if is_reward:
        opened = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        loss = plain_losses.reward(
            PeftModel.from_pretrained(opened, tmp_path / "out"), [r | {"margin": 0} for r in rows]
        )
    else:
        opened = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        loss = plain.sft_loss(PeftModel.from_pretrained(opened, tmp_path / "out"), rows)
    assert loss.item() == pytest.approx(trainer.evaluate(rows)["eval_loss"], rel=1e-2 if is_half else 1e-5)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (MultitaskPromptTuningConfig(num_virtual_tokens=3), {}, "MultitaskPromptTuningConfig is not supported"),
        (PromptTuningConfig(), {}, "num_virtual_tokens cannot be None"),
        (ADAPTERS["prompt"](), {"merge_adapter": True}, "does not work with merge_adapter"),
        (ADAPTERS["prefix"](), {"padded": True, "gradient_checkpointing": True}, "only on packed rows"),
        (ADAPTERS["prompt"](), {}, "has 128 positions"),
    ],
)
def test_what_cannot_go_with_virtual_tokens_is_refused(config, settings, message, tmp_path):
    model = tiny.model("gpt2", n_positions=131) if "positions" in message else tiny.model()
    with pytest.raises(BurnishError, match=message):
        steps.make("SFT", model, tmp_path, ROWS, settings, peft_config=config)
