"""The loop and the run's folder, through `SFTTrainer`."""

import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, EarlyStoppingCallback, TrainerCallback

from burnish import BurnishError, SFTConfig, SFTTrainer

import plain
import tiny

ROWS = tiny.completion_rows()


def make(model, folder, rows=ROWS, callbacks=None, peft_config=None, eval_rows=ROWS, **fields):
    args = SFTConfig(**tiny.settings(folder, **{"learning_rate": 1e-2} | fields))
    tokenizer = None if isinstance(model, str) else tiny.tokenizer()
    return SFTTrainer(model, args, None, rows, eval_rows, tokenizer, callbacks=callbacks, peft_config=peft_config)


def test_steps_equal_a_plain_adamw_loop(tmp_path):
    model = tiny.model()
    reference = plain.copy_of(model)
    trainer = make(model, tmp_path, max_steps=5, weight_decay=0.1, warmup_steps=2, lr_scheduler_type="cosine")
    trainer.train()
    weights = list(reference.parameters())
    groups = [{"params": [w for w in weights if w.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    scheduler = transformers.get_scheduler("cosine", optimizer, 2, 5)
    for entry in trainer.state.log_history[:5]:
        loss = plain.sft_loss(reference, ROWS)
        loss.backward()
        expected = loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item(), scheduler.get_last_lr()[0]
        assert (entry["loss"], entry["grad_norm"], entry["learning_rate"]) == pytest.approx(expected, rel=1e-4)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()


def test_an_epoch_takes_every_row_once_and_the_seed_sets_the_order(llama, tmp_path):
    def losses(**fields):
        trainer = make(llama, tmp_path, batch_size=1, num_train_epochs=2, learning_rate=0, **fields)
        trainer.train()
        return tiny.logged(trainer)

    first = losses()
    assert sorted(first[:8]) == sorted(first[8:]) and first[:8] != first[8:] and len(set(first)) == 8
    assert first == losses() != losses(seed=1)


def test_metrics_file_has_a_line_a_step_and_the_last_step(llama, tmp_path):
    trainer = make(llama, tmp_path, batch_size=3, logging_steps=4, eval_strategy="epoch", num_train_epochs=2)
    result = trainer.train()
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    assert [(line["step"], "loss" in line, "eval_loss" in line) for line in lines] == [
        (3, False, True),
        (4, True, False),
        (6, True, True),
    ]
    assert {"grad_norm", "learning_rate", "entropy", "mean_token_accuracy", "epoch"} <= lines[-1].keys()
    assert lines[-1]["num_tokens"] == 2 * sum(len(plain.encode(**row)[0]) for row in ROWS)
    assert result.global_step == 6
    assert result.training_loss == pytest.approx((4 * lines[1]["loss"] + 2 * lines[2]["loss"]) / 6)


def test_evaluation_is_pooled_over_tokens(llama, tmp_path):
    trainer = make(llama, tmp_path, batch_size=3, eval_rows={"all": ROWS, "one": ROWS[:1]})
    metrics = trainer.evaluate()
    assert metrics["eval_all_loss"] == pytest.approx(plain.sft_loss(tiny.model(), ROWS).item(), rel=1e-5)
    assert metrics["eval_one_loss"] == pytest.approx(plain.sft_loss(tiny.model(), ROWS[:1]).item(), rel=1e-5)


def test_callbacks_get_their_events_and_can_stop_the_run(llama, tmp_path):
    events = []

    class Recorder(TrainerCallback):
        pass

    for name in ("train_begin", "step_end", "log", "evaluate", "save", "train_end"):
        setattr(Recorder, f"on_{name}", lambda self, args, state, control, name=name, **_: events.append(name))
    stop = tiny.At(2, lambda control: setattr(control, "should_training_stop", True))
    fields = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    assert make(llama, tmp_path, callbacks=[Recorder, stop], max_steps=9, **fields).train().global_step == 2
    assert events == ["train_begin", *["step_end", "log"] * 2, "log", "evaluate", "save", "log", "train_end"]


def test_early_stopping(llama, tmp_path):
    fields = {"eval_strategy": "steps", "metric_for_best_model": "loss", "learning_rate": 0, "max_steps": 9}
    assert make(llama, tmp_path, callbacks=[EarlyStoppingCallback(2)], **fields).train().global_step == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bf16", [False, True])
def test_a_loaded_model_is_trained_in_place_and_left_usable(dtype, bf16, tmp_path):
    model = tiny.model().to(dtype)
    before = plain.sft_loss(plain.copy_of(model), ROWS)
    trainer = make(model, tmp_path, max_steps=5, bf16=bf16, activation_checkpointing=True)
    trainer.train()
    assert trainer.model is model and {weight.dtype for weight in model.parameters()} == {dtype}
    assert plain.sft_loss(plain.copy_of(model), ROWS) < before - 0.5
    assert model.generate(torch.tensor([[9, 10]]), max_new_tokens=3, min_new_tokens=3).shape == (1, 5)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "experts"])
def test_the_saved_model_opens_with_its_tokenizer_and_card(architecture, tmp_path):
    trainer = make(tiny.save(tmp_path / "base", architecture), tmp_path / "out", max_steps=2, run_name="`<b>|x")
    trainer.train()
    trainer.save_model()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), trainer.model.state_dict(), atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHATML
    card = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert all(part in card for part in ("8 rows kept", "`train_loss`", "`max_steps`", "`torch`", "`` `<b>\\|x ``"))
    assert str(tmp_path) not in card


@pytest.mark.parametrize(
    ("fields", "dtype"),
    [({}, torch.bfloat16), ({"learning_rate": 1e-6}, torch.float32), ({"dtype": "float16"}, torch.float16)],
)
def test_the_sources_precision_is_saved_unless_it_loses_the_training(fields, dtype, tmp_path):
    trainer = make(tiny.save(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "out", max_steps=3, **fields)
    trainer.train()
    trainer.save_model()
    assert {tensor.dtype for tensor in load_file(tmp_path / "out" / "model.safetensors").values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "hybrid"])
def test_an_adapter_is_saved_and_can_be_trained_further(architecture, tmp_path):
    base = tiny.save(tmp_path / "base", architecture)
    trainer = make(base, tmp_path / "out", peft_config=LoraConfig(r=2), max_steps=4)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model()
    after = trainer.evaluate()["eval_loss"]
    saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "out")
    assert plain.sft_loss(saved, ROWS).item() == pytest.approx(after, rel=1e-5) and after < before
    further = make(str(tmp_path / "out"), tmp_path / "further", max_steps=1)
    assert further.train().training_loss == pytest.approx(after, rel=1e-5)


@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=2)])
def test_a_template_from_another_tokenizer_brings_its_tokens(peft_config, llama, tmp_path):
    donor = tiny.tokenizer(tiny.CHATML.replace("<end>", "<stop>"))
    donor.add_special_tokens({"eos_token": "<stop>", "extra_special_tokens": [f"<x{n}>" for n in range(20)]})
    donor.save_pretrained(tmp_path / "donor")
    rows = [{"messages": tiny.chat("q", "r")}]
    fields = {"chat_template_path": tmp_path / "donor", "max_steps": 3, "peft_config": peft_config, "eval_rows": rows}
    trainer = make(llama, tmp_path / "out", rows, **fields)
    trainer.train()
    trainer.save_model()
    assert trainer.processing_class.convert_tokens_to_ids("<stop>") in trainer.model.generation_config.eos_token_id
    reopened = make(str(tmp_path / "out"), tmp_path / "again", rows, eval_rows=rows)
    assert reopened.evaluate()["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-5)


def test_bf16_feels_updates_far_below_its_resolution(tmp_path):
    """From a bf16 source, at a rate that rounding to the nearest would hide in all but the smallest weights."""
    source = tiny.save(tmp_path / "base", dtype=torch.bfloat16, hidden_size=128, initializer_range=0.3)
    falls = []
    for bf16 in (False, True):
        trainer = make(source, tmp_path, max_steps=6, learning_rate=1e-5, bf16=bf16)
        trainer.train()
        falls.append(tiny.logged(trainer)[0] - tiny.logged(trainer)[-1])
    assert falls[1] == pytest.approx(falls[0], rel=0.25)


def poisoned(steps, folder):
    model = tiny.model()
    trainer = make(model, folder, max_steps=5)
    model.model.norm.weight.register_hook(lambda g: g * torch.nan if trainer.state.global_step + 1 in steps else g)
    return trainer


def test_a_non_finite_gradient_is_skipped(tmp_path, capsys):
    trainer = poisoned({2}, tmp_path)
    trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    assert len(tiny.logged(trainer)) == 4 and "Step 2 is skipped" in capsys.readouterr().err


def test_repeated_non_finite_gradients_stop_the_run(tmp_path):
    trainer = poisoned({2, 3, 4}, tmp_path)
    with pytest.raises(BurnishError, match="gradient was not finite in 3 steps in a row"):
        trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_fp16_lowers_its_scale_and_loses_no_step(llama, tmp_path):
    trainer = make(llama, tmp_path, ROWS[:1], max_steps=2, fp16=True)
    reference = make(llama, tmp_path, ROWS[:1], max_steps=2)
    trainer.train(), reference.train()
    assert tiny.logged(trainer, "grad_norm") == pytest.approx(tiny.logged(reference, "grad_norm"), rel=0.02)


def test_another_runs_results_are_not_overwritten_unasked(llama, tmp_path):
    first = make(llama, tmp_path, max_steps=1, peft_config=LoraConfig(r=2))
    first.train()
    first.save_model()
    for action in (SFTTrainer.train, SFTTrainer.save_model):
        with pytest.raises(BurnishError, match="holds the model of an earlier run"):
            action(make(llama, tmp_path))
    second = make(llama, tmp_path, max_steps=1, overwrite_output_dir=True)
    second.train()
    second.save_model()
    assert (tmp_path / "model.safetensors").exists() and not list(tmp_path.glob("adapter*"))


def test_embeddings_that_the_user_resized_are_saved_with_the_adapter(llama, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), tiny.tokenizer()
    tokenizer.add_tokens([f"<x{number}>" for number in range(20)])
    model.resize_token_embeddings(len(tokenizer))
    SFTTrainer(model, SFTConfig(tmp_path), processing_class=tokenizer, peft_config=LoraConfig(r=2)).save_model()
    reopened = make(str(tmp_path), tmp_path / "again").model
    assert torch.equal(reopened.get_input_embeddings().weight, model.get_input_embeddings().weight)


def test_freezing_after_the_trainer_was_made_is_refused(llama, tmp_path):
    trainer = make(llama, tmp_path)
    trainer.model.model.norm.requires_grad_(False)
    with pytest.raises(BurnishError, match="frozen or unfrozen"):
        trainer.train()


def test_what_scripts_call_around_a_run(llama, tmp_path, capsys):
    trainer = make(llama, tmp_path, max_steps=1)
    metrics = trainer.train().metrics
    trainer.log_metrics("train", metrics), trainer.save_metrics("train", metrics), trainer.save_state()
    trainer.accelerator.print("done on", trainer.args.device)
    assert json.loads((tmp_path / "train_results.json").read_text(encoding="utf-8")) == metrics
    assert json.loads((tmp_path / "trainer_state.json").read_text(encoding="utf-8"))["global_step"] == 1
    assert capsys.readouterr().out == "done on cpu\n"


def test_someones_own_readme_is_kept(llama, tmp_path):
    (tmp_path / "README.md").write_text("mine", encoding="utf-8")
    make(llama, tmp_path).save_model()
    assert (tmp_path / "README.md").read_text(encoding="utf-8") == "mine"


def test_tensorboard(llama, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = make(llama, tmp_path, max_steps=2, report_to="tensorboard")
    trainer.train()
    scalars = EventAccumulator(str(tmp_path / "runs")).Reload().Scalars("train/loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(tiny.logged(trainer))
    with pytest.raises(BurnishError, match=r"run_name cannot be .* too long"):
        make(llama, tmp_path, report_to="tensorboard", run_name="x" * 300).train()


def test_assigning_a_dataset_replaces_the_examples(llama, tmp_path):
    trainer = make(llama, tmp_path, max_steps=1)
    trainer.train_dataset, trainer.eval_dataset = ROWS[4:5], ROWS[:2]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(plain.sft_loss(tiny.model(), ROWS[:2]).item(), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(plain.sft_loss(tiny.model(), ROWS[4:5]).item(), rel=1e-5)
    trainer.add_callback(tiny.At(1, lambda control: setattr(trainer, "train_dataset", ROWS)))
    with pytest.raises(BurnishError, match="cannot change during train"):
        trainer.train()


def test_a_config_with_a_required_field_gets_a_card(llama, tmp_path):
    @dataclass(kw_only=True)
    class Mine(SFTConfig):
        team: str

    SFTTrainer(llama, Mine(**tiny.settings(tmp_path), team="blue")).save_model()
    assert "| `team` | `blue` |" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_an_earlier_runs_merged_model_does_not_outlive_its_adapter(llama, tmp_path):
    make(llama, tmp_path, peft_config=LoraConfig(r=2), merge_adapter=True).save_model()
    assert (tmp_path / "merged" / "model.safetensors").exists()
    make(llama, tmp_path, peft_config=LoraConfig(r=2), overwrite_output_dir=True).save_model()
    assert not (tmp_path / "merged").exists()


def test_a_trainer_leaves_the_callers_generators_alone(llama, tmp_path):
    def draws_around(action):
        transformers.set_seed(7)
        action()
        return random.random(), np.random.random(), torch.rand(()).item()

    trainer = make(llama, tmp_path, max_steps=1)
    actions = (lambda: None, lambda: make(llama, tmp_path), trainer.evaluate, trainer.train)
    assert len(set(map(draws_around, actions))) == 1


@pytest.mark.parametrize("level", ["passive", "warning"])
def test_log_level_silences_the_notes(level, llama, tmp_path, capsys):
    make(llama, tmp_path, max_steps=1, log_level=level).train()
    assert ("burnish: Memory" in capsys.readouterr().err) == (level == "passive")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_init": list}, "does not support model_init"),
        ({"train_datset": ROWS}, "Did you mean 'train_dataset'"),
        ({"args": {}}, "must be a burnish.SFTConfig"),
        ({"args": SFTConfig(eval_strategy="epoch")}, "no eval_dataset"),
        ({"peft_config": LoraConfig(target_modules=["nothing"])}, "Cannot add the adapter"),
    ],
)
def test_bad_arguments(arguments, message, llama):
    with pytest.raises(BurnishError, match=message):
        SFTTrainer(llama, **arguments)


def test_rows_longer_than_the_models_positions_are_refused(tmp_path):
    with pytest.raises(BurnishError, match="64 positions"):
        make(tiny.model("gpt2", n_positions=64), tmp_path).train()
