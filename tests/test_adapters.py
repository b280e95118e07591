"""peft's LoRA options: what is saved, merged, resumed and used as a reference is what was trained."""

import json
import warnings
from importlib import import_module

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel
from peft.tuners import lora as lora_module
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import burnish
from burnish import BurnishError
from burnish.models.loading import load_model, load_tokenizer
from burnish.models.reference import ReferenceModule

import tiny

IDS = torch.tensor([[9, 40, 77, 41, 120, 5, 200, 33]])
ROWS = {"SFT": tiny.completion_rows(4), "Reward": tiny.preference_rows(4), "GRPO": tiny.prompt_rows(4)}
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
    "one layer": {"target_modules": ["q_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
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
    "excluded": {"target_modules": "all-linear", "exclude_modules": ["o_proj"]},
    "dropout": {"lora_dropout": 0.1, "lora_alpha": 3},
    "transposed": {"fan_in_fan_out": True},
    "loftq": {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}},
    "velora": {"velora_config": {"num_groups": 4}},
    "qalora": {"use_qalora": True, "qalora_group_size": 8},
    "bdlora": {"use_bdlora": {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2}},
    "labels": {"task_type": "SEQ_2_SEQ_LM", "revision": "v1", "base_model_name_or_path": "x", "auto_mapping": {}},
}
REFUSED = [
    ("llama", {"lora_bias": True}, "no place for lora_bias"),
    ("llama", {"trainable_token_indices": [2], "modules_to_save": ["lm_head"]}, "covers a tied head"),
    ("llama", {"alora_invocation_tokens": [3]}, "alora_invocation_tokens is not supported"),
    ("qwen3", {"layer_replication": [(0, 2), (1, 2)]}, "has layer_types"),
    ("llama", {"rank_pattern": {"q_proj": 10**12}}, "rank_pattern cannot be 1,000,000,000,000"),
    ("llama", {"inference_mode": True}, "no trainable weights"),
    ("llama", {"arrow_config": peft.ArrowConfig()}, "trains none"),
    ("llama", {"megatron_config": {"num_layers": 2}, "megatron_core": "no_megatron"}, "no_megatron"),
    ("llama", {"init_lora_weights": "corda"}, "preprocess_corda"),
]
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
    if name == "loftq":
        pytest.importorskip("scipy")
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
        assert_same(ReferenceModule(trainer._reference), before)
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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tied", "untied"])
@pytest.mark.parametrize("init", ["corda", "astra", "lora_ga", "eva"])
def test_an_initialization_from_data_is_saved_and_merged(init, kind, bases, tmp_path):
    model, settings = opened(bases[kind]), {"eva": peft.EvaConfig, "lora_ga": peft.LoraGAConfig}
    settings |= {"corda": lora_module.config.CordaConfig, "astra": lora_module.config.AstraConfig}
    options = {"init_lora_weights": init, f"{init}_config": settings[init]()}
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)
    ids = torch.randint(5, 200, (1, 128), generator=torch.Generator().manual_seed(0))
    if init == "lora_ga":
        peft.preprocess_loraga(model, config, lambda: model(ids, labels=ids).loss.backward())
    elif init != "eva":
        getattr(import_module(f"peft.tuners.lora.{init}"), f"preprocess_{init}")(model, config, lambda: model(ids))
    else:
        model, config = peft.get_peft_model(model, config), None
        peft.initialize_lora_eva_weights(model, [{"input_ids": ids}] * 4, show_progress_bar=False)
    trainer = make("DPO", model, tmp_path, config, tokenizer=tiny.tokenizer(), merge_adapter=True)
    before = logits(trainer.model)
    trainer.train()
    trainer.save_model()
    assert_same(ReferenceModule(trainer._reference), before)
    assert_same(PeftModel.from_pretrained(opened(bases[kind]), tmp_path), logits(trainer.model))
    assert_same(opened(tmp_path / "merged"), logits(trainer.model))


@pytest.mark.slow
def test_the_sweep_has_every_field():
    swept = {name for options in (*OPTIONS.values(), *(case[1] for case in REFUSED)) for name in options}
    from_data = {f"{init}_config" for init in ("corda", "astra", "lora_ga", "eva")}
    assert vars(LoraConfig()).keys() - swept - from_data <= {
        "r",
        "peft_type",
        "peft_version",
        "runtime_config",
        "monteclora_config",  # It has a test of its own.
        "_custom_modules",
    }


@pytest.mark.skipif(not hasattr(peft, "MontecloraConfig"), reason="this peft lacks the option")
def test_monteclora_is_saved_and_merged(bases, tmp_path, caplog):
    trainer = make("SFT", bases["tied"], tmp_path, LoraConfig(monteclora_config={}), merge_adapter=True)
    assert "regularizers of monteclora_config are not part of the loss" in caplog.text
    trainer.train()
    trainer.save_model()
    assert_same(PeftModel.from_pretrained(opened(bases["tied"]), tmp_path), logits(trainer.model))
    assert_same(opened(tmp_path / "merged"), logits(trainer.model))


def test_an_adapter_that_peft_would_not_load_is_refused(tmp_path, monkeypatch):
    def rename(adapter_state_dict, **_):  # transformers' renamings for one model's files can catch an adapter's keys.
        return {key.replace("v_proj", "value"): values for key, values in adapter_state_dict.items()}

    conversion = "peft.utils.transformers_weight_conversion.convert_peft_adapter_state_dict_for_transformers"
    monkeypatch.setattr(conversion, rename)
    with pytest.raises(BurnishError, match=r"cannot load an adapter on model\.layers\.0\.self_attn\.v_proj"):
        make("SFT", tiny.model(), tmp_path, LoraConfig(), None, tiny.tokenizer())


@pytest.mark.parametrize(("architecture", "options", "message"), REFUSED)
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
    # Its first layers have no router that learns, and its attention has a grouped subclass of `nn.Linear`.
    "deepseek_v4": {"head_dim": 16, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "partial_rotary_factor": 0.5}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


@pytest.mark.parametrize("dropout", tiny.quick([0.0, 0.05], 0.0))
@pytest.mark.parametrize("architecture", tiny.quick(EXPERTS, "llama4_text", "deepseek_v4"))
def test_the_default_targets_train_on_mixtures_of_experts(architecture, dropout, tmp_path):
    base = tiny.save(tmp_path / "base", architecture, **EXPERTS[architecture])
    trainer = make("SFT", base, tmp_path / "out", LoraConfig(lora_dropout=dropout), merge_adapter=True)
    trainer.train()
    trainer.save_model()
    assert (logits(trainer.model) - logits(opened(base))).abs().max() > 1e-3
    assert_same(opened(tmp_path / "out" / "merged"), logits(trainer.model))


def test_the_tokenizer_of_an_adapters_base_is_looked_for_in_the_given_cache(tmp_path):
    repository, commit = tmp_path / "cache" / "models--someone--base", "0" * 40
    tiny.save(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit, encoding="utf-8")
    LoraConfig(base_model_name_or_path="someone/base").save_pretrained(tmp_path / "adapter")
    tokenizer = load_tokenizer(tmp_path / "adapter", {"cache_dir": str(tmp_path / "cache"), "local_files_only": True})
    assert tokenizer.get_vocab() == tiny.tokenizer().get_vocab()
