"""The default precision on a card without bf16. The CPU stands in for that card."""

import pytest
import torch
from peft import LoraConfig

from burnish import BurnishError, SFTConfig, SFTTrainer
from burnish.models import loading, precision
from burnish.models.placement import freeze
from burnish.utils import hardware

import runs
import tiny

ROWS = tiny.completion_rows(4)


@pytest.fixture
def t4(monkeypatch):
    monkeypatch.setattr(hardware, "supports_fast_bf16", lambda device: False)
    monkeypatch.setattr(precision, "prefers_fp16", lambda device: True)


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """Its residual stream is beyond fp16's range, as Gemma 3's is."""
    model, folder = tiny.model(hidden_size=64, intermediate_size=128), tmp_path_factory.mktemp("overflowing")
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.bfloat16().save_pretrained(folder), tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def config(folder, **changes):
    return SFTConfig(**tiny.settings(folder, **{"bf16": None, "max_steps": 2} | changes))


@pytest.mark.parametrize("has_bf16", [False, True])
def test_only_a_card_without_bf16_prefers_fp16(has_bf16, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation)
    assert hardware.prefers_fp16(torch.device("cuda")) != has_bf16
    assert not hardware.prefers_fp16(torch.device("cpu"))


@pytest.mark.parametrize(("bf16", "dtype"), [(None, torch.float16), (False, torch.float32)])
def test_the_default_is_fp16_unless_bf16_is_turned_off(bf16, dtype, t4, llama, tmp_path, caplog):
    trainer = SFTTrainer(llama, config(tmp_path, bf16=bf16), train_dataset=ROWS, peft_config=LoraConfig())
    assert trainer.train().global_step == 2 and trainer._weights.dtype == dtype
    assert ("computes in fp16" in caplog.text) == (trainer.accelerator.mixed_precision == "fp16") == (bf16 is None)


@pytest.mark.parametrize("quantization", [None, {"load_in_4bit": True}], ids=["plain", "4 bits"])
def test_a_model_that_would_overflow_stays_in_fp32(quantization, t4, llama, overflowing, tmp_path, caplog):
    args = config(tmp_path, model_init_kwargs={"quantization_config": quantization} if quantization else None)
    SFTTrainer(llama, args, train_dataset=ROWS, peft_config=LoraConfig())  # Its choice must not bind the next one.
    trainer = SFTTrainer(overflowing, args, train_dataset=ROWS, peft_config=LoraConfig())
    trainer.train()
    assert "too large for fp16" in caplog.text and trainer._weights.dtype == torch.float32 and not args.fp16
    assert len(tiny.logged(trainer)) == 2 and "skipped" not in caplog.text


def test_another_model_that_would_overflow_is_refused(overflowing):
    with pytest.raises(BurnishError, match=r"overflows fp16\. Set bf16=False"):
        freeze(loading.load_model(overflowing, {}), torch.device("cpu"), torch.float16)


@pytest.mark.parametrize("began_in_fp32", tiny.quick([True, False], True))
def test_a_resumed_run_keeps_its_precision(began_in_fp32, t4, tmp_path, caplog):
    first = {"bf16": False if began_in_fp32 else None}
    unbroken = runs.make("sft", tmp_path / "unbroken", **first)
    unbroken.train()
    with pytest.raises(runs.Crash):
        runs.make("sft", tmp_path / "broken", callbacks=[runs.crash_after(5)], **first).train()
    resumed = runs.make("sft", tmp_path / "broken", bf16=None)
    resumed.train(resume_from_checkpoint=True)
    assert resumed._weights.dtype == (torch.float32 if began_in_fp32 else torch.float16)
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), atol=0, rtol=0)
