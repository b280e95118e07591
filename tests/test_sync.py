"""A reference that follows the policy, and `create_reference_model`."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig

from burnish import BurnishError, GRPOConfig, OnlineDPOConfig, SyncRefModelCallback, create_reference_model

import plain
import plain_losses
import steps
import tiny

ROWS = tiny.preference_rows()
SYNC = {"ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.25, "max_steps": 3, "learning_rate": 1e-3}


def assert_third_step_is_plain(folder, switch, is_given=False, by_callback=False):
    """The reference has moved once, and every row has been scored before."""

    def make(model, **changes):
        reference = tiny.model(seed=1) if is_given else None
        settings = SYNC | switch | {"sync_ref_model": not by_callback, "lr_scheduler_type": "constant"} | changes
        trainer = steps.make("DPO", model, folder, ROWS, settings, ref_model=reference)
        if by_callback:
            trainer.add_callback(SyncRefModelCallback(reference or trainer.ref_model, trainer.accelerator))
        return trainer

    rehearsal, policy = make(tiny.model(), max_steps=2), plain.copy_of(tiny.model())
    rehearsal.train()
    weights, reference = rehearsal._weights, plain.copy_of(tiny.model(seed=int(is_given))).requires_grad_(False)
    for name, master in weights.masters.items():
        policy.get_parameter(name).data.copy_(weights.as_shard(name, master).full_tensor())
        reference.get_parameter(name).mul_(0.75).add_(policy.get_parameter(name).data, alpha=0.25)
    plain.assert_same_step(make(tiny.model()), policy, plain_losses.dpo(policy, reference, ROWS), tolerance=1e-4)


@pytest.mark.parametrize(("padded", "is_given", "by_callback"), tiny.covering(*[[False, True]] * 3))
def test_a_step_after_a_sync_has_the_plain_gradient(padded, is_given, by_callback, tmp_path):
    assert_third_step_is_plain(tmp_path, {"padded": padded, "micro_batch_tokens": 90}, is_given, by_callback)


@pytest.mark.parametrize("reference", tiny.quick(["own", "by name", "loaded"], "own"))
def test_in_bf16_a_full_sync_makes_the_reference_the_policy(reference, tmp_path):
    """The weights begin on bf16's grid, so both must be rounded with the same dither."""
    policy, folder = (tiny.save(tmp_path / str(seed), dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
    source = {"own": None, "by name": folder, "loaded": tiny.model(seed=1)}[reference]
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 1, "max_steps": 2}
    settings |= {"bf16": True, "learning_rate": 1e-4}
    trainer = steps.make("DPO", policy, tmp_path / "run", ROWS, settings, ref_model=source)
    trainer.train()
    assert tiny.logged(trainer, "rewards/chosen")[1] == 0


def test_the_callback_moves_any_other_model(tmp_path):
    other = tiny.model(seed=1)
    before, callbacks = deepcopy(other), [SyncRefModelCallback(other, None)]
    trainer = steps.make("DPO", tiny.model(), tmp_path, ROWS, SYNC | {"max_steps": 2}, callbacks=callbacks)
    trainer.train()
    for name, weight in other.named_parameters():
        torch.testing.assert_close(weight, 0.75 * before.get_parameter(name) + 0.25 * trainer.model.get_parameter(name))
    with pytest.raises(BurnishError, match="To move a trainer's reference"):
        SyncRefModelCallback.sync_target_model(trainer.model, trainer.ref_model, 0.5)


def test_what_cannot_be_synced_is_refused(tmp_path):
    settings = {"sync_ref_model": True}
    with pytest.raises(BurnishError, match="does not work with an adapter"):
        steps.make("KTO", "no/such-model", tmp_path, ROWS, settings, peft_config=LoraConfig())
    with pytest.raises(BurnishError, match=r"own architecture, but lm_head\.weight differs"):
        steps.make("DPO", tiny.model(), tmp_path, ROWS, settings, ref_model=tiny.model("qwen3"))
    reference = tiny.model(seed=1)
    arguments = {"ref_model": reference, "callbacks": [SyncRefModelCallback(reference)]}
    with pytest.raises(BurnishError, match="does not go on using one"):
        steps.make("DPO", tiny.model(), tmp_path, ROWS, {"precompute_ref_log_probs": True}, **arguments)
    with pytest.raises(BurnishError, match="needs a beta above 0"):
        GRPOConfig(**settings)
    with pytest.raises(BurnishError, match="It is for DPO, KTO, GRPO and RLOO"):
        OnlineDPOConfig(**settings)


@pytest.mark.parametrize(("architecture", "pattern"), [("llama", None), ("gpt2", None), ("gpt2", "h.{layer}")])
def test_a_created_reference_shares_its_first_layers(architecture, pattern):
    model = tiny.model(architecture)
    whole, reference = create_reference_model(model), create_reference_model(model, 1, pattern)
    assert not any(weight.requires_grad for net in (whole, reference) for weight in net.parameters())
    assert not whole.training and not reference.training
    for name, weight in model.named_parameters():
        is_shared = any(part in name for part in (".0.", "embed", "wte", "wpe"))
        assert (weight.data_ptr() == reference.get_parameter(name).data_ptr()) == is_shared != weight.requires_grad
        assert weight.data_ptr() != whole.get_parameter(name).data_ptr() and weight.equal(whole.get_parameter(name))
    with pytest.raises(BurnishError, match="has no layer"):
        create_reference_model(model, 5, pattern)


@pytest.mark.slow
def test_a_reference_with_shared_layers_trains_like_the_default_one(tmp_path):
    def losses(is_given):
        model = tiny.model()
        reference = create_reference_model(model, 1)
        settings = SYNC | {"sync_ref_model": True}
        trainer = steps.make("DPO", model, tmp_path, ROWS, settings, ref_model=reference if is_given else None)
        trainer.train()
        return tiny.logged(trainer)

    assert losses(True) == pytest.approx(losses(False), rel=1e-5)
