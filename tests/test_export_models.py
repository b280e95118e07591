"""llama.cpp runs an exported model as transformers does, and the check notices when it does not."""

from typing import get_args

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import burnish
from burnish.config.export import Quantization
from burnish.tools.gguf import architecture, programs, run, tensors
from burnish.utils import InputError, RunError

import exports
import tiny
from exports import needs_llama_cpp

gguf = pytest.importorskip("gguf")

_ORIGINAL = {"original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _ORIGINAL
_YARN, _LINEAR = {"rope_type": "yarn", "factor": 4.0} | _ORIGINAL, {"rope_type": "linear", "factor": 4.0}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def rope(parameters, positions=256):
    return {"rope_parameters": {"rope_theta": 500.0} | parameters, "max_position_embeddings": positions}


def longrope(size, original, **more):
    factors = {"short_factor": [1.0 + index / 2 for index in range(size)], "long_factor": [3.0] * size}
    original = {"original_max_position_embeddings": original}
    return rope({"rope_type": "longrope"} | factors | original | more, 4096) | original


def gemma3_rope(full, sliding=None):
    local = {"rope_type": "default", "rope_theta": 100.0} | (sliding or {})
    return {"rope_parameters": {_FULL: {"rope_theta": 900.0} | full, _SLIDING: local}}


VARIANTS = {
    "llama3 rope": ("llama", rope(_LLAMA3)),
    "linear rope": ("mistral", rope(_LINEAR)),
    "dynamic rope": ("llama", rope({"rope_type": "dynamic", "factor": 2.0})),
    "yarn": ("qwen3", rope(_YARN)),
    "yarn with its own attention factor": ("qwen2", rope(_YARN | {"attention_factor": 1.5})),
    "yarn with its own ramp": ("llama", rope(_YARN | {"beta_fast": 4.0, "truncate": False})),
    "short longrope": ("phi3", longrope(4, 1024)),
    "long longrope": ("phi3", longrope(4, 200)),
    "partial longrope": ("phi3", longrope(2, 1024, partial_rotary_factor=0.5)),
    "longrope in llama": ("llama", longrope(8, 1024)),
    "head_dim in qwen2": ("qwen2", {"head_dim": 16}),
    "few positions": ("llama", {"max_position_embeddings": 24}),
    "a window in mistral": ("mistral", {"sliding_window": 20}),
    "a window in phi3": ("phi3", {"sliding_window": 20}),
    "a window in qwen3": ("qwen3", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "no soft caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "linear rope in gemma2": ("gemma2", rope(_LINEAR)),
    "only windows": ("gemma2", {"layer_types": [_SLIDING] * 2}),
    "only windows in gemma3": ("gemma3_text", {"num_hidden_layers": 2}),
    "no windows in gemma3": ("gemma3_text", {"layer_types": [_FULL] * 6} | gemma3_rope(_LINEAR)),
    "no windows": ("gemma2", {"layer_types": [_FULL] * 2}),
    "the depth of gemma2 27b": ("gemma2", {"num_hidden_layers": 46, "initializer_range": 0.05}),
    "another period": ("gemma3_text", {"layer_types": [_SLIDING, _FULL] * 3} | gemma3_rope(_LINEAR)),
    "an untied gemma3": ("gemma3_text", {"tie_word_embeddings": False, "final_logit_softcapping": 2.0}),
    "small weights": ("llama", {"initializer_range": 0.02}),
}


@needs_llama_cpp
@pytest.mark.parametrize("family", exports.FAMILIES)
def test_each_family_passes_the_check(family, tmp_path):
    folder = exports.save(tmp_path / "model", family, exports.tokenizer(exports.OWN_TOKENIZERS[family]))
    result = burnish.export(folder, tmp_path / "model.gguf", quantization="f32")
    assert result.kl < 1e-5 and len(result.checked) == 4 and not result.not_checked


@needs_llama_cpp
@pytest.mark.parametrize(
    "variant", tiny.quick(VARIANTS, "llama3 rope", "yarn", "partial longrope", "only windows in gemma3")
)
def test_each_variant_passes_the_check(variant, tmp_path):
    family, changes = VARIANTS[variant]
    result = burnish.export(
        exports.save(tmp_path / "model", family, **changes), tmp_path / "a.gguf", quantization="f32"
    )
    assert result.kl < 1e-5
    assert ("context ends at 20 tokens" in str(result.notes)) == variant.startswith("a window")


@needs_llama_cpp
def test_the_text_part_of_a_vision_model_is_exported(tmp_path):
    words = exports.tokenizer("gemma")
    text = tiny._SHAPE | exports.FAMILIES["gemma3_text"] | {"vocab_size": len(words), "final_logit_softcapping": 2.0}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    exports.randomized(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path / "model")
    words.save_pretrained(tmp_path / "model")
    result = burnish.export(tmp_path / "model", tmp_path / "a.gguf", quantization="f32")
    assert result.kl < 1e-5 and "vision tower is left out" in result.notes[0]


@needs_llama_cpp
def test_an_adapter_with_new_tokens_answers_as_it_was_trained(tmp_path):
    """This compares greedy answers with peft's, apart from the export's own check."""
    base, words = exports.save(tmp_path / "base", "qwen3", vocab_size=len(exports.tokenizer())), exports.tokenizer()
    words.add_tokens(["<fact>"])
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    network.resize_token_embeddings(len(words), mean_resizing=False)
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, modules_to_save=["embed_tokens", "lm_head"])
    adapted = get_peft_model(network, lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    words.save_pretrained(tmp_path / "adapter")
    result = burnish.export(tmp_path / "adapter", tmp_path / "a.gguf", quantization="f32")

    ids = words.encode("It is a <fact> that")
    expected = adapted.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
    with adapted.disable_adapter():
        assert expected != adapted.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :].tolist()
    with programs.serving(result.path) as server:
        assert server.tokenize("It is a <fact> that") == ids
        for token in expected:
            assert server.force(ids, ids[1], n_probs=1)["completion_probabilities"][0]["top_logprobs"][0]["id"] == token
            ids.append(token)


@needs_llama_cpp
@pytest.mark.parametrize("quantization", tiny.quick(get_args(Quantization), "q4_k_m"))
def test_quantization_has_a_cost_and_does_not_fail_the_check(quantization, tmp_path):
    folder = exports.save(tmp_path / "model", hidden_size=256, intermediate_size=48, head_dim=64)
    result = burnish.export(folder, tmp_path / "a.gguf", quantization=quantization.upper())
    metadata, stored = exports.read(result.path)
    assert gguf.LlamaFileType(metadata["general.file_type"]).name.lower().endswith(f"_{quantization}")
    assert stored["blk.0.ffn_up.weight"].tensor_type.name.lower() == quantization[:4]
    if quantization.startswith("q"):
        assert result.kl > 1e-5 and stored["blk.0.ffn_down.weight"].tensor_type.name == "F16"
        assert "2 of 16 matrices" in str(result.notes)


@needs_llama_cpp
@pytest.mark.parametrize("peft_config", [LoraConfig(use_dora=True), pytest.param(None, marks=pytest.mark.slow)])
def test_a_checkpoint_is_exported(peft_config, llama, tmp_path):
    args = burnish.SFTConfig(**tiny.settings(tmp_path, max_steps=1, save_strategy="steps", learning_rate=0.01))
    burnish.SFTTrainer(llama, args, train_dataset=tiny.completion_rows(2), peft_config=peft_config).train()
    assert burnish.export(tmp_path / "checkpoint-1", tmp_path / "a.gguf", quantization="f32").kl < 1e-5


@needs_llama_cpp
@pytest.mark.slow
def test_a_large_model_is_checked_in_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_MAX_FP32_WEIGHTS", 0)
    folder = exports.save(tmp_path / "model")
    assert burnish.export(folder, tmp_path / "a.gguf", quantization="q4_0").kl > 0
    monkeypatch.setattr(tensors, "_pair_rotated_rows", lambda values, head_dim: values)
    with pytest.raises(RunError, match=r"10\.0% is allowed"):
        burnish.export(folder, tmp_path / "b.gguf", quantization="q4_0")


FAULTS = {
    "permutation": ("llama", {}, tensors, "_pair_rotated_rows", lambda values, head_dim: values),
    "permutation of small weights": (
        "mistral",
        {"initializer_range": 0.02},
        tensors,
        "_pair_rotated_rows",
        lambda values, _: values,
    ),
    "norm offset": ("gemma2", {}, tensors, "_norm_scale", lambda values: values),
    "rope scaling": ("llama", rope(_LLAMA3), architecture, "_describe_rope", lambda *_: None),
    "window pattern": ("gemma3_text", VARIANTS["another period"][1], architecture, "_WINDOW_PERIOD", {"gemma3": 2}),
    "attention scale": ("gemma2", {}, architecture, "_LAYERS_OF_27B", {"gemma2": 2}),
    "adapter": ("llama", {}, run, "merge_weights", lambda adapted: adapted.unload()),
}


@needs_llama_cpp
@pytest.mark.parametrize("fault", tiny.quick(FAULTS, "permutation", "norm offset"))
def test_a_faulty_conversion_fails_the_check(fault, tmp_path, monkeypatch):
    family, changes, *patch = FAULTS[fault]
    folder = exports.save(tmp_path / "model", family, **changes)
    if fault == "adapter":
        network = transformers.AutoModelForCausalLM.from_pretrained(folder)
        get_peft_model(network, LoraConfig(init_lora_weights=False)).save_pretrained(folder := tmp_path / "adapter")
    monkeypatch.setattr(*patch)
    with pytest.raises(RunError, match="next-token probabilities are not the trained model's"):
        burnish.export(folder, tmp_path / "out" / "a.gguf", quantization="q4_k_m")
    assert not list((tmp_path / "out").iterdir())


def test_a_faulty_quantization_fails_without_llama_cpp(llama, tmp_path, monkeypatch):
    quantize = gguf.quantize
    monkeypatch.setattr(gguf, "quantize", lambda values, kind: quantize(values * (1.1 if values.ndim > 1 else 1), kind))
    with pytest.raises(RunError, match=r"token_embd\.weight is not the trained weight after quantization to Q8_0"):
        burnish.export(llama, tmp_path / "a.gguf", verify=False)


REFUSED = [
    ("gpt2", {}, r"not gpt2\. .*convert_hf_to_gguf\.py"),
    ("mixtral", {}, "not mixtral"),
    ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
    ("llama", rope({"rope_type": "default", "partial_rotary_factor": 0.5}), r"partial_rotary_factor=0\.5"),
    ("qwen3", {"attention_bias": True}, "attention_bias"),
    ("qwen2", rope(_LLAMA3), "rope_type=llama3"),
    ("qwen2", rope(_YARN | {"beta_fast": 4.0}), "beta_fast"),
    ("phi3", {"head_dim": 16}, "head_dim=16"),
    ("gemma2", {"layer_types": [_FULL, _SLIDING]}, "layer_types"),
    ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gemma3_text", gemma3_rope(_LINEAR, _LINEAR), "in its sliding layers"),
    ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "is a reward model"),
]


@pytest.mark.parametrize(("family", "changes", "message"), REFUSED)
def test_what_llama_cpp_cannot_run_is_refused_from_the_config_alone(family, changes, message, tmp_path):
    shape = tiny._SHAPE | exports.FAMILIES.get(family, {}) | changes
    transformers.AutoConfig.for_model(family, **shape).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        burnish.export(tmp_path, tmp_path / "a.gguf")


def test_weights_that_no_file_can_hold_are_refused(tmp_path):
    folder = exports.save(tmp_path / "untied", "gemma2", tie_word_embeddings=False)
    with pytest.raises(InputError, match="no lm_head apart from"):
        burnish.export(folder, tmp_path / "a.gguf", verify=False)
    network = tiny.model()
    network.model.norm.weight.data[0] = torch.nan
    network.save_pretrained(tiny.save(tmp_path / "diverged"))
    with pytest.raises(InputError, match=r"norm\.weight holds NaN"):
        burnish.export(tmp_path / "diverged", tmp_path / "a.gguf", verify=False)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "highest"), [("f32", 1e-6), ("q8_0", 0.01), ("q4_k_m", 0.2)])
def test_smollm2(quantization, highest, tmp_path):
    result = burnish.export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "a.gguf", quantization=quantization)
    assert result.kl < highest and len(result.checked) == 4
