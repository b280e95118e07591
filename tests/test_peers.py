"""One script, run with `import trl` and with `import burnish`, logs the same numbers."""

from dataclasses import fields
from importlib import import_module
from inspect import signature
from typing import get_args

import datasets
import pytest
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification

import burnish
from burnish.config.preference import DPOLoss
from burnish.config.registry import METHODS
from burnish.config.script import ModelConfig, ScriptArguments
from burnish.trainers.compat import _UNSUPPORTED_ARGUMENTS

import tiny

pytestmark = pytest.mark.peers
CHATS = [{"messages": tiny.chat(*row.values())} for row in tiny.completion_rows()]
TEXTS = [{"text": row["prompt"] + row["completion"]} for row in tiny.completion_rows()]
# Precision, memory and display, which burnish chooses itself, and values that TRL derives from others.
OWN_DEFAULTS = {"use_cpu", "bf16", "gradient_checkpointing", "activation_checkpointing", "disable_tqdm", "run_name"}
OWN_DEFAULTS |= {"activation_offloading", "generation_batch_size", "steps_per_generation", "generation_kwargs"}
OWN_DEFAULTS |= {"fsdp", "vllm_server_host"}  # the same, spelt otherwise: False for None, 127.0.0.1 for 0.0.0.0


def of_trl(name):
    experimental = {"Onli": ".experimental.online_dpo", "ORPO": ".experimental.orpo"}
    return getattr(import_module("trl" + experimental.get(name[:4], "")), name)


def history(library, method, model, rows, folder, arguments=None, **settings):
    module = import_module("trl.experimental.orpo" if (library, method) == ("trl", "ORPO") else library)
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


PAIR_METRICS = ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected", "logits/chosen", "entropy")


@pytest.mark.parametrize("loss", get_args(DPOLoss))
def test_dpo(loss, llama, tmp_path):
    names = (*PAIR_METRICS, "rewards/margins", "mean_token_accuracy", "num_tokens")
    assert_same_logs("DPO", llama, tiny.preference_rows(), tmp_path, names=names, loss_type=[loss], label_smoothing=0.1)


def test_dpo_on_chats_with_an_adapter(llama, tmp_path):
    rows = [
        {side: tiny.chat(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in tiny.preference_rows()
    ]
    arguments = {"peft_config": LoraConfig(r=4)}
    assert_same_logs("DPO", llama, rows, tmp_path, arguments, names=PAIR_METRICS, ld_alpha=0.5, max_length=100)


def test_kto(llama, tmp_path):
    rows = [row | {"label": index % 3 > 0} for index, row in enumerate(tiny.completion_rows())]
    assert_same_logs("KTO", llama, rows, tmp_path, names=(*PAIR_METRICS, "kl", "rewards/margins"))


def test_reward_model(tmp_path):
    model = tiny.save(tmp_path / "base", auto=AutoModelForSequenceClassification, num_labels=1)
    names = ("accuracy", "margin", "min_reward", "mean_reward", "max_reward", "num_tokens")
    assert_same_logs("Reward", model, tiny.preference_rows(), tmp_path, names=names, center_rewards_coefficient=0.01)


def test_distillation_of_greedy_samples(llama, tmp_path):
    arguments = {"teacher_model": tiny.save(tmp_path / "teacher", seed=1)}
    settings = {"top_k": 1, "max_completion_length": 6, "beta": 0.3, "temperature": 0.8}
    assert_same_logs("Distillation", llama, tiny.prompt_rows(), tmp_path, arguments, names=("entropy",), **settings)


@pytest.mark.parametrize("name", [name for name in burnish.__all__ if name.endswith("Config") and name != "SAEConfig"])
def test_every_field_of_trls_is_built_accepted_or_refused(name):
    theirs = of_trl(name)
    assert {each.name for each in fields(theirs) if each.init} <= set(getattr(burnish, name).names())
    ours, theirs = getattr(burnish, name)(), theirs(use_cpu=True)
    for field in {each.name for each in fields(ours)} & {each.name for each in fields(theirs)} - OWN_DEFAULTS:
        value = ours.max_completion_length if field == "max_new_tokens" else getattr(ours, field)
        assert value in (getattr(theirs, field), [getattr(theirs, field)]), field


def test_every_flag_of_trls_scripts_is_known():
    trl = import_module("trl")
    theirs = {each.name for kind in (trl.ModelConfig, trl.ScriptArguments) for each in fields(kind)}
    assert theirs <= {*ModelConfig.names(), *ScriptArguments.names(), *burnish.SFTConfig.names()}


def test_orpo(llama, tmp_path):
    names = ("nll_loss", "log_odds_ratio", "log_odds_chosen", "rewards/margins", "logps/chosen")
    assert_same_logs(
        "ORPO",
        llama,
        tiny.preference_rows(),
        tmp_path,
        {"processing_class": tiny.tokenizer(adds_bos=True)},
        names=names,
    )


@pytest.mark.parametrize("entry", METHODS.values(), ids=METHODS)
def test_every_argument_of_trls_trainers_is_built_or_refused(entry):
    ours, theirs = (
        getattr(burnish, f"{entry.name}Trainer"),
        signature(of_trl(f"{entry.name}Trainer").__init__).parameters,
    )
    own = signature(ours.__init__).parameters
    known = {*own, *_UNSUPPORTED_ARGUMENTS}
    positional = [name for name, each in own.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert theirs.keys() <= known and list(theirs)[: len(positional)] == positional
