"""GRPO's entropy options, masks and fp32 head, beyond the gradients that test_equivalence.py compares."""

import pytest
import torch
from peft import LoraConfig
from test_online import make

from burnish import BurnishError, GRPOConfig, GRPOTrainer
from burnish.kernels import head

import plain
import steps
import tiny


@pytest.mark.parametrize(("target", "coefs"), [(9.0, [0.5, 0.6]), (0.1, [0.1, 0.05])])
def test_the_adaptive_bonus_follows_its_target_within_bounds(target, coefs, tmp_path):
    bounds = {"entropy_coef": 0.3, "entropy_coef_delta": 0.2, "entropy_coef_min": 0.05, "entropy_coef_max": 0.6}
    trainer = make("GRPO", tmp_path, max_steps=2, use_adaptive_entropy=True, entropy_target=target, **bounds)
    trainer.train()
    assert "eval_entropy_coef" not in trainer.evaluate()
    assert tiny.logged(trainer, "entropy_coef")[:2] == pytest.approx(coefs) and trainer.entropy_coef == coefs[-1]
    logs = trainer.state.log_history[:2]
    weights = [(entry["policy_loss"] - entry["loss"]) / entry["entropy"] for entry in logs]
    assert weights == pytest.approx([0, 0.5 if target > 1 else 0], abs=1e-6)


@pytest.mark.slow
def test_a_resumed_run_cannot_begin_to_adapt(tmp_path):
    make("GRPO", tmp_path, save_strategy="steps").train()
    with pytest.raises(BurnishError, match="because use_adaptive_entropy has changed"):
        make("GRPO", tmp_path, max_steps=2, use_adaptive_entropy=True).train(resume_from_checkpoint=True)


@pytest.mark.slow
def test_a_quantile_among_the_first_tokens_of_a_group_keeps_them_all(tmp_path):
    """They follow the same prompt, so only rounding tells their entropies apart."""
    _, model, _ = steps.METHODS["grpo"](tiny.model(), tmp_path, {})
    sequences = steps.FixedSampler(tiny.prompt_rows(2), 4).sequences
    entropies = [-(row.exp() * row).sum(1) for row in plain.distributions(model, sequences)[0]]
    pooled = torch.cat(entropies)
    for first in (entropies[0][0], entropies[4][0]):
        options = {"top_entropy_quantile": ((pooled > first).sum().item() + 0.5) / (len(pooled) - 1)}
        plain.assert_same_step(*steps.METHODS["grpo"](tiny.model(), tmp_path, {"micro_batch_tokens": 1}, **options))


def test_the_masks_take_trls_padded_rows(tmp_path):
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 1, 0]])
    values = torch.tensor([[3.0, 1.0, 5.0], [0.5, 0.25, 9.0], [4.0, torch.nan, 9.0]])
    kept = GRPOTrainer.get_off_policy_mask(torch.tensor([[0.0], [-1.0], [-1.0]]), 0 * mask, values, mask, 1.0)
    assert kept.tolist() == [[1], [1], [0]]
    select = make("GRPO", tmp_path, arguments={"lazy": True}).get_high_entropy_mask
    assert select(values.nan_to_num(), mask, 0.6).nonzero().tolist() == [[0, 0], [0, 2], [2, 0]]
    assert not select(values, 0 * mask, 0.6).any()


@pytest.mark.parametrize("path", tiny.quick(["packed", "padded", "generate", "adapted head"], "packed"))
def test_an_fp32_head_does_not_round_its_logits(path, tmp_path, monkeypatch):
    dtypes, linear = set(), torch.nn.functional.linear

    def watched(inputs, weight, bias=None):
        dtypes.add((len(weight) == tiny.VOCABULARY, inputs.dtype))
        return linear(inputs, weight, bias)

    monkeypatch.setattr(head, "linear", watched)
    model = tiny.model("bloom" if path == "generate" else "qwen3")
    adapter = {"peft_config": LoraConfig(r=2, target_modules=["lm_head"])} if path == "adapted head" else {}
    settings = {"bf16": True, "cast_lm_head_to_fp32": True, "beta": 0.1, "padded": path == "padded"}
    trainer = make("GRPO", tmp_path, model=model, arguments=adapter, **settings)
    dtypes.clear()
    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    monkeypatch.setattr("burnish.kernels.native.matmul.suits", lambda *factors: False)  # It would hide products.
    trainer.train()
    assert {dtype for is_head, dtype in dtypes if is_head} == {torch.float32} and (False, torch.bfloat16) in dtypes


@pytest.mark.parametrize("padded", tiny.quick([False, True], False))
def test_an_fp32_head_is_close_to_the_plain_gradient(padded, tmp_path):
    switch = {"bf16": True, "cast_lm_head_to_fp32": True, "padded": padded}
    plain.assert_same_step(*steps.METHODS["grpo"](tiny.model(), tmp_path, switch), tolerance=0.1)


def test_each_reward_counts_by_its_weight_and_not_by_its_scale(tmp_path):
    def gradients(scale):
        functions = [lambda completion_ids, **_: [scale * ids[0] for ids in completion_ids], abstains]
        settings = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1, 3]}
        trainer = make("GRPO", tmp_path, reward=functions, **settings)
        return trainer.compute_gradients(trainer.train_examples[:1])[1]

    def abstains(completion_ids, **_):
        return [ids[-1] if index % 2 else None for index, ids in enumerate(completion_ids)]

    torch.testing.assert_close(gradients(1), gradients(1000), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("fields", "notice"),
    [
        ({"loss_type": "luspo"}, "set importance_sampling_level='sequence'"),
        ({"loss_type": "vespo", "importance_sampling_level": "sequence"}, "has no effect on the vespo loss"),
        ({"importance_sampling_level": "sequence"}, "GSPO is loss_type='grpo'"),
        ({"multi_objective_aggregation": "normalize_then_sum", "scale_rewards": False}, "scale_rewards has no effect"),
    ],
)
def test_odd_combinations_are_pointed_out(fields, notice, tmp_path, capsys):
    make("GRPO", tmp_path, arguments={"lazy": True}, **fields).setup_data()
    assert notice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"entropy_coef_min": 2}, "lies above entropy_coef_max"),
        ({"top_entropy_quantile": 20}, "at most 1"),
        ({"loss_type": "vespo", "use_vllm": True, "vllm_mode": "server"}, "must be token_truncate or token_mask"),
    ],
)
def test_bad_settings(fields, message):
    with pytest.raises(BurnishError, match=message):
        GRPOConfig(**fields)
