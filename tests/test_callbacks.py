"""Callbacks get transformers' events, and can change gradients and logs."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from test_parallel import pool
from test_subclassing import ROWS, SPLIT, Doubled, make
from transformers import AutoModelForCausalLM, GenerationConfig, TrainerCallback

from burnish import BEMACallback, BurnishError, LogCompletionsCallback, RichProgressCallback, SFTTrainer

import forks
import plain
import runs
import tiny

pytestmark = forks.same_server
two = pool(2)


class Recorder(TrainerCallback):
    """Notes every event with its step."""

    def __init__(self):
        self.events, self.arguments = [], {}
        for name in filter(lambda name: name.startswith("on_"), dir(TrainerCallback)):
            setattr(self, name, lambda args, state, control, name=name, **kwargs: self.note(name, state, kwargs))

    def note(self, name, state, kwargs):
        self.events.append(f"{name.removeprefix('on_')} {state.global_step}")
        self.arguments[name] = kwargs


@pytest.mark.parametrize("trainer_class", tiny.quick([SFTTrainer, Doubled], SFTTrainer))
def test_the_events_of_a_run(trainer_class, tmp_path):
    recorder, settings = Recorder(), SPLIT | {"eval_strategy": "epoch", "per_device_eval_batch_size": 5}
    trainer = make(trainer_class, tmp_path, settings=settings, eval_dataset=ROWS, callbacks=[recorder])
    trainer.train()
    assert ", ".join(recorder.events) == (
        "init_end 0, train_begin 0, epoch_begin 0, step_begin 0, substep_end 0, substep_end 0, substep_end 0, "
        "pre_optimizer_step 0, optimizer_step 0, step_end 1, log 1, epoch_end 1, "
        "prediction_step 1, prediction_step 1, log 1, evaluate 1, log 1, train_end 1"
    )
    given = recorder.arguments["on_step_end"]
    assert given["lr_scheduler"] is trainer.lr_scheduler and given["optimizer"] is trainer.optimizer
    assert len(given["train_dataloader"]) == 4 and len(recorder.arguments["on_evaluate"]["eval_dataloader"]) == 2
    assert trainer.callback_handler.on_evaluate(None, None, None, {"a": 1}) is trainer.control
    assert recorder.arguments["on_evaluate"]["metrics"] == {"a": 1}
    assert trainer.pop_callback(Recorder) is recorder and trainer.pop_callback(recorder) is None


@pytest.mark.parametrize(
    ("how", "bf16"), tiny.covering(["in place", "data", "assigned", "optimizer"], [False, True]), ids=str
)
def test_a_callback_reads_and_changes_the_clipped_gradient(how, bf16, tmp_path):
    norms = []

    class Doubles(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, optimizer, **kwargs):
            held = [weight for group in optimizer.param_groups for weight in group["params"]]
            norms.append(torch.cat([weight.grad.flatten().float() for weight in model.parameters()]).norm().item())
            for weight in held if how == "optimizer" else model.parameters():
                if how == "assigned":
                    weight.grad = 2 * weight.grad
                else:
                    (weight.grad.data if how == "data" else weight.grad).mul_(2)

    settings = {"bf16": bf16, "max_grad_norm": 0.1}
    _, before = plain.trained_gradients(make(SFTTrainer, tmp_path, ROWS[:2], settings=settings))
    _, after = plain.trained_gradients(make(SFTTrainer, tmp_path, ROWS[:2], settings=settings, callbacks=[Doubles]))
    assert norms == pytest.approx([0.1], rel=1e-3)
    torch.testing.assert_close(after, {name: 2 * before[name] for name in before}, rtol=2**-8 * bf16, atol=1e-9)


def check_doubled_gradient(folder, layout):
    class Doubles(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            for weight in model.parameters():
                weight.grad = 2 * weight.grad

    reference, trainer = plain.copy_of(tiny.model()), make(SFTTrainer, folder, settings=layout, callbacks=[Doubles])
    expected = plain.gradients(reference, 2 * plain.sft_loss(reference, ROWS))
    torch.testing.assert_close(plain.trained_gradients(trainer)[1], expected)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"fsdp": True}, {"tp_size": 2}], ids=str)
def test_a_callback_changes_a_sharded_gradient(layout, two, tmp_path):
    two.call(check_doubled_gradient, tmp_path, layout)


def test_what_a_callback_adds_reaches_the_logs_and_can_pick_the_best_model(tmp_path, capsys):
    class Adds(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logs["eval_mine" if "eval_loss" in logs else "mine"] = torch.tensor(-float(state.global_step))

    settings = {"max_steps": 2, "eval_strategy": "steps", "save_strategy": "best", "metric_for_best_model": "mine"}
    trainer = make(SFTTrainer, tmp_path, ROWS[:2], settings=settings, eval_dataset=ROWS[:1], callbacks=[Adds])
    trainer.train()
    assert tiny.logged(trainer, "mine") == [-1, -2, -2] and trainer.state.best_global_step == 1
    assert [line["eval_mine"] for line in runs.metrics(tmp_path)] == [-1, -2] and "mine -1" in capsys.readouterr().err


def test_the_history_ends_as_in_trl(tmp_path):
    settings = {"logging_steps": 10, "eval_strategy": "steps"}
    trainer = make(SFTTrainer, tmp_path, ROWS[:2], settings=settings, eval_dataset={"a": ROWS[:1], "b": ROWS[1:2]})
    trainer.train()
    step, first, second, summary = trainer.state.log_history
    assert "eval_a_loss" in first and "eval_b_loss" in second
    assert summary["entropy"] == step["entropy"] and "loss" not in summary


def check_completions(folder, layout):
    rows = [ROWS[3], {"prompt": tiny.chat("b"), "completion": tiny.chat("", "c")[1:]}, ROWS[0]]
    trainer = make(
        SFTTrainer, folder, ROWS[:2], settings={"max_steps": 2, "learning_rate": 0} | layout, eval_dataset=rows
    )
    config, tokenizer, expected = GenerationConfig(max_new_tokens=3), tiny.tokenizer(), []
    trainer.add_callback(callback := LogCompletionsCallback(trainer, config, num_prompts=2, freq=2))
    trainer.train()
    for prompt in (ROWS[3]["prompt"], "<start>user\nb<end>\n<start>assistant\n") * trainer.is_world_process_zero():
        ids = torch.tensor([tokenizer.encode(prompt)])
        completion = tiny.model().generate(ids, config, synced_gpus=False)[0, ids.shape[1] :]
        expected.append(("2", prompt, tokenizer.decode(completion, skip_special_tokens=True)))
    assert callback.table == expected
    return callback


def test_completions_are_logged(tmp_path, monkeypatch):
    callback, logged = check_completions(tmp_path, {}), []
    lines = (tmp_path / "completions" / "eval-step-000002.jsonl").read_text().splitlines()
    assert [json.loads(line)["completion"] for line in lines] == [row[2] for row in callback.table]
    trainer = callback.trainer
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(log=logged.append, Table=dict))
    trainer.args.report_to = "wandb"
    trainer.callback_handler.call_event("on_step_end")
    assert logged[0]["completions"]["data"] == list(map(list, callback.table)) and len(callback.table) == 4
    for rows, message in [(None, "needs a trainer whose eval_dataset"), ([{"text": "b"}], "row 1: .* finds no prompt")]:
        with pytest.raises(BurnishError, match=message):
            LogCompletionsCallback(SimpleNamespace(eval_dataset=rows))


def count_completions(folder, layout):
    return len(check_completions(folder, layout).table)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"fsdp": True}, {"tp_size": 2}], ids=str)
def test_completions_on_two_ranks(layout, two, tmp_path):
    assert two.call(count_completions, tmp_path, layout) == [2, 0]


def test_rich_progress_shows_metrics_as_text_and_ends_with_a_failed_run(tmp_path, capsys):
    class Adds(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logs["[red]note"] = "\x1b[2J"

    callbacks = [Adds, RichProgressCallback, runs.crash_after(2)]
    settings = {"max_steps": 2, "eval_strategy": "steps"}
    with pytest.raises(runs.Crash):
        make(SFTTrainer, tmp_path, ROWS[:1], settings=settings, eval_dataset=ROWS[:1], callbacks=callbacks).train()
    display = capsys.readouterr().err.partition("Training ")[2]
    assert "100%" in display and "eval_loss" in display and "[red]note \\x1b[2J" in display


def test_bema_follows_its_formula_and_resumes_exactly(tmp_path):
    def trainer(name, *callbacks):
        settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        bema = BEMACallback(update_freq=1, update_after=1, lag=2)
        return make(SFTTrainer, tmp_path / name, ROWS[:1], settings=settings, callbacks=[bema, *callbacks])

    def saved(name):
        return AutoModelForCausalLM.from_pretrained(tmp_path / name / "bema").lm_head.weight

    unbroken, seen = trainer("unbroken"), []
    for step in (1, 2, 3):
        unbroken.add_callback(tiny.At(step, lambda _: seen.append(unbroken.model.lm_head.weight.detach().clone())))
    unbroken.train()
    ema = seen[0].lerp(seen[1], 4**-0.5).lerp(seen[2], 5**-0.5)
    torch.testing.assert_close(saved("unbroken"), ema + 5**-0.2 * (seen[2] - seen[0]))
    assert torch.equal(unbroken.model.lm_head.weight, seen[2])
    with pytest.raises(runs.Crash):
        trainer("run", runs.crash_after(3)).train()
    trainer("run").train(resume_from_checkpoint=True)
    assert torch.equal(saved("run"), saved("unbroken"))
