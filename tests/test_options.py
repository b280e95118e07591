"""NEFTune, label smoothing, `save_only_model`, and smaller settings that TRL's scripts rely on."""

import signal

import pytest
import torch
from test_equivalence import SWITCHES
from transformers import AutoModelForCausalLM

from burnish import BurnishError, DPOConfig, SFTConfig, SFTTrainer
from burnish.models.neftune import sequence_noise

import plain
import runs
import steps
import tiny

ALPHA = 5


NOISY_SWITCHES = ["uneven micro-batches", "a row at a time", "both", "padded"]
NOISY_METHODS = ["sft", "dpo", "orpo", "reward", "grpo", "distillation"]


@pytest.mark.parametrize(
    ("method", "architecture", "switch"), tiny.covering(NOISY_METHODS, ["llama", "gemma2"], NOISY_SWITCHES)
)
def test_neftune_gives_the_plain_gradient_with_the_same_noise(method, architecture, switch, tmp_path):
    settings = SWITCHES[switch] | {"neftune_noise_alpha": ALPHA}
    with plain.neftune(ALPHA):
        step = steps.METHODS[method](steps.build(method, architecture), tmp_path, settings)
    plain.assert_same_step(*step)


@pytest.mark.parametrize(
    "case", tiny.quick(packed := [("hybrid", {}), ("llama", {"packing": True, "max_length": 160})], packed[1]), ids=str
)
def test_neftune_scales_by_each_sequence_however_rows_are_laid_out(case, tmp_path):
    with plain.neftune(ALPHA):
        step = steps.sft(tiny.model(case[0]), tmp_path, case[1] | {"neftune_noise_alpha": ALPHA})
    plain.assert_same_step(*step)


def test_neftune_draws_anew_in_each_step_and_leaves_evaluation_alone(tmp_path):
    noise = sequence_noise(torch.arange(50), 200, 0) * (50 * 200) ** 0.5
    assert 0.99 < noise.abs().max() <= 1 and noise.std() == pytest.approx(3**-0.5, rel=0.02)
    rows = tiny.completion_rows()
    settings = {"neftune_noise_alpha": ALPHA, "max_steps": 2, "learning_rate": 0, "eval_strategy": "steps"}
    trainer = steps.make("SFT", tiny.model(), tmp_path, rows, settings, eval_dataset=rows)
    trainer.train()
    clean = plain.sft_loss(tiny.model(), rows).item()
    assert tiny.logged(trainer, "eval_loss") == pytest.approx([clean] * 2, rel=1e-5)
    assert len({round(loss, 3) for loss in (*tiny.logged(trainer), clean)}) == 3
    assert not trainer.model.get_input_embeddings()._forward_hooks


@pytest.mark.slow
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("disabled", [[], ["kernels"]], ids=str)
def test_label_smoothing_gives_the_plain_gradient(architecture, disabled, tmp_path):
    switch = {"disabled_fast_paths": disabled, "micro_batch_tokens": 90}
    plain.assert_same_step(*steps.sft(tiny.model(architecture), tmp_path, switch, label_smoothing_factor=0.2))


def test_label_smoothing_is_refused_where_no_loss_would_read_it():
    with pytest.raises(BurnishError, match="DPO has label_smoothing"):
        DPOConfig(label_smoothing_factor=0.1)
    with pytest.raises(BurnishError, match="dft"):
        SFTConfig(label_smoothing_factor=0.1, loss_type="dft")
    with pytest.raises(BurnishError, match="smoothing itself"):
        SFTTrainer("./none", SFTConfig(label_smoothing_factor=0.1), compute_loss_func=print)


def test_save_only_model_writes_models_from_which_no_run_resumes(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    trainer = runs.make("sft", tmp_path, save_only_model=True, max_steps=4, **best)
    trainer.train()
    assert not any((tmp_path / "checkpoint-2" / "training").iterdir())
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    torch.testing.assert_close(trainer.model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    with pytest.raises(BurnishError, match="save_only_model left the optimizer out"):
        runs.make("sft", tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [lambda control: signal.raise_signal(signal.SIGTERM), lambda control: 1 / 0])
def test_a_signal_or_an_error_still_saves_the_optimizer(stop, tmp_path):
    unbroken = runs.make("sft", tmp_path / "unbroken")
    unbroken.train()
    with pytest.raises((SystemExit, ZeroDivisionError)):
        runs.make("sft", tmp_path / "broken", callbacks=[tiny.At(3, stop)], save_only_model=True).train()
    resumed = runs.make("sft", tmp_path / "broken", save_only_model=True)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), atol=0, rtol=0)


def test_the_models_configs_follow_the_chosen_tokens(tmp_path):
    rows, settings = tiny.completion_rows(1), {"eos_token": "<start>"}
    model = steps.make("SFT", tiny.model(pad_token_id=None), tmp_path, rows, settings).model
    assert (model.config.eos_token_id, model.config.pad_token_id) == (3, 0)
    assert model.generation_config.eos_token_id == [3, 2, 4]


def test_trls_switch_for_selective_checkpointing_is_read():
    selective = {"gradient_checkpointing_kwargs": {"selective": True}}
    assert SFTConfig(gradient_checkpointing=True, **selective).checkpoints_activations == "selective"
    assert SFTConfig(gradient_checkpointing=False, **selective).checkpoints_activations is False


def test_a_reward_model_reads_tokens_under_their_older_names(tmp_path):
    rows = [{"chosen_input_ids": [5, 6], "rejected_input_ids": [7]}]
    (pair,) = steps.make("Reward", steps.build("reward"), tmp_path, rows, {}).train_examples
    assert [tokens.ids.tolist() for tokens in pair.sequences] == [[5, 6], [7]]
