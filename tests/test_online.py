"""GRPO, RLOO, online DPO and distillation with real samples."""

import json
import math

import pytest
import torch

from burnish import BurnishError, GRPOConfig

import plain
import plain_losses
import steps
import tiny

ROWS = tiny.prompt_rows()


def low_ids(completion_ids, **columns):
    return [sum(token < 60 for token in ids) / len(ids) for ids in completion_ids]


def make(name, folder, rows=ROWS, model=None, reward=low_ids, arguments=None, **settings):
    arguments = ({} if name == "Distillation" else {"reward_funcs": reward}) | (arguments or {})
    settings = {"max_completion_length": 8, "learning_rate": 1e-2} | settings
    return steps.make(name, model or tiny.model(), folder, rows, settings, eval_dataset=rows, **arguments)


@pytest.mark.parametrize("name", tiny.quick(["GRPO", "RLOO", "OnlineDPO"], "GRPO"))
def test_each_method_raises_its_reward(name, tmp_path):
    trainer = make(name, tmp_path, max_steps=40, batch_size=16, beta=0.002, rows=ROWS * 2)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    assert before < 0.35 and trainer.evaluate()["eval_reward"] > 0.6


@pytest.mark.parametrize("lmbda", tiny.quick([0.0, 0.5, 1.0], 0.5))
def test_distillation_lowers_the_divergence(lmbda, tmp_path):
    teacher = {"teacher_model": tiny.model(seed=1)}
    trainer = make("Distillation", tmp_path, tiny.completion_rows(), arguments=teacher, max_steps=20, lmbda=lmbda)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.7 * before


def assert_each_row_has_its_teacher(folder, switch):
    ids, model = "aaabbaba", tiny.model()
    rows = [row | {"teacher_id": name} for row, name in zip(tiny.completion_rows(), ids, strict=True)]
    teachers = {"a": tiny.model(seed=1), "b": tiny.model("gemma2", hidden_size=48), "unused": tiny.model(seed=2)}
    copy, losses, shares = plain.copy_of(model), {}, {}
    for name in "ab":
        own = [plain.encode(row["prompt"], row["completion"]) for row in rows if row["teacher_id"] == name]
        losses[name] = plain_losses.distillation(copy, plain.copy_of(teachers[name]).requires_grad_(False), own)
        shares[name] = sum(len(ids) - start for ids, start in own) / (sum(tiny.LENGTHS) + 8)
    settings = {"lmbda": 0, "max_completion_length": 200, "batch_size": 8, "micro_batch_tokens": 90} | switch
    trainer = steps.make("Distillation", model, folder, rows, settings, teacher_model=teachers)
    plain.assert_same_step(trainer, copy, sum(losses[name] * shares[name] for name in "ab"))
    logs = trainer.state.log_history[0]
    assert (logs["teacher/b/jsd"], logs["teacher/b/token_frac"]) == pytest.approx(
        (losses["b"].item(), shares["b"]), 1e-4
    )
    assert logs["teacher/unused/token_frac"] == 0 and "teacher/unused/jsd" not in logs


@pytest.mark.parametrize("padded", tiny.quick([False, True], False))
def test_each_row_has_its_teacher(padded, tmp_path):
    assert_each_row_has_its_teacher(tmp_path, {"padded": padded, "per_device_train_batch_size": 3})


@pytest.mark.parametrize(
    ("teacher", "options", "message"),
    [
        ({"a": "no/such-model"}, None, r"row 1: its teacher_id is None, but the teachers are \['a'\]"),
        ({"a": "no/such-model"}, {"dtype": "float32"}, "an entry for each teacher, and there is no 'dtype'"),
    ],
)
def test_bad_teachers(teacher, options, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        make("Distillation", tmp_path, arguments={"teacher_model": teacher}, teacher_model_init_kwargs=options)


def test_options_for_a_loaded_teacher_are_warned_of(tmp_path, capsys):
    make("Distillation", tmp_path, arguments={"teacher_model": tiny.model()}, teacher_model_init_kwargs={"a": 1})
    assert "no effect on a teacher that is already loaded" in capsys.readouterr().err


@pytest.mark.slow
def test_distillations_compute_loss_divides_by_the_count_that_it_gets(tmp_path):
    trainer = make("Distillation", tmp_path, arguments={"teacher_model": tiny.model(seed=1)})
    ids = torch.arange(10, 16).view(2, 3)
    inputs = {"prompt_ids": ids, "prompt_mask": ids > 0, "completion_ids": ids + 9, "completion_mask": ids > 0}
    mean, share = (trainer.compute_loss(trainer.model, inputs, num_items_in_batch=count) for count in (None, 24))
    assert share.item() == pytest.approx(mean.item() / 4)


def test_distillation_on_the_datasets_completions(tmp_path):
    rows, teacher = tiny.completion_rows(), tiny.model(seed=1)
    copy, sequences = plain.copy_of(tiny.model()), [plain.encode(**row) for row in rows]
    loss = plain_losses.distillation(copy, plain.copy_of(teacher).requires_grad_(False), sequences, beta=0)
    settings = {"lmbda": 0, "beta": 0, "max_completion_length": 200}
    plain.assert_same_step(
        make("Distillation", tmp_path, rows, arguments={"teacher_model": teacher}, **settings), copy, loss
    )


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path):
    with pytest.raises(BurnishError, match="teacher has another vocabulary"):
        make("Distillation", tmp_path, arguments={"teacher_model": tiny.model(vocab_size=300)})


def test_a_step_logs_trls_metrics_and_scores_as_it_sampled(tmp_path):
    trainer = make("GRPO", tmp_path, temperature=0.9, suppress_tokens=list(range(100, 200)), beta=0.1)
    trainer.train()
    log = trainer.state.log_history[0]
    names = {"rewards/low_ids/mean", "reward_std", "frac_reward_zero_std", "completions/mean_length", "entropy", "kl"}
    assert names | {"completions/clipped_ratio", "clip_ratio/region_mean", "num_tokens"} <= log.keys()
    assert log["sampling/sampling_logp_difference/mean"] < 1e-5 and log["kl"] == 0


def test_a_sample_that_stops_on_a_second_end_id_is_not_truncated(tmp_path):
    model = tiny.model()
    model.generation_config.eos_token_id = [2, 77]
    trainer = make(
        "GRPO", tmp_path, model=model, suppress_tokens=[token for token in range(tiny.VOCABULARY) if token != 77]
    )
    trainer.train()
    assert tiny.logged(trainer, "completions/max_length") == [1] and tiny.logged(
        trainer, "completions/clipped_ratio"
    ) == [0]


@pytest.mark.parametrize("loss_type", ["dapo", "cispo", "grpo", "dr_grpo"])
def test_with_every_sample_masked_the_loss_is_zero(loss_type, tmp_path, capsys):
    settings = {"mask_truncated_completions": True, "suppress_tokens": [2, 4], "beta": 0.1, "loss_type": loss_type}
    trainer = make("GRPO", tmp_path, **settings)
    trainer.train()
    assert tiny.logged(trainer) == tiny.logged(trainer, "grad_norm") == [0]
    assert "every sample was truncated and masked" in capsys.readouterr().err


def test_a_step_in_which_all_tie_is_logged_skips_the_model_and_is_explained(tmp_path, capsys):
    model, with_gradient = tiny.model(), []
    trainer = make("GRPO", tmp_path, model=model, reward=lambda prompts, **_: [0.35] * len(prompts), max_steps=6)
    model.model.layers[0].register_forward_pre_hook(lambda *_: with_gradient.append(torch.is_grad_enabled()))
    trainer.train()
    assert tiny.logged(trainer) == tiny.logged(trainer, "grad_norm") == [0] * 6 and not any(with_gradient)
    assert all(map(math.isfinite, tiny.logged(trainer, "entropy")))
    said = capsys.readouterr().err
    assert said.count("learning nothing") == 1 and "Every reward is 0.35" in said


def test_dynamic_sampling_replaces_tied_groups(tmp_path):
    def only_some_prompts(prompts, completion_ids, **columns):
        return [sum(ids) * (len(prompt) > 18) for prompt, ids in zip(prompts, completion_ids, strict=True)]

    settings = {"reward": only_some_prompts, "shuffle_dataset": False, "num_generations": 4}
    tied, replaced = (make("GRPO", tmp_path, dynamic_sampling=resamples, **settings) for resamples in (False, True))
    tied.train(), replaced.train()
    assert tiny.logged(tied, "grad_norm") == [0] < tiny.logged(replaced, "grad_norm")
    assert tiny.logged(replaced, "frac_groups_replaced") == tiny.logged(replaced, "frac_reward_zero_std") == [1]


def test_online_dpo_skips_and_counts_ties_and_abstentions(tmp_path):
    trainer = make("OnlineDPO", tmp_path, reward=lambda **_: [1, 1, None, 0, 0, 1], rows=ROWS[:3])
    trainer.train()
    assert tiny.logged(trainer, "skipped_pairs") == [2] and tiny.logged(trainer) == pytest.approx([math.log(2)])


def test_a_trained_adapter_is_grpos_reference(tmp_path):
    trainer = make("GRPO", tmp_path, model=steps.build("grpo", adapter=True), beta=0.1, max_steps=2)
    trainer.train()
    first, second = tiny.logged(trainer, "kl")
    assert first == 0 < second


def test_samples_stop_at_the_models_last_position(tmp_path):
    trainer = make(
        "GRPO", tmp_path, ROWS[:2], tiny.model("gpt2", n_positions=16), batch_size=16, max_completion_length=50
    )
    trainer.train()
    assert tiny.logged(trainer, "completions/max_length") == [16 - len(ROWS[0]["prompt"])]


def test_log_completions_saves_every_sample_and_shows_some_as_text(tmp_path, capsys):
    def noting(completions, log_extra, **columns):
        log_extra("length", [len(text) for text in completions])
        return list(range(8))

    make(
        "GRPO", tmp_path, [{"prompt": "\x1b[2J"}], reward=noting, log_completions=True, num_completions_to_print=2
    ).train()
    lines = (tmp_path / "completions" / "step-000001.jsonl").read_text(encoding="utf-8").splitlines()
    records = [json.loads(line) for line in lines]
    assert [(record["reward"], record["length"]) for record in records] == [
        (n, len(records[n]["completion"])) for n in range(8)
    ]
    said = capsys.readouterr().err
    assert said.count("    reward ") == 2 and "\x1b" not in said


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"batch_size": 12}, "batch size of 8 or 16, or set num_generations to one of 2, 3, 4, 6, 12"),
        ({"generation_batch_size": 20}, "Draw 16 or 24"),
        ({"num_generations": 1}, "greater than or equal to 2"),
        ({"generation_kwargs": {"num_beams": 2}}, "cannot hold 'num_beams'"),
        ({"use_vllm": True, "vllm_server_base_url": "localhost"}, "must begin with http"),
    ],
)
def test_bad_settings(fields, message):
    with pytest.raises(BurnishError, match=message):
        GRPOConfig(**fields)


def test_steps_per_generation_counts_per_device_batches_as_in_trl():
    args = GRPOConfig(per_device_train_batch_size=4, gradient_accumulation_steps=2, steps_per_generation=6)
    assert (args.examples_per_step, args.completions_per_round) == (8, 24)
