"""One script, run with `import trl` and with `import burnish`, logs the same numbers."""

from dataclasses import asdict, fields
from functools import partial
from importlib import import_module
from inspect import signature
from typing import get_args

import datasets
import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, LlamaForCausalLM

import burnish
from burnish.config.online import GRPOLoss
from burnish.config.preference import DPOLoss
from burnish.config.registry import METHODS
from burnish.config.settings import field_types
from burnish.rollout.requests import Completion
from burnish.rollout.sampler import LocalSampler
from burnish.trainers import compat

import tiny

pytestmark = pytest.mark.peers
CHATS = [{"messages": tiny.chat(*row.values())} for row in tiny.completion_rows()]
TEXTS = [{"text": row["prompt"] + row["completion"]} for row in tiny.completion_rows()]
# Precision, memory and display, which burnish chooses itself, and values that TRL derives from others.
OWN_DEFAULTS = {"use_cpu", "bf16", "gradient_checkpointing", "activation_checkpointing", "disable_tqdm", "run_name"}
OWN_DEFAULTS |= {"activation_offloading", "generation_batch_size", "steps_per_generation", "generation_kwargs"}
OWN_DEFAULTS |= {"dtype", "vllm_server_base_url"}  # of the asynchronous trainer, which here needs no server
OWN_DEFAULTS |= {"fsdp", "vllm_server_host"}  # the same, spelt otherwise: False for None, 127.0.0.1 for 0.0.0.0


def of_trl(name):
    experimental = {"Onli": ".experimental.online_dpo", "ORPO": ".experimental.orpo"}
    return getattr(import_module("trl" + experimental.get(name[:4], "")), name)


class NoOverrides: ...


def history(library, method, model, rows, folder, arguments=None, overrides=NoOverrides, **settings):
    find = of_trl if library == "trl" else partial(getattr, burnish)
    args = find(f"{method}Config")(**tiny.settings(folder / library, max_steps=3, learning_rate=1e-3, **settings))
    trainer_class = type("Mine", (overrides, find(f"{method}Trainer")), {})
    trainer = trainer_class(model, args=args, train_dataset=datasets.Dataset.from_list(rows), **arguments or {})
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


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": ["sigmoid", "sft"], "use_weighting": True},
        {"loss_type": ["ipo"], "use_weighting": True, "ld_alpha": 0.5, "precompute_ref_log_probs": True},
        {"loss_type": ["aot", "aot_unpaired"], "ld_alpha": 0.5},
    ],
    ids=str,
)
def test_dpo_with_another_reference(settings, llama, tmp_path):
    arguments = {"ref_model": tiny.model(seed=1)}
    assert_same_logs("DPO", llama, tiny.preference_rows(), tmp_path, arguments, names=PAIR_METRICS, **settings)


@pytest.mark.parametrize("architecture", ["delta", "mamba 2", "hybrid", "sinks"])
def test_dpo_with_a_long_prompt_on_todays_models(architecture, tmp_path):
    rows = [row | {"prompt": tiny.words(150, index) + ":"} for index, row in enumerate(tiny.preference_rows())]
    assert_same_logs("DPO", tiny.save(tmp_path / "base", architecture), rows, tmp_path, names=PAIR_METRICS)


def test_dpo_on_chats_with_an_adapter(llama, tmp_path):
    rows = [
        {side: tiny.chat(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in tiny.preference_rows()
    ]
    arguments = {"peft_config": LoraConfig(r=4)}
    assert_same_logs("DPO", llama, rows, tmp_path, arguments, names=PAIR_METRICS, ld_alpha=0.5, max_length=100)


def test_kto(llama, tmp_path):
    rows = [row | {"label": index % 3 > 0} for index, row in enumerate(tiny.completion_rows())]
    assert_same_logs("KTO", llama, rows, tmp_path, names=(*PAIR_METRICS, "kl", "rewards/margins"))


SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3}


@pytest.mark.parametrize("method", ["DPO", "KTO"])
def test_a_synced_reference(method, llama, tmp_path):
    labeled = [row | {"label": index % 3 > 0} for index, row in enumerate(tiny.completion_rows())]
    rows = labeled if method == "KTO" else tiny.preference_rows()
    assert_same_logs(method, llama, rows, tmp_path, names=PAIR_METRICS, **SYNCED)


def test_reward_model(tmp_path):
    model = tiny.save(tmp_path / "base", auto=AutoModelForSequenceClassification, num_labels=1)
    names = ("accuracy", "margin", "min_reward", "mean_reward", "max_reward", "num_tokens")
    assert_same_logs("Reward", model, tiny.preference_rows(), tmp_path, names=names, center_rewards_coefficient=0.01)


def test_distillation_of_greedy_samples(llama, tmp_path):
    arguments = {"teacher_model": tiny.save(tmp_path / "teacher", seed=1)}
    settings = {"top_k": 1, "max_completion_length": 6, "beta": 0.3, "temperature": 0.8}
    assert_same_logs("Distillation", llama, tiny.prompt_rows(), tmp_path, arguments, names=("entropy",), **settings)


def test_distillation_from_two_teachers(llama, tmp_path):
    teachers = {name: tiny.save(tmp_path / name, seed=seed) for seed, name in enumerate("ab", 1)}
    rows = [row | {"teacher_id": "abb"[index % 3]} for index, row in enumerate(tiny.prompt_rows())]
    settings = {"top_k": 1, "max_completion_length": 6, "names": ("teacher/a/jsd", "teacher/b/token_frac")}
    assert_same_logs("Distillation", llama, rows, tmp_path, {"teacher_model": teachers}, **settings)


LIMIT = 12


def completion_of(prompt, number):
    """The tokens that both libraries get as a prompt's sample. Most end with EOS, and some reach the limit."""
    generator = np.random.default_rng([number, *prompt])
    return [*generator.integers(5, 260, generator.integers(1, LIMIT + 4)).tolist(), 2][:LIMIT]


@pytest.fixture
def same_samples(monkeypatch):
    def generate(self, input_ids, attention_mask, **options):
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        samples = [completion_of(prompt, prompts[:row].count(prompt)) for row, prompt in enumerate(prompts)]
        return torch.cat([input_ids, torch.tensor([ids + [0] * (LIMIT - len(ids)) for ids in samples])], dim=1)

    def sample(self, requests, sampling):
        groups = ([completion_of(ask.prompt.tolist(), n) for n in range(len(ask.seeds))] for ask in requests)
        return [[Completion(np.int32(ids), *np.zeros((2, len(ids)), "f"), ids[-1] != 2) for ids in g] for g in groups]

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
    monkeypatch.setattr(LocalSampler, "sample", sample)


REWARDS = {"reward_funcs": lambda completion_ids, **columns: [float(np.sin(sum(ids))) for ids in completion_ids]}
GROUPS = {"max_completion_length": LIMIT, "num_generations": 4, "shuffle_dataset": False}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *(("GRPO", {"loss_type": name}) for name in get_args(GRPOLoss) if name != "cispo"),
        ("GRPO", {"loss_type": "cispo", "epsilon_high": 5.0}),
        ("GRPO", {"beta": 0.1, "temperature": 0.8, "scale_rewards": "batch"}),
        ("GRPO", {"num_iterations": 3, "epsilon": 0.02, "mask_truncated_completions": True}),
        ("GRPO", {"num_iterations": 3, "epsilon": 0.01, "importance_sampling_level": "sequence", "loss_type": "grpo"}),
        ("GRPO", {"num_iterations": 3, "loss_type": "sapo", "sapo_temperature_neg": 2.0, "beta": 0.1}),
        ("GRPO", {"num_iterations": 3, "loss_type": "luspo", "importance_sampling_level": "sequence", "epsilon": 0.01}),
        ("GRPO", {"num_iterations": 3, "loss_type": "vespo", "vespo_k_neg": 1.0, "vespo_lambda_pos": 0.1}),
        ("GRPO", {"num_iterations": 3, "off_policy_mask_threshold": 0.1}),
        ("GRPO", {"num_iterations": 3, "top_entropy_quantile": 0.3, "beta": 0.1}),
        ("GRPO", {"top_entropy_quantile": 0.5, "entropy_coef": 0.2, "mask_truncated_completions": True}),
        ("GRPO", {"use_adaptive_entropy": True, "entropy_coef": 0.2, "entropy_target": 9, "entropy_coef_delta": 0.3}),
        ("GRPO", {"use_adaptive_entropy": True, "entropy_coef": 0.2, "entropy_coef_delta": 0.15}),
        ("GRPO", {"cast_lm_head_to_fp32": True, "beta": 0.1}),
        ("GRPO", SYNCED | {"beta": 0.5}),
        ("RLOO", SYNCED | {"beta": 0.5}),
        ("RLOO", {}),
        ("RLOO", {"beta": 0.0, "normalize_advantages": True, "num_iterations": 3}),
    ],
    ids=str,
)
def test_grpo_and_rloo_on_the_same_samples(method, settings, same_samples, llama, tmp_path):
    # TRL logs these only in the steps that sample.
    names = () if "num_iterations" in settings else ("reward", "completions/mean_length", "num_tokens")
    names += ("policy_loss", "entropy", "entropy_coef") * ("entropy_coef" in settings)
    loss = settings.get("loss_type")
    names += ("vespo/phi_seq_mean",) * (loss == "vespo")
    names += ("clip_ratio/low_min", "clip_ratio/high_max") * (loss not in ("cispo", "sapo", "vespo"))
    assert_same_logs(method, llama, tiny.prompt_rows(), tmp_path, REWARDS, names=names, **GROUPS | settings)


def test_grpos_weights_and_masks_with_a_servers_ratios():
    advantages, logps, sampled = torch.randn(3, 16, 6, generator=torch.Generator().manual_seed(0)) / 3
    mask, ratios = (logps < 0.3).float(), sampled.exp() * (sampled > -0.4)
    calls = {
        "get_gamma_weights": (advantages[:, :1], logps, mask * (ratios > 0), ratios, 1.5, 0.0),
        "get_off_policy_mask": (advantages[:, :1], logps, sampled.where(ratios > 0, torch.nan), mask, 0.1),
    }
    for name, arguments in calls.items():
        ours, theirs = (getattr(cls, name)(*arguments) for cls in (burnish.GRPOTrainer, of_trl("GRPOTrainer")))
        torch.testing.assert_close(ours, theirs)
        assert ours.std() > 0


def test_grpo_normalizes_each_reward_before_the_sum(same_samples, llama, tmp_path):
    def sometimes(completion_ids, **columns):
        return [None if ids[0] % 3 == 0 else 100.0 * len(ids) for ids in completion_ids]

    arguments = {"reward_funcs": [REWARDS["reward_funcs"], sometimes]}
    settings = GROUPS | {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [2.0, 0.5]}
    assert_same_logs("GRPO", llama, tiny.prompt_rows(), tmp_path, arguments, names=("reward",), **settings)


@pytest.mark.parametrize("loss", ["sigmoid", "ipo"])
def test_online_dpo_on_the_same_samples(loss, same_samples, llama, tmp_path):
    names = ("rewards/chosen", "rewards/margins", "logps/chosen", "objective/scores")  # TRL's KL counts padding.
    arguments = REWARDS | {"processing_class": tiny.tokenizer()}
    assert_same_logs(
        "OnlineDPO", llama, tiny.prompt_rows(), tmp_path, arguments, names=names, max_new_tokens=LIMIT, loss_type=loss
    )


class WithPenalty:
    """Uses TRL's columns, and adds a mean over the micro-batch, so that the scaling shows."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids, mask = (inputs.get(name, inputs.get(other)) for name, other in self.columns)
        penalty = model(input_ids=ids, attention_mask=mask).logits.square()
        penalty = (penalty[mask.bool()] if penalty.ndim == 3 else penalty).mean()
        return super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch) + penalty

    columns = (("input_ids", "completion_ids"), ("attention_mask", "completion_mask"))


@pytest.mark.parametrize("method", ["SFT", "DPO", "Reward", "GRPO", "RLOO"])
def test_the_same_override_with_gradient_accumulation(method, same_samples, llama, tmp_path):
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "overrides": WithPenalty}
    if method in ("GRPO", "RLOO"):  # TRL shuffles a step's samples, so there is one micro-batch.
        rows, settings = tiny.prompt_rows(), {"arguments": REWARDS, "overrides": WithPenalty} | GROUPS
    else:
        rows = tiny.completion_rows() if method == "SFT" else tiny.preference_rows()
        settings["train_sampling_strategy"] = "sequential"
    if method == "Reward":
        llama = tiny.save(tmp_path / "base", auto=AutoModelForSequenceClassification, num_labels=1)
    assert_same_logs(method, llama, rows, tmp_path, **settings)


def test_trls_own_collators(llama, tmp_path):
    sft, dpo = import_module("trl.trainer.sft_trainer"), import_module("trl.trainer.dpo_trainer")
    assert_same_logs("SFT", llama, CHATS, tmp_path, {"data_collator": sft.DataCollatorForLanguageModeling(0)})
    assert_same_logs(
        "DPO", llama, tiny.preference_rows(), tmp_path, {"data_collator": dpo.DataCollatorForPreference(0)}
    )


@pytest.mark.parametrize("entry", METHODS.values(), ids=METHODS)
def test_every_method_that_trls_trainers_define_is_honored_or_refused(entry):
    theirs, ours = of_trl(f"{entry.name}Trainer"), getattr(burnish, f"{entry.name}Trainer")
    defined = {name for name, value in vars(theirs).items() if callable(value) and not name.startswith("__")}
    assert {name for name in defined if not hasattr(ours, name)} <= set(ours._unsupported_overrides.split())


@pytest.mark.parametrize("name", [f"{entry.name}Config" for entry in METHODS.values()])
def test_every_field_of_trls_is_built_accepted_or_refused(name):
    theirs = of_trl(name)
    assert {item.name for item in fields(theirs) if item.init} <= set(getattr(burnish, name).names())
    ours, theirs = getattr(burnish, name)(), theirs(use_cpu=True)
    for field in field_types(type(ours)).keys() & {item.name for item in fields(theirs)} - OWN_DEFAULTS:
        value = ours.max_completion_length if field == "max_new_tokens" else getattr(ours, field)
        assert value in (getattr(theirs, field), [getattr(theirs, field)]), field


@pytest.mark.parametrize("name", ["ModelConfig", "ScriptArguments", "DatasetMixtureConfig"])
def test_the_arguments_of_scripts_have_trls_fields_and_defaults(name):
    assert asdict(getattr(burnish, name)()) == asdict(of_trl(name)())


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
    known = {*own, *signature(burnish.RewardTrainer.__init__).parameters, *compat._UNSUPPORTED_ARGUMENTS}
    positional = [name for name, parameter in own.items() if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    assert theirs.keys() <= known and all(a == b for a, b in zip(theirs, positional, strict=False))
