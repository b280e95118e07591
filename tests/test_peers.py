"""One script, run with `import trl` and with `import burnish`, logs the same numbers."""

from dataclasses import fields
from importlib import import_module

import datasets
import pytest
from peft import LoraConfig

import burnish
from burnish.config.script import ModelConfig, ScriptArguments

import tiny

pytestmark = pytest.mark.peers
CHATS = [{"messages": tiny.chat(*row.values())} for row in tiny.completion_rows()]
TEXTS = [{"text": row["prompt"] + row["completion"]} for row in tiny.completion_rows()]


def history(library, method, model, rows, folder, arguments=None, **settings):
    module = import_module(library)
    settings = tiny.settings(folder / library, max_steps=3, learning_rate=1e-3, **settings)
    trainer = getattr(module, f"{method}Trainer")(
        model,
        args=getattr(module, f"{method}Config")(**settings),
        train_dataset=datasets.Dataset.from_list(rows),
        **arguments or {},
    )
    trainer.train()
    return trainer.state.log_history[:3]


def assert_same_logs(*script, names=(), **settings):
    for ours, theirs in zip(*(history(library, *script, **settings) for library in ("burnish", "trl")), strict=True):
        for name in ("loss", "grad_norm", "learning_rate", *names):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5), name


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (tiny.completion_rows(), {}),
        (tiny.completion_rows(), {"loss_type": "dft", "weight_decay": 0.1, "max_length": 40}),
        (CHATS, {"warmup_steps": 1, "lr_scheduler_type": "cosine"}),
        (TEXTS, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}),
    ],
)
def test_sft(rows, settings, llama, tmp_path):
    names = () if "gradient_accumulation_steps" in settings else ("entropy", "mean_token_accuracy", "num_tokens")
    assert_same_logs("SFT", llama, rows, tmp_path, names=names, **settings)


@pytest.mark.parametrize("architecture", ["gpt2", "experts"])
def test_sft_on_other_models(architecture, tmp_path):
    # Not on TEXTS: for GPT-2, transformers counts each text's first token, which is not predicted.
    assert_same_logs("SFT", tiny.save(tmp_path / "base", architecture), tiny.completion_rows(), tmp_path)


def test_sft_with_lora(llama, tmp_path):
    assert_same_logs("SFT", llama, TEXTS, tmp_path, {"peft_config": LoraConfig(r=4)})


@pytest.mark.parametrize("name", ["SFTConfig"])
def test_every_field_of_trls_is_built_accepted_or_refused(name):
    theirs = getattr(import_module("trl"), name)
    assert {each.name for each in fields(theirs) if each.init} <= set(getattr(burnish, name).names())


def test_every_flag_of_trls_scripts_is_known():
    trl = import_module("trl")
    theirs = {each.name for kind in (trl.ModelConfig, trl.ScriptArguments) for each in fields(kind)}
    assert theirs <= {*ModelConfig.names(), *ScriptArguments.names(), *burnish.SFTConfig.names()}
