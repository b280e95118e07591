"""peft's LoRA options: what is saved, merged, resumed and used as a reference is what was trained."""

import json
import warnings

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import burnish
from burnish import BurnishError
from burnish.models.loading import load_model

import tiny

IDS = torch.tensor([[9, 40, 77, 41, 120, 5, 200, 33]])
ROWS = {"SFT": tiny.completion_rows(4), "Reward": tiny.preference_rows(4), "GRPO": tiny.prompt_rows(2)}
ROWS |= {"DPO": ROWS["Reward"], "KTO": ROWS["Reward"]}
SHAPE = {"attention_bias": True, "pad_token_id": None}  # DoRA cannot divide by a padding row's norm of 0.
MODELS = {
    "tied": ("llama", SHAPE),
    "untied": ("llama", SHAPE | {"tie_word_embeddings": False}),
    "reward": ("llama", SHAPE),
    "experts": ("experts", {}),
    "gpt2": ("gpt2", {}),
}
PATTERNS = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 5}}
OPTIONS = {
    "default": {},
    "all-linear": {"target_modules": "all-linear", "lora_dropout": 0.0},
    **{init: {"init_lora_weights": init} for init in ("gaussian", "pissa", "pissa_niter_4", "olora", "orthogonal")},
    **{init: {"init_lora_weights": init} for init in ("eva", "mica", "nora", "lora_ga")},
    "random": {"init_lora_weights": False},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "patterns": PATTERNS,
    "pissa with dora": {"init_lora_weights": "pissa", "use_dora": True},
    "pissa with rslora and patterns": {"init_lora_weights": "pissa", "use_rslora": True, **PATTERNS},
    "pissa with biases and norms": {"init_lora_weights": "pissa", "bias": "all", "modules_to_save": ["norm"]},
    "pissa on the head": {"init_lora_weights": "pissa", "target_modules": ["lm_head", "q_proj"]},
    "lora_bias": {"lora_bias": True},
    "all biases": {"bias": "all"},
    "own biases": {"bias": "lora_only"},
    "one layer": {"target_modules": ["q_proj"], "layers_to_transform": [1]},
    "head": {"target_modules": ["lm_head", "q_proj"]},
    "embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
    "embeddings and head": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "dora on embeddings and head": {"target_modules": ["embed_tokens", "lm_head", "q_proj"], "use_dora": True},
    "tied targets": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "whole head": {"modules_to_save": ["lm_head"]},
    "whole embeddings": {"modules_to_save": ["embed_tokens"]},
    "whole and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [2, 40, 77]},
    "parameters": {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    "repeated layers": {"layer_replication": [(0, 2), (1, 2)]},
    "kasa": {"kasa_config": {}},
}
OTHERS = [
    ("experts", "default"),
    ("experts", "all-linear"),
    ("gpt2", "pissa"),
    ("gpt2", "olora"),
    ("gpt2", "dora"),
]
QUICK = [("tied", "head"), ("tied", "pissa_niter_4"), ("reward", "olora"), ("experts", "default")]
CASES = [(kind, name) for kind in ("tied", "untied", "reward") for name in OPTIONS] + OTHERS


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {kind: tiny.save(tmp_path_factory.mktemp(kind), name, **changes) for kind, (name, changes) in MODELS.items()}


@pytest.fixture(autouse=True)
def no_advice_from_peft():
    with warnings.catch_warnings(action="ignore"):
        yield


def lora(name):
    if not OPTIONS[name].keys() <= vars(LoraConfig()).keys() or (
        name in ("mica", "nora") and peft.__version__ < "0.22"
    ):
        pytest.skip("this peft lacks the option")
    return LoraConfig(r=2, **OPTIONS[name])


def make(method, model, folder, config, rows=None, tokenizer=None, **fields):
    settings = tiny.settings(folder, **{"max_steps": 2, "learning_rate": 2e-2} | fields)
    extra = (
        {"reward_funcs": lambda completion_ids, **_: [sum(ids) % 7 for ids in completion_ids]}
        if method == "GRPO"
        else {}
    )
    args, trainer_class = getattr(burnish, f"{method}Config")(**settings), getattr(burnish, f"{method}Trainer")
    data = {"train_dataset": rows or ROWS[method], "processing_class": tokenizer}
    return trainer_class(model, args=args, peft_config=config, **data, **extra)


def opened(folder, reward=False):
    if reward:
        return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    return AutoModelForCausalLM.from_pretrained(folder)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def assert_same(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", tiny.quick(CASES, *QUICK), ids=", ".join)
def test_every_saved_form_is_the_trained_model(case, bases, tmp_path):
    (kind, name), is_reward = case, case[0] == "reward"
    fields = {"merge_adapter": True, "save_strategy": "steps", "save_steps": 1}
    method = "Reward" if is_reward else "SFT"
    trainer = make(method, bases[kind], tmp_path, lora(name), **fields)
    before = logits(trainer.model)
    trainer.train()
    trainer.save_model()
    expected = logits(trainer.model)
    assert (expected - before).abs().max() > 1e-3
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        assert_same(PeftModel.from_pretrained(opened(bases[kind], is_reward), folder), expected)
    assert_same(opened(tmp_path / "merged", is_reward), expected)
    init = json.loads((tmp_path / "adapter_config.json").read_bytes())["init_lora_weights"]
    assert not str(init).startswith(("pissa", "olora"))  # Servers compute B @ A, and ignore this setting.

    resumed = make(method, bases[kind], tmp_path / "resumed", lora(name), **fields)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_same(resumed.model, expected)
    further = make(method, str(tmp_path), tmp_path / "further", None)
    assert_same(further.model, expected)
    further.save_model()
    assert_same(PeftModel.from_pretrained(opened(bases[kind], is_reward), tmp_path / "further"), expected)


@pytest.mark.parametrize("name", tiny.quick(OPTIONS, "pissa_niter_4"))
@pytest.mark.parametrize("method", tiny.quick(["DPO", "KTO", "GRPO"], "DPO"))
def test_the_reference_stays_the_model_before_training(method, name, bases, tmp_path):
    fields = {"beta": 0.1, "num_generations": 2, "max_completion_length": 4} if method == "GRPO" else {}
    source, config = bases["tied"], lora(name)
    for folder in ("new", "loaded")[: 1 + (method == "DPO")]:
        trainer = make(method, source, tmp_path / folder, config, **fields)
        before = logits(trainer.model)
        trainer.train()
        assert (logits(trainer.model) - before).abs().max() > 1e-3
        assert_same(trainer.ref_model, before)
        trainer.save_model()
        source, config = str(tmp_path / folder), None
        assert_same(load_model(source, {}), logits(trainer.model))


@pytest.mark.parametrize("name", tiny.quick(OPTIONS, "pissa"))
@pytest.mark.parametrize("form", tiny.quick(["in memory", "adapted", "bf16"], "adapted"))
def test_a_loaded_or_rounded_model_is_saved_and_merged(form, name, bases, tmp_path):
    config = lora(name)
    model = {"in memory": tiny.model(**SHAPE), "bf16": bases["tied"]}.get(form) or opened(bases["tied"])
    if form == "adapted":
        config.task_type = "CAUSAL_LM"
        model, config = peft.get_peft_model(model, config), None
    fields = {"tokenizer": tiny.tokenizer(), "merge_adapter": True, "bf16": form == "bf16"}
    if form == "bf16" and name == "tied targets":
        with pytest.raises(BurnishError, match="ensure_weight_tying"):
            make("SFT", model, tmp_path, config, **fields)
        return
    trainer = make("SFT", model, tmp_path, config, **fields)
    trainer.train()
    trainer.save_model()
    saved = PeftModel.from_pretrained(opened(bases["tied"]), tmp_path)
    assert_same(opened(tmp_path / "merged"), logits(saved))
    if form != "bf16":
        assert_same(saved, logits(trainer.model))


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("llama", {"lora_bias": True}, "no place for lora_bias"),
        ("llama", {"trainable_token_indices": [2], "modules_to_save": ["lm_head"]}, "covers a tied head"),
        ("llama", {"alora_invocation_tokens": [3]}, "alora_invocation_tokens is not supported"),
        ("qwen3", {"layer_replication": [(0, 2), (1, 2)]}, "has layer_types"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_training(architecture, options, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        make(
            "SFT", tiny.model(architecture), tmp_path, LoraConfig(**options), None, tiny.tokenizer(), merge_adapter=True
        )


GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {
    "llama4_text": GROUPED | {"intermediate_size_mlp": 48, "num_local_experts": 4},
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": GROUPED | {"num_local_experts": 4},
    "phimoe": GROUPED | {"num_local_experts": 4},
    "qwen2_moe": GROUPED | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "olmoe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("dropout", tiny.quick([0.0, 0.05], 0.0))
@pytest.mark.parametrize("architecture", tiny.quick(EXPERTS, "llama4_text"))
def test_the_default_targets_train_on_mixtures_of_experts(architecture, dropout, tmp_path):
    base = tiny.save(tmp_path / "base", architecture, **EXPERTS[architecture])
    trainer = make("SFT", base, tmp_path / "out", LoraConfig(lora_dropout=dropout), merge_adapter=True)
    trainer.train()
    trainer.save_model()
    assert (logits(trainer.model) - logits(opened(base))).abs().max() > 1e-3
    assert_same(opened(tmp_path / "out" / "merged"), logits(trainer.model))
