"""4-bit and 8-bit weights under an adapter, and 8-bit optimizer moments."""

import json
from functools import partial

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from burnish import BurnishError, DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from burnish.cli import main

import plain
import tiny

ROWS = tiny.completion_rows()


def four_bits():
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("wide"), hidden_size=64, intermediate_size=128)


def test_an_adapter_on_a_4_bit_base_gets_the_gradient_of_the_dequantized_base(wide, tmp_path):
    args = SFTConfig(**tiny.settings(tmp_path, max_steps=1, max_grad_norm=0, activation_checkpointing=True))
    adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    trainer = SFTTrainer(wide, args, None, ROWS, ROWS, peft_config=adapter, quantization_config=four_bits())
    assert sum(weight.dtype == torch.uint8 for weight in trainer.model.parameters()) == 14
    trainer.evaluate()
    trainer.save_model(tmp_path / "start")
    base = AutoModelForCausalLM.from_pretrained(wide, quantization_config=four_bits(), device_map="cpu").dequantize()
    reference = plain.copy_of(PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True))
    plain.assert_same_step(trainer, reference, plain.sft_loss(reference, ROWS))


@pytest.mark.parametrize("source", tiny.quick(["name", "loaded"], "name"))
def test_4_bit_weights_that_are_packed_in_floats_are_never_cast(source, wide, tmp_path):
    def run(storage):
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=storage)
        load = partial(AutoModelForCausalLM.from_pretrained, wide, quantization_config=config, device_map="cpu")
        model = {"model": wide, "quantization_config": config} if source == "name" else {"model": load()}
        args = DPOConfig(**tiny.settings(tmp_path / storage, max_steps=2, learning_rate=1e-2, merge_adapter=True))
        data = {"train_dataset": tiny.preference_rows(2), "processing_class": tiny.tokenizer()}
        trainer = DPOTrainer(**model, ref_model=load(), args=args, peft_config=LoraConfig(r=2), **data)
        trainer.train()
        trainer.save_model()
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / storage / "merged").state_dict()
        trainer.model.unload()
        trainer.save_model(tmp_path / storage / "unloaded")
        packed = load_file(tmp_path / storage / "unloaded" / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
        return tiny.logged(trainer), trainer.memory_plan.breakdown["weights"], merged, packed.view(torch.uint8).view(-1)

    torch.testing.assert_close(run("bfloat16"), run("uint8"), atol=0, rtol=0)


@pytest.mark.parametrize("source", tiny.quick(["name", "loaded", "stored"], "name"))
def test_an_adapter_on_an_8_bit_base_is_packed_saved_and_merged(source, wide, tmp_path):
    eight_bits = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    quantized = AutoModelForCausalLM.from_pretrained(wide, **eight_bits, device_map="cpu")
    quantized.save_pretrained(tmp_path / "base")
    model = {"name": wide, "loaded": quantized, "stored": str(tmp_path / "base")}[source]
    args = SFTConfig(**tiny.settings(tmp_path / "out", max_steps=2, learning_rate=1e-2, merge_adapter=True))
    arguments = {"peft_config": LoraConfig(r=4, target_modules="all-linear")} | (eight_bits if source == "name" else {})
    trainer = SFTTrainer(model, args, None, ROWS, ROWS, tiny.tokenizer(), **arguments)
    assert sum(weight.dtype == torch.int8 for weight in trainer.model.parameters()) == 14
    assert trainer.model_wrapper.runner.can_pack
    trainer.train()
    trainer.save_model()
    loss = trainer.evaluate()["eval_loss"]
    assert loss < tiny.logged(trainer)[0] - 0.5
    base = AutoModelForCausalLM.from_pretrained(wide, **eight_bits, device_map="cpu")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "merged")
    for saved in (PeftModel.from_pretrained(base, tmp_path / "out"), merged):
        assert plain.sft_loss(saved, ROWS).item() == pytest.approx(loss, rel=1e-3)


def test_load_in_4bit_needs_an_adapter(wide, tmp_path, capsys):
    (tmp_path / "rows.json").write_text(json.dumps(tiny.preference_rows()), encoding="utf-8")
    flags = ["dpo", "--model_name_or_path", wide, "--dataset_name", str(tmp_path / "rows.json"), "--load_in_4bit"]
    flags += ["--output_dir", str(tmp_path / "out"), "--max_steps", "2"]
    assert main(flags) == 2 and "cannot be trained in full" in capsys.readouterr().err
    assert main(["plan", *flags, "--use_peft"]) == main([*flags, "--use_peft"]) == 0


@pytest.mark.slow
def test_verify_allows_for_the_rounding_of_8_bit_layers(wide, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS), encoding="utf-8")
    flags = ["--model_name_or_path", wide, "--dataset_name", str(tmp_path / "rows.json"), "--bf16", "false"]
    assert main(["verify", "sft", *flags, "--output_dir", str(tmp_path), "--use_peft", "--load_in_8bit"]) == 0


def test_8_bit_moments_learn_alike_and_do_not_mix_with_others(wide, tmp_path):
    def make(optim, folder):
        settings = tiny.settings(
            tmp_path / folder, max_steps=10, learning_rate=3e-3, save_strategy="steps", optim=optim
        )
        return SFTTrainer(wide, SFTConfig(**settings), train_dataset=ROWS)

    full, small = make("adamw_torch", "full"), make("adamw_8bit", "small")
    full.train(), small.train()
    assert tiny.logged(small) == pytest.approx(tiny.logged(full), rel=0.02) and tiny.logged(small) != tiny.logged(full)
    with pytest.raises(BurnishError, match="moments: was 32-bit, is 8-bit"):
        make("adamw_8bit", "full").train(resume_from_checkpoint=True)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_base_that_is_stored_in_4_bits_is_merged(is_loaded, wide, tmp_path):
    quantized = AutoModelForCausalLM.from_pretrained(wide, quantization_config=four_bits(), device_map="cpu")
    quantized.save_pretrained(tmp_path / "base"), tiny.tokenizer().save_pretrained(tmp_path / "base")
    args = SFTConfig(**tiny.settings(tmp_path / "out", max_steps=1, learning_rate=1e-2, merge_adapter=True))
    model = quantized if is_loaded else str(tmp_path / "base")
    trainer = SFTTrainer(model, args, None, ROWS, ROWS, tiny.tokenizer(), peft_config=LoraConfig(r=2))
    trainer.train()
    trainer.save_model()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "merged")
    assert plain.sft_loss(merged, ROWS).item() == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-4)


@pytest.mark.slow
def test_olora_on_a_4_bit_base_is_saved_and_merged(wide, tmp_path, caplog):
    args = SFTConfig(**tiny.settings(tmp_path, max_steps=1, learning_rate=1e-2, merge_adapter=True))
    adapter = LoraConfig(r=2, init_lora_weights="olora")
    trainer = SFTTrainer(wide, args, None, ROWS, ROWS, peft_config=adapter, quantization_config=four_bits())
    assert "on a base quantized in the same way" in caplog.text
    trainer.train()
    trainer.save_model()
    base = AutoModelForCausalLM.from_pretrained(wide, quantization_config=four_bits(), device_map="cpu")
    for layer in base.modules():  # On some CPUs, bitsandbytes would compute in bf16.
        layer.support_avx512bf16_for_cpu = False
    for saved in (PeftModel.from_pretrained(base, tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert plain.sft_loss(saved, ROWS).item() == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_4_bit_model_whose_adapter_was_unloaded_is_saved(wide, tmp_path, caplog):
    args = SFTConfig(**tiny.settings(tmp_path, max_steps=1, learning_rate=1e-2))
    trainer = SFTTrainer(wide, args, None, ROWS, peft_config=LoraConfig(), quantization_config=four_bits())
    trainer.train()
    live = trainer.model.merge_and_unload().state_dict()
    trainer.save_model()
    assert "The saved model is not checked" in caplog.text
    saved = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu").state_dict()
    torch.testing.assert_close(saved, live, rtol=0, atol=0)


@pytest.mark.slow
def test_ia3_on_a_loaded_4_bit_base_is_checked_and_merged(wide, tmp_path, caplog):
    args = SFTConfig(**tiny.settings(tmp_path, max_steps=1, learning_rate=1e-2, merge_adapter=True))
    model = AutoModelForCausalLM.from_pretrained(wide, quantization_config=four_bits(), device_map="cpu")
    trainer = SFTTrainer(model, args, None, ROWS, ROWS, peft_config=IA3Config())
    trainer.train()
    trainer.save_model()
    assert "not checked" not in caplog.text
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert plain.sft_loss(merged, ROWS).item() == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-4)
