"""peft's layer adapters other than LoRA."""

import peft
import pytest
from transformers import AutoModelForCausalLM

from burnish import BurnishError

import plain
import steps
import tiny

TARGETS = {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "IA3": {},
    "LNTuning": {},
    "AdaptionPrompt": {"adapter_len": 3, "adapter_layers": 1},
    "TrainableTokens": {"token_indices": [70, 71, 72]},
    "AdaLora": TARGETS | {"total_step": 2},
    "OFT": TARGETS | {"oft_block_size": 8},
    **dict.fromkeys(("LoHa", "LoKr", "Vera", "HRA"), TARGETS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gets_the_plain_gradient_and_is_saved(name, llama, tmp_path):
    rows, config = tiny.completion_rows(), getattr(peft, f"{name}Config")(**ADAPTERS[name])
    trainer = steps.make("SFT", llama, tmp_path, rows, {"learning_rate": 1e-2}, peft_config=config)
    copy = plain.copy_of(trainer.model)
    plain.assert_same_step(trainer, copy, plain.sft_loss(copy, rows))
    trainer.save_model()
    saved = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), tmp_path)
    assert plain.sft_loss(saved, rows).item() == pytest.approx(trainer.evaluate(rows)["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["Beft", "Lily", "AdaptionPrompt"])
def test_an_adapter_that_cannot_be_merged_is_refused_before_training(name, llama, tmp_path):
    if not hasattr(peft, f"{name}Config"):
        pytest.skip("this peft lacks the method")
    config = getattr(peft, f"{name}Config")(**ADAPTERS.get(name, TARGETS))
    with pytest.raises(BurnishError, match="merge_adapter cannot merge"):
        steps.make("SFT", llama, tmp_path, tiny.completion_rows(), {"merge_adapter": True}, peft_config=config)


@pytest.mark.slow
def test_an_adapter_that_cannot_be_unloaded_is_saved_from_a_model_built_in_memory(llama, tmp_path):
    rows, config = tiny.completion_rows(), peft.AdaptionPromptConfig(**ADAPTERS["AdaptionPrompt"])
    trainer = steps.make("SFT", tiny.model(), tmp_path, rows, {"learning_rate": 1e-2}, peft_config=config)
    trainer.train()
    trainer.save_model()
    saved = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), tmp_path)
    assert plain.sft_loss(saved, rows).item() == pytest.approx(trainer.evaluate(rows)["eval_loss"], rel=1e-5)
