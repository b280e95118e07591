"""Models whose layers differ in size, or share their keys and values."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from burnish import BurnishError
from burnish.cli import main
from burnish.models.causal_lm import CausalLM

import plain
import steps
import tiny

GEMMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 9, "num_hidden_layers": 4}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 3.0}
# With a norm over 4 values here, a change in the weights' last bit would move the plain gradient by 1e-4.
GEMMA |= {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 16}
SHARED = GEMMA | {"global_head_dim": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
ONE_KEY_HEAD = GEMMA | {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
LISTED = {"intermediate_size": [48, 32, 64, 48], "activation_sparsity_pattern": [0.0] * 4, "num_kv_shared_layers": 2}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
STEP = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "num_sliding_attention_heads": 6}
STEP |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}


def with_tower(kind, text, tower):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=tiny._SHAPE | text, vision_config=TOWER | tower)
    return AutoModelForImageTextToText.from_config(config)


MODELS = {
    "shared keys": lambda: tiny.model("gemma4_text", **SHARED),
    "experts": lambda: tiny.model("gemma4_text", **ONE_KEY_HEAD, **EXPERTS),
    "with a tower": lambda: with_tower("gemma4", SHARED, {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "unified": lambda: tiny.model("gemma4_unified_text", **ONE_KEY_HEAD),
    "listed sizes": lambda: tiny.model("gemma3n_text", **GEMMA | LISTED, laurel_rank=4),
    "heads by layer": lambda: with_tower("step3p7", STEP, {"image_size": 28}),
}
SWITCHES = {"cut": {"micro_batch_tokens": 90}, "recomputed": {"activation_checkpointing": True}}


@pytest.mark.parametrize(("name", "method", "switch"), tiny.covering(MODELS, ["sft", "dpo", "grpo"], SWITCHES))
def test_packed_rows_give_the_plain_gradient(name, method, switch, tmp_path):
    trainer, copy, loss = steps.METHODS[method](MODELS[name](), tmp_path, SWITCHES[switch])
    assert trainer.model_wrapper.runner.can_pack
    plain.assert_same_step(trainer, copy, loss)


@pytest.mark.parametrize("name", tiny.quick(MODELS, "shared keys", "experts"))
def test_the_sampler_scores_as_the_trainer_does(name, tmp_path):
    rewards = {"reward_funcs": lambda completion_ids, **_: list(map(sum, completion_ids))}
    trainer = steps.make("GRPO", MODELS[name](), tmp_path, tiny.prompt_rows(), {"max_completion_length": 14}, **rewards)
    trainer.train()
    assert tiny.logged(trainer, "sampling/sampling_logp_difference/mean")[0] < 1e-4


def test_the_plan_counts_each_layers_own_sizes(tmp_path):
    def needs(**shape):
        model = tiny.model("gemma4_text", **shape)
        return steps.make("SFT", model, tmp_path, tiny.completion_rows(), {}).memory_plan.activations.needs

    assert needs(**ONE_KEY_HEAD | {"global_head_dim": 32}).cache_bytes == 4 * 2 * (2 * 8 + 32 + 2 * 8 + 32)
    assert needs(**SHARED).saved_bytes > needs(**SHARED | {"use_double_wide_mlp": False}).saved_bytes


def test_a_plan_needs_only_the_config(tmp_path, capsys):
    AutoConfig.for_model("gemma4", vision_config={}).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "rows.jsonl").write_text(json.dumps(tiny.completion_rows()[0]), encoding="utf-8")
    flags = [f"--model_name_or_path={tmp_path}", f"--dataset_name={tmp_path / 'rows.jsonl'}", "--memory_budget=200GB"]
    assert main(["plan", "sft", *flags, f"--output_dir={tmp_path / 'out'}"]) == 0
    assert "nothing recomputed" in "".join(capsys.readouterr())


def test_a_rotary_embedding_that_rescales_in_some_layers_limits_packing():
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    rope = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": dynamic}
    model = tiny.model("gemma3_text", **GEMMA, rope_parameters=rope, max_position_embeddings=40)
    assert CausalLM(model, torch.float32).runner.packed_limit == 40


@pytest.mark.parametrize("is_moe", [False, True])
def test_a_model_without_a_logit_for_each_expert_trains_without_their_loss(is_moe, tmp_path, caplog):
    model = tiny.model("doge", intermediate_size=48, is_moe=is_moe, num_experts=16, num_experts_per_tok=2)
    with pytest.raises(BurnishError, match="not a Mixture-of-Experts model with that loss"):
        steps.make("SFT", model, tmp_path, tiny.completion_rows(), {"router_aux_loss_coef": 0.1})
    trainer = steps.make("SFT", model, tmp_path, tiny.completion_rows(), {})
    trainer.train()
    assert tiny.logged(trainer)
    assert not tiny.logged(trainer, "aux_loss")
    assert ("their loss is left out" in caplog.text) == is_moe
