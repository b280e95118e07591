"""A switch never changes the result: methods by models by switches, against `plain`."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import burnish

import plain
import tiny

SWITCHES = {
    "one micro-batch": {"micro_batch_tokens": 10_000},
    "uneven micro-batches": {"micro_batch_tokens": 90},
    "a row at a time": {"micro_batch_tokens": 1},
    "checkpointing": {"micro_batch_tokens": 200, "activation_checkpointing": True},
}


def one_step(folder, **changes):
    return tiny.settings(folder, max_steps=1, max_grad_norm=0, **changes)


def sft(model, folder, switch, **options):
    rows, reference = tiny.completion_rows(), plain.copy_of(model)
    args = burnish.SFTConfig(**one_step(folder, **switch, **options))
    trainer = burnish.SFTTrainer(model, args, train_dataset=rows, processing_class=tiny.tokenizer())
    return trainer, reference, plain.sft_loss(reference, rows, **options)


METHODS = {"sft": sft}
VARIANTS = [("sft", {"loss_type": "dft"})]


def with_trained_adapter(model):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("method", METHODS)
def test_a_switch_gives_the_plain_gradient(method, architecture, switch, tmp_path):
    plain.assert_same_step(*METHODS[method](tiny.model(architecture), tmp_path, SWITCHES[switch]))


@pytest.mark.parametrize("switch", ["one micro-batch", "a row at a time"])
@pytest.mark.parametrize(("method", "options"), VARIANTS, ids=str)
def test_each_loss_gives_the_plain_gradient(method, options, switch, tmp_path):
    plain.assert_same_step(*METHODS[method](tiny.model(), tmp_path, SWITCHES[switch], **options))


@pytest.mark.parametrize("switch", ["uneven micro-batches", "checkpointing"])
@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_gets_the_plain_gradient(method, switch, tmp_path):
    plain.assert_same_step(*METHODS[method](with_trained_adapter(tiny.model()), tmp_path, SWITCHES[switch]))


@pytest.mark.parametrize(("rows", "accumulated"), [(8, 1), (2, 4), (1, 8)])
@pytest.mark.parametrize("method", METHODS)
def test_only_the_product_of_the_batch_sizes_counts(method, rows, accumulated, tmp_path):
    switch = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulated}
    plain.assert_same_step(*METHODS[method](tiny.model(), tmp_path, switch))


@pytest.mark.parametrize("precision", [{"bf16": True}, {"fp16": True}], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "hybrid"])
def test_half_precision_is_close_to_the_plain_gradient(architecture, precision, tmp_path):
    step = sft(tiny.model(architecture), tmp_path, precision | {"micro_batch_tokens": 90})
    plain.assert_same_step(*step, tolerance=0.06 if "bf16" in precision else 0.01)


def test_packing_gives_the_gradient_of_its_rows(tmp_path):
    plain.assert_same_step(*sft(tiny.model(), tmp_path, {"packing": True, "max_length": 160}))


@pytest.mark.parametrize(
    ("architecture", "changes", "notice"),
    [
        ("mamba", {"state_size": 4}, "separate rows"),
        ("bloom", {}, "separate rows"),
        ("gpt_neox", {"intermediate_size": 48}, None),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0}, None),
        ("mistral", {"intermediate_size": 48, "num_key_value_heads": 2, "sliding_window": 7}, None),
        ("cohere", {"intermediate_size": 48, "num_key_value_heads": 2, "logit_scale": 0.3}, None),
        ("granite", {"intermediate_size": 48, "num_key_value_heads": 2, "logits_scaling": 3.0}, None),
        ("phi", {"intermediate_size": 48}, None),
    ],
)
def test_other_architectures_are_exact_or_fall_back(architecture, changes, notice, tmp_path, capsys):
    plain.assert_same_step(*sft(tiny.model(architecture, **changes), tmp_path, SWITCHES["uneven micro-batches"]))
    said = capsys.readouterr().err
    assert notice in said if notice else "separate rows" not in said and "own output head" not in said


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_only_the_hybrid_model_falls_back(architecture, tmp_path):
    trainer, *_ = sft(tiny.model(architecture), tmp_path, {})
    assert trainer._method.model.trunk.packs == (architecture != "hybrid")


def test_a_head_that_does_more_than_its_config_says_is_kept(tmp_path, capsys):
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda module, args, output: output * 0.5)
    plain.assert_same_step(*sft(model, tmp_path, {}))
    assert "keeps its own output head" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("method", METHODS)
def test_an_accelerator_gives_the_plain_gradient(method, architecture, tmp_path):
    step = METHODS[method](tiny.model(architecture), tmp_path, {"use_cpu": False, "micro_batch_tokens": 200})
    plain.assert_same_step(*step, tolerance=1e-3)
