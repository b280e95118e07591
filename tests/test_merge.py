"""`burnish merge`."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import burnish
from burnish import BurnishError
from burnish.cli import main
from burnish.models import merging

import finished
import steps
import tiny

IDS = torch.arange(5, 25)[None]
LORA = {"r": 2, "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": ("llama", None),
    "gemma": ("gemma2", None),  # The scale of its embeddings is rounded in bf16.
    "dora": ("gpt2", peft.LoraConfig(use_dora=True, fan_in_fan_out=True, **LORA)),
    "tied": ("llama", peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], **LORA)),
    "head": ("qwen3", peft.LoraConfig(modules_to_save=["lm_head"], **LORA)),
    "norms": ("qwen3", peft.LoraConfig(modules_to_save=["input_layernorm"], **LORA)),
    "pissa": ("llama", peft.LoraConfig(init_lora_weights="pissa", **LORA)),
    "ia3": ("llama", peft.IA3Config(task_type="CAUSAL_LM")),
    "experts": ("experts", peft.LoraConfig(target_parameters=["experts.down_proj"], target_modules=[], **LORA)),
}


def assert_same_logits(merged, expected):
    model = transformers.AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)
    torch.testing.assert_close(model(IDS).logits, expected(input_ids=IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", tiny.quick(ADAPTERS, "lora", "gemma", "tied", "ia3"))
def test_the_merged_model_is_the_adapter_on_its_base(name, tmp_path):
    architecture, config = ADAPTERS[name]
    base = tiny.save(tmp_path / "base", architecture, torch.bfloat16)
    adapter = finished.adapter(base, tmp_path / "adapter", config, dtype=torch.float32)
    merged = tmp_path / "merged"
    assert main(["merge", adapter, "--output_dir", str(merged), "--dtype", "float32"]) == 0
    assert_same_logits(merged, finished.opened(adapter))
    assert not (merged / "adapter_config.json").exists()
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template == tiny.CHATML
    assert (merged / "model.safetensors").stat().st_mode == (merged / "config.json").stat().st_mode


def test_no_layer_is_held_and_the_dtype_keeps_the_update(tmp_path, monkeypatch, caplog):
    base, held, exporter = tiny.save(tmp_path / "base", dtype=torch.bfloat16), [], merging.Exporter

    def watched(model, *arguments, **options):
        held.extend(name for name, each in model.named_parameters() if each.ndim > 1 and each.stride(0))
        return exporter(model, *arguments, **options)

    monkeypatch.setattr(merging, "Exporter", watched)
    large = burnish.merge(finished.adapter(base, tmp_path / "large"), tmp_path / "a")
    small = peft.LoraConfig(lora_alpha=0.01, **LORA)
    small = burnish.merge(finished.adapter(base, tmp_path / "small", small), tmp_path / "b")
    assert set(held) == {"model.embed_tokens.weight"}
    assert [json.loads((each / "config.json").read_bytes())["dtype"] for each in (large, small)] == [
        "bfloat16",
        "float32",
    ]
    assert "would round away" in caplog.text


def test_a_checkpoint_of_qlora_is_merged_into_the_stored_base(llama, tmp_path):
    pytest.importorskip("bitsandbytes")
    settings = {"model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}, "save_strategy": "steps"}
    settings |= {"learning_rate": 0.01, "max_steps": 1}
    steps.make("SFT", llama, tmp_path, tiny.completion_rows(), settings, peft_config=peft.LoraConfig()).train()
    assert_same_logits(
        burnish.merge(tmp_path / "checkpoint-1", tmp_path / "merged"), finished.opened(tmp_path / "checkpoint-1")
    )


@pytest.mark.parametrize("bits", tiny.quick(["load_in_4bit", "load_in_8bit"], "load_in_4bit"))
def test_a_base_that_is_stored_quantized_is_dequantized(bits, llama, tmp_path):
    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": transformers.BitsAndBytesConfig(**{bits: True}), "device_map": {"": "cpu"}}
    transformers.AutoModelForCausalLM.from_pretrained(llama, **options).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    adapter = finished.adapter(str(base), tmp_path / "adapter", device_map={"": "cpu"})
    merged = burnish.merge(adapter, tmp_path / "merged")
    plain = transformers.AutoModelForCausalLM.from_pretrained(base, device_map={"": "cpu"}).dequantize(torch.float32)
    plain.is_loaded_in_4bit = plain.is_loaded_in_8bit = False
    assert_same_logits(merged, peft.PeftModel.from_pretrained(plain, adapter))
    assert "quantization_config" not in json.loads((merged / "config.json").read_bytes())


def test_new_tokens_and_their_stop_are_kept(llama, tmp_path):
    donor = tiny.tokenizer(tiny.CHATML.replace("<end>", "<stop>"))
    donor.add_tokens([f"<{number}>" for number in range(20)])
    donor.add_special_tokens({"eos_token": "<stop>"})
    donor.save_pretrained(tmp_path / "donor")
    rows, settings = [{"messages": tiny.chat("a", "b")}], {"chat_template_path": str(tmp_path / "donor")}
    trainer = steps.make(
        "SFT", llama, tmp_path / "out", rows, settings, peft_config=peft.LoraConfig(), processing_class=None
    )
    trainer.train()
    trainer.save_model()
    merged = burnish.merge(tmp_path / "out", tmp_path / "merged")
    assert_same_logits(merged, trainer.model.eval())
    assert donor.eos_token_id in json.loads((merged / "generation_config.json").read_bytes())["eos_token_id"]


def test_a_reward_model_keeps_its_head(llama, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    adapter = finished.adapter(llama, tmp_path / "adapter", peft.LoraConfig(task_type="SEQ_CLS"), auto, num_labels=1)
    expected = peft.PeftModel.from_pretrained(auto.from_pretrained(llama, num_labels=1), adapter)(input_ids=IDS).logits
    torch.testing.assert_close(auto.from_pretrained(burnish.merge(adapter, tmp_path / "merged"))(IDS).logits, expected)


def test_a_base_that_has_moved_can_be_named(tmp_path):
    adapter = finished.adapter(tiny.save(tmp_path / "base"), tmp_path / "adapter")
    expected, moved = finished.opened(adapter), shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(BurnishError, match=r"needs its base.*base_model_name_or_path"):
        burnish.merge(adapter, tmp_path / "merged")
    assert_same_logits(burnish.merge(adapter, tmp_path / "merged", base_model_name_or_path=moved), expected)


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_an_adapter_in_a_subfolder_gets_its_own_tokenizer_or_its_bases(has_tokenizer, llama, tmp_path):
    adapter = finished.adapter(llama, tmp_path / "adapters" / "first")
    if has_tokenizer:
        tiny.tokenizer("its own").save_pretrained(adapter)
    burnish.merge(tmp_path / "adapters", tmp_path / "merged", model_init_kwargs={"subfolder": "first"})
    template = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template
    assert template == ("its own" if has_tokenizer else tiny.CHATML)


def test_an_adapter_is_refused_on_a_base_that_it_does_not_fit(llama, tmp_path):
    adapter = finished.adapter(llama, tmp_path / "adapter", peft.LoraConfig(target_modules=["q_proj"]))
    headless = tiny.save(tmp_path / "headless", tie_word_embeddings=False)
    tiny.model(auto=transformers.AutoModel, tie_word_embeddings=False).save_pretrained(headless)
    for base, message in (
        (tiny.save(tmp_path / "shallow", num_hidden_layers=1), r"layers\.1\..* has no layer in it"),
        (tiny.save(tmp_path / "deep", num_hidden_layers=3), r"layers\.2\..* is not stored"),
        (tiny.save(tmp_path / "wide", hidden_size=64), "has another shape"),
        (headless, "it lacks lm_head"),
        (finished.adapter(llama, tmp_path / "other"), "is an adapter too"),
    ):
        with pytest.raises(BurnishError, match=message):
            burnish.merge(adapter, tmp_path / "out", base_model_name_or_path=base)
    (tmp_path / "adapter" / "adapter_model.safetensors").unlink()
    with pytest.raises(BurnishError, match="lacks its weights"):
        burnish.chat(adapter, "hi")


def test_the_working_directory_is_filled_and_not_replaced(llama, tmp_path, monkeypatch):
    adapter = finished.adapter(llama, tmp_path / "adapter")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    names = {path.name for path in burnish.merge(adapter, ".").iterdir()}
    assert {"config.json", "model.safetensors"} <= names and not any(name.startswith(".") for name in names)


def test_what_cannot_be_merged_is_refused_and_nothing_is_lost(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finished.adapter(llama, "adapter")
    finished.adapter(llama, "prompt", peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    Path("run/checkpoint-12").mkdir(parents=True)
    Path("file").touch()
    other = {"base_model_name_or_path": tiny.save("other", hidden_size=16)}
    cases = [(llama, "out", {}, "no adapter to merge"), ("prompt", "out", {}, "cannot merge this PROMPT_TUNING")]
    cases += [("adapter", name, {}, "overwrites nothing") for name in ("adapter", llama, "file")]
    cases += [("run", "out", {}, "name a checkpoint: run/checkpoint-12"), ("file", "out", {}, "is a file")]
    cases += [
        ("adapter", "out", other, "The adapter adapter does not fit"),
        ("adapter", "file/out", {}, "Cannot write"),
    ]
    before = sorted(Path().rglob("*"))
    for source, output, settings, message in cases:
        with pytest.raises(BurnishError, match=message):
            burnish.merge(source, output, **settings)
    monkeypatch.setattr(merging, "merge_on_disk", lambda model: None)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *arguments, **options: None)
    with pytest.raises(BurnishError, match="not the trained one"):
        burnish.merge("adapter", "out")
    assert sorted(Path().rglob("*")) == before
