"""What scripts do to a model before a trainer gets it, or between training and saving."""

from pathlib import Path

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel
from test_adapters import assert_same, logits, make, no_advice_from_peft, opened  # noqa: F401

import tiny


def trained(model, folder, config, **fields):
    trainer = make("SFT", model, folder, config, tokenizer=tiny.tokenizer(), **fields)
    trainer.train()
    return trainer, logits(trainer.model)


@pytest.mark.parametrize("saved_modules", tiny.quick([None, ["norm"]], None))
def test_a_model_whose_adapter_was_merged_and_unloaded_is_saved_in_full(saved_modules, llama, tmp_path):
    trainer, expected = trained(llama, tmp_path, LoraConfig(modules_to_save=saved_modules), merge_adapter=True)
    trainer.save_model()
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(tmp_path / "full")
    assert not (tmp_path / "full" / "adapter_config.json").exists()
    assert_same(opened(tmp_path / "full"), expected)


@pytest.mark.parametrize("is_stored", tiny.quick([True, False], False))
def test_an_adapter_that_was_merged_in_place_is_saved_once(is_stored, llama, tmp_path):
    trainer, expected = trained(llama if is_stored else tiny.model(), tmp_path, LoraConfig(), merge_adapter=True)
    trainer.model.merge_adapter()
    trainer.save_model()
    for model in (trainer.model, PeftModel.from_pretrained(opened(llama), tmp_path), opened(tmp_path / "merged")):
        assert_same(model, expected)


def test_a_scripts_autocast_and_inference_mode_do_not_fail_the_check(llama, tmp_path):
    trainer, expected = trained(llama, tmp_path, LoraConfig(init_lora_weights="pissa"), merge_adapter=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        trainer.save_model()
    assert_same(opened(tmp_path / "merged"), expected)


@pytest.mark.slow
def test_a_compiled_model_is_saved(llama, tmp_path):
    trainer, expected = trained(torch.compile(opened(llama), backend="eager"), tmp_path, None)
    trainer.save_model()
    assert_same(opened(tmp_path), expected)


@pytest.mark.parametrize("init", tiny.quick([False, "pissa"], False))
def test_an_adapter_that_transformers_added_is_trained_and_saved(init, llama, tmp_path):
    pytest.importorskip("peft", "0.20", reason="transformers' add_adapter refuses an older peft")
    model = opened(llama)
    model.add_adapter(LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=init, modules_to_save=["norm"]))
    before = logits(model)
    trainer = make("SFT", model, tmp_path, None, merge_adapter=True)
    assert_same(trainer.model, before)
    trainer.train()
    trainer.save_model()
    assert (logits(model) - before).abs().max() > 1e-3
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path), logits(model))
    assert_same(opened(tmp_path / "merged"), logits(model))


def test_the_card_opens_the_base_with_the_runs_config(llama, tmp_path, caplog, monkeypatch):
    options = {"rms_norm_eps": 0.1, "use_cache": False, "dtype": "float32", "attn_implementation": "eager"}
    trainer, expected = trained(llama, tmp_path, LoraConfig(), model_init_kwargs=options)
    trainer.save_model()
    assert "An adapter cannot hold the rms_norm_eps of model_init_kwargs" in caplog.text
    monkeypatch.chdir(tmp_path)
    code = (tmp_path / "README.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0]
    exec(code.replace(repr(Path(llama).name), repr(llama)), names := {})  # A card holds no local path.
    assert_same(names["model"], expected)


def test_generation_settings_on_the_config_are_saved_in_the_generation_config(llama, tmp_path):
    trainer, _ = trained(llama, tmp_path, None)
    trainer.model.config.max_length = 50
    trainer.save_model()
    assert opened(tmp_path).generation_config.max_length == 50


def test_an_unused_row_of_the_base_that_is_not_finite_does_not_fail_the_check(tmp_path):
    model = tiny.model(tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[-1] = torch.nan
    model.save_pretrained(tmp_path / "base")
    trainer, expected = trained(str(tmp_path / "base"), tmp_path / "out", LoraConfig())
    trainer.save_model()
    assert_same(PeftModel.from_pretrained(opened(tmp_path / "base"), tmp_path / "out"), expected)
