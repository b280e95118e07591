"""NEFTune, label smoothing, optimizers, unprepared rows, prompt learning and 8-bit weights log TRL's numbers."""

import pytest
import torch
from peft import LoraConfig
from test_peers import TEXTS, assert_same_logs, history
from test_prompt_learning import ADAPTERS
from test_unprepared import SKIP, collate, tokenize
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig

import tiny

pytestmark = pytest.mark.peers
ROWS = tiny.completion_rows()


@pytest.mark.parametrize(
    "settings",
    [
        {"label_smoothing_factor": 0.2},
        {"label_smoothing_factor": 0.2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
        {"optim": "sgd", "optim_args": "momentum=0.9,nesterov=true"},
        {"optim": "rmsprop", "optim_args": "alpha=0.9", "weight_decay": 0.1},
        {"optim": "adagrad", "optim_args": "lr_decay=0.5"},
    ],
    ids=str,
)
def test_sft(settings, llama, tmp_path):
    assert_same_logs("SFT", llama, ROWS, tmp_path, **settings)


def test_neftune_on_rows_without_padding(llama, tmp_path, monkeypatch):
    """Both libraries get the same pattern in place of their random numbers."""

    def pattern(self, low=0, high=1, generator=None):
        return self.copy_(torch.arange(self.numel()).sin().view_as(self) * high)

    monkeypatch.setattr(torch.Tensor, "uniform_", pattern)
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "pad_to_multiple_of": None}
    assert_same_logs("SFT", llama, TEXTS, tmp_path, neftune_noise_alpha=15, **settings)
    clean, noisy = (history("burnish", "SFT", llama, TEXTS, tmp_path, neftune_noise_alpha=a)[0] for a in (0, 15))
    assert clean["grad_norm"] != pytest.approx(noisy["grad_norm"], rel=0.02)


@pytest.mark.parametrize("has_collator", [False, True])
def test_skip_prepare_dataset(has_collator, llama, tmp_path):
    rows, arguments = (ROWS, {"data_collator": collate}) if has_collator else (list(map(tokenize, ROWS)), {})
    settings = {"max_length": 20, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    assert_same_logs("SFT", llama, rows, tmp_path, arguments, **SKIP, **settings)


def test_muon_on_an_adapter(llama, tmp_path):
    arguments = {"peft_config": LoraConfig(r=4), "optimizer_cls_and_kwargs": (torch.optim.Muon, {"lr": 1e-2})}
    assert_same_logs("SFT", llama, ROWS, tmp_path, arguments)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("method", ["SFT", "DPO", "KTO"])
def test_prompt_learning(method, adapter, llama, tmp_path):
    labelled = [row | {"label": index % 3 > 0} for index, row in enumerate(ROWS)]
    rows = {"SFT": ROWS, "DPO": tiny.preference_rows(), "KTO": labelled}[method]
    arguments = {"peft_config": ADAPTERS[adapter](task_type="CAUSAL_LM")}
    assert_same_logs(method, llama, rows, tmp_path, arguments, gradient_checkpointing=False)


def test_a_reward_model_with_a_prefix(tmp_path):
    model = tiny.save(tmp_path / "base", auto=AutoModelForSequenceClassification, num_labels=1)
    arguments = {"peft_config": ADAPTERS["prefix"](task_type="SEQ_CLS")}
    assert_same_logs("Reward", model, tiny.preference_rows(), tmp_path, arguments, gradient_checkpointing=False)


def test_an_8_bit_base(tmp_path):
    model = tiny.save(tmp_path / "base", hidden_size=64, intermediate_size=128)
    eight_bits = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)  # Outliers depend on the micro-batch.
    arguments = {"peft_config": LoraConfig(r=4), "quantization_config": eight_bits}
    runs = (history(library, "SFT", model, ROWS, tmp_path, arguments) for library in ("burnish", "trl"))
    for ours, theirs in zip(*runs, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=2e-3)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=2e-3)
