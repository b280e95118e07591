import errno
import os
import shutil
import signal

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainerState

from burnish import BurnishError
from burnish.training import checkpoint, checkpoint_writer

import forks
import runs
import tiny
from runs import Crash, crash_after, make, metrics, weights


def finished(name, folder, resume=None, **changes):
    trainer = make(name, folder, **changes)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def crashed(name, folder, step, **changes):
    with pytest.raises(Crash):
        make(name, folder, callbacks=[crash_after(step)], **changes).train(resume_from_checkpoint=True)


def assert_same_bits(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0, equal_nan=True)
    assert metrics(first.args.output_dir) == metrics(second.args.output_dir)


def saved_steps(folder):
    return [int(path.name.split("-")[1]) for path in checkpoint.list_checkpoints(folder)]


# These differ from a quick run only in what test_formats.py resumes too.
RESUMED_ELSEWHERE = {"sft with sgd", "sft of experts", "orpo", "reward", "rloo", "gated saes"}
RESUMED_ELSEWHERE |= {"rloo with a synced reference", "grpo with adaptive entropy"}  # DPO's quick run has such state.


@pytest.mark.parametrize("name", tiny.quick(runs.RUNS, *runs.RUNS.keys() - RESUMED_ELSEWHERE))
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(name, tmp_path):
    """It resumes at the end of the first epoch, then inside the second, with logs and evaluations between saves."""
    settings = {"logging_steps": 3, "eval_strategy": "steps", "eval_steps": 5}
    unbroken = finished(name, tmp_path / "unbroken", **settings)
    for step in (6, 7):
        crashed(name, tmp_path / "broken", step, **settings)
    assert_same_bits(finished(name, tmp_path / "broken", True, **settings), unbroken)


def test_transformers_reads_a_checkpoints_state(tmp_path):
    trainer = finished("sft", tmp_path, max_steps=2)
    state = TrainerState.load_from_json(tmp_path / "checkpoint-2" / "trainer_state.json")
    assert state.global_step == 2 and state.log_history == trainer.state.log_history[:2]


def test_a_save_inside_a_round_waits_for_its_end(tmp_path):
    finished("grpo", tmp_path, save_steps=3)
    assert saved_steps(tmp_path) == [4, 6, 8]


@pytest.mark.parametrize("name", ["sft", "topk saes"])
def test_a_run_can_be_extended(name, tmp_path, capsys):
    flat = {"lr_scheduler_type": "constant_with_warmup"}
    finished(name, tmp_path / "short", max_steps=3, **flat)
    extended, unbroken = finished(name, tmp_path / "short", True, **flat), finished(name, tmp_path / "long", **flat)
    torch.testing.assert_close(weights(extended), weights(unbroken), atol=0, rtol=0)
    assert "max_steps was 3; from here on it is 8" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_stream_of_pairs_can_be_extended_past_its_window(name, tmp_path, monkeypatch):
    def run(folder, max_steps):
        monkeypatch.setattr("burnish.data.streams.WINDOW", 4)
        settings = {"max_steps": max_steps, "lr_scheduler_type": "constant_with_warmup"}
        trainer = make(name, tmp_path / folder, tiny.preference_rows(16), **settings)
        trainer.train_dataset = iter(trainer.train_dataset)
        trainer.train(resume_from_checkpoint=True)
        return trainer

    _, extended = run("extended", 2), run("extended", 6)
    torch.testing.assert_close(weights(extended), weights(run("unbroken", 6)), atol=0, rtol=0, equal_nan=True)


def test_a_checkpoint_can_be_resumed_into_another_folder(tmp_path):
    unbroken = finished("sft", tmp_path / "first")
    assert_same_bits(finished("sft", tmp_path / "second", tmp_path / "first" / "checkpoint-2"), unbroken)


def test_going_on_from_an_earlier_checkpoint_sets_the_later_ones_aside(tmp_path):
    finished("sft", tmp_path)
    with pytest.raises(Crash):
        finished("sft", tmp_path, tmp_path / "checkpoint-2", callbacks=[crash_after(5)], learning_rate=1e-4)
    assert saved_steps(tmp_path) == [2, 4] and len(list(tmp_path.glob("*superseded*"))) == 3


def test_a_run_does_not_overwrite_the_checkpoint_that_is_its_model(tmp_path):
    trainer = finished("sft", tmp_path, overwrite_output_dir=True)
    with pytest.raises(BurnishError, match="would remove the model"):
        type(trainer)(tmp_path / "checkpoint-8", trainer.args, train_dataset=trainer.train_dataset).train()


def test_a_changed_adapter_scale_is_refused(tmp_path):
    crashed("sft with lora", tmp_path, 3)
    with pytest.raises(BurnishError, match=r"lora_dropout: was 0\.1, is 0\.2"):
        finished("sft with lora", tmp_path, True, dropout=0.2)


def test_a_failed_evaluation_does_not_lose_the_training(tmp_path):
    with pytest.raises(BurnishError, match="Did you mean 'eval_loss'"):
        finished("sft", tmp_path, eval_strategy="epoch", save_steps=99, metric_for_best_model="los")
    assert saved_steps(tmp_path) == [4]


def test_a_run_goes_on_without_its_best_checkpoint(tmp_path, capsys):
    worst = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 2}
    crashed("sft", tmp_path, 5, **worst)
    shutil.rmtree(tmp_path / "checkpoint-2")
    assert finished("sft", tmp_path, True, **worst).state.best_global_step == 6
    assert "checkpoint-2 is gone" in capsys.readouterr().err


def test_a_checkpoints_model_opens_and_nothing_is_pickled(tmp_path):
    full, adapter = finished("sft in bf16", tmp_path / "full"), finished("sft with lora", tmp_path / "adapter")
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "full" / "checkpoint-8")
    torch.testing.assert_close(opened.state_dict(), full.model.state_dict(), atol=0, rtol=0)
    opened = PeftModel.from_pretrained(tiny.model(), tmp_path / "adapter" / "checkpoint-8")
    torch.testing.assert_close(opened.state_dict(), adapter.model.state_dict(), atol=0, rtol=0)
    assert {path.suffix for path in tmp_path.glob("*/checkpoint-8/**/*.*")} == {".json", ".safetensors", ".jinja"}
    for folder in ("full", "adapter"):  # the weights are stored once
        places = checkpoint.Checkpoint.open(tmp_path / folder / "checkpoint-8").record["tensors"]
        assert all(
            place["file"].startswith("training/") != name.startswith("weight/") for name, place in places.items()
        )


DAMAGES = {
    "no record": lambda folder: (folder / "checkpoint.json").unlink(),
    "no state": lambda folder: shutil.rmtree(folder / "training"),
    "short model": lambda folder: os.truncate(folder / "model.safetensors", 5000),
    "short record": lambda folder: os.truncate(folder / "checkpoint.json", 50),
    "changed record": lambda folder: (file := folder / "checkpoint.json").write_bytes(
        file.read_bytes().replace(b'"step": 6', b'"step": 7')
    ),
    "changed bit": lambda folder: (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-1] + b"\x01"),
}


def test_the_last_whole_checkpoint_is_used(tmp_path, capsys):
    unbroken = finished("sft", tmp_path / "unbroken")
    crashed("sft", tmp_path / "crashed", 7)
    for name, damage in DAMAGES.items():
        folder = shutil.copytree(tmp_path / "crashed", tmp_path / name)
        damage(folder / "checkpoint-6")
        with pytest.raises(BurnishError, match="checkpoint-6 is not a complete checkpoint"):
            finished("sft", folder, folder / "checkpoint-6")
        assert_same_bits(finished("sft", folder, True), unbroken)
        said = capsys.readouterr().err
        assert "checkpoint-6 is not a complete checkpoint" in said and "checkpoint-4, after step 4" in said


def test_with_no_whole_checkpoint_nothing_is_overwritten(tmp_path):
    crashed("sft", tmp_path, 3)
    DAMAGES["short model"](tmp_path / "checkpoint-2")
    with pytest.raises(BurnishError, match=r"No checkpoint in .* is complete"):
        finished("sft", tmp_path, True)
    with pytest.raises(BurnishError, match="holds the checkpoints of an earlier run"):
        finished("sft", tmp_path)


def test_a_later_format_is_refused(tmp_path):
    crashed("sft", tmp_path, 3)
    (tmp_path / "checkpoint-2" / "checkpoint.json").write_text('{"format": 3}', encoding="utf-8")
    with pytest.raises(BurnishError, match="has format 3"):
        finished("sft", tmp_path, True)


def test_a_changed_learning_rate_is_applied_and_announced(tmp_path, capsys):
    crashed("sft", tmp_path, 5)
    assert tiny.logged(finished("sft", tmp_path, True, learning_rate=6e-3), "learning_rate")[3:5] == pytest.approx(
        [2.5e-3, 4e-3]
    )
    assert "learning_rate was 0.003; from here on it is 0.006" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("saved", "name", "changes", "message"),
    [
        ("sft", "sft", {"batch_size": 4}, "batch size: was 2 rows for 1 step, is 4 rows"),
        ("sft", "sft", {"rows": tiny.completion_rows()[::-1]}, "data: was 8 rows with the digest"),
        ("sft", "sft", {"max_length": 50}, "max_length: was 1024, is 50"),
        ("sft", "sft with lora", {}, "frozen weights"),
        ("sft", "sft of experts", {}, "another model"),
        ("sft", "dpo", {}, "method: was SFT, is DPO"),
        ("topk saes", "jumprelu saes", {}, "architecture: was topk, is jumprelu"),
    ],
)
def test_another_run_is_refused_with_the_difference(saved, name, changes, message, tmp_path):
    crashed(saved, tmp_path, 3)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    with pytest.raises(BurnishError, match=message):
        finished(name, tmp_path, True, **changes)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}


def test_a_run_that_lost_its_reference_is_refused(tmp_path):
    crashed("grpo", tmp_path, 5)
    trainer = make("grpo", tmp_path)
    moved = type(trainer)(str(tmp_path / "checkpoint-4"), runs.noisy_reward, trainer.args, trainer.train_dataset)
    with pytest.raises(BurnishError, match="reference: was"):
        moved.train(resume_from_checkpoint=True)


def test_precision_and_memory_options_may_change(tmp_path, capsys):
    crashed("reward", tmp_path / "moved", 5)
    changes = {"bf16": True, "micro_batch_tokens": 1, "activation_checkpointing": True}
    changes |= {"batch_size": None, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    moved, unbroken = finished("reward", tmp_path / "moved", True, **changes), finished("reward", tmp_path / "unbroken")
    assert tiny.logged(moved) == pytest.approx(tiny.logged(unbroken), abs=0.03)
    assert "not bit for bit: precision float32 to bfloat16, micro-batch tokens" in capsys.readouterr().err


def test_saves_by_epoch_by_time_and_within_a_limit(tmp_path):
    finished("sft", tmp_path / "epoch", save_strategy="epoch")
    finished("sft", tmp_path / "time", save_strategy="no", save_minutes=1e-9, save_total_limit=3)
    assert (saved_steps(tmp_path / "epoch"), saved_steps(tmp_path / "time")) == ([4, 8], [6, 7, 8])


@pytest.mark.parametrize("name", ["sft", "topk saes"])
def test_the_best_model_is_kept_and_loaded_across_a_resume(name, tmp_path):
    worst = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "save_total_limit": 1}
    crashed(name, tmp_path, 7, eval_steps=2, **worst)
    trainer = finished(name, tmp_path, True, eval_steps=2, **worst)
    losses = tiny.logged(trainer, "eval_loss")
    assert saved_steps(tmp_path) == [2, 8] and trainer.evaluate()["eval_loss"] == max(losses) > losses[-1]


@pytest.mark.parametrize("name", ["sft", "topk saes"])
def test_other_evaluation_rows_start_the_search_for_the_best_model_again(name, tmp_path, capsys):
    worst = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 2}
    crashed(name, tmp_path, 5, **worst)
    trainer = make(name, tmp_path, **worst)
    trainer.eval_dataset = trainer.train_dataset[4:]
    trainer.train(resume_from_checkpoint=True)
    assert trainer.state.best_global_step > 4 and "evaluation examples have changed" in capsys.readouterr().err


def test_early_stopping_keeps_its_count(tmp_path):
    flat = {"eval_strategy": "steps", "metric_for_best_model": "loss", "learning_rate": 0}
    with pytest.raises(Crash):
        make("sft", tmp_path, callbacks=[EarlyStoppingCallback(5), crash_after(5)], **flat).train()
    assert finished("sft", tmp_path, True, callbacks=[EarlyStoppingCallback(5)], **flat).state.global_step == 6


@pytest.mark.parametrize(
    ("name", "leaving"), [("SIGTERM", SystemExit), ("SIGUSR1", SystemExit), ("SIGINT", KeyboardInterrupt)]
)
def test_a_signal_finishes_the_round_saves_and_leaves(name, leaving, tmp_path):
    number, handler = getattr(signal, name), signal.getsignal(getattr(signal, name))
    with pytest.raises(leaving):
        finished(
            "grpo", tmp_path / "stopped", callbacks=[tiny.At(3, lambda _: signal.raise_signal(number))], save_steps=99
        )
    assert saved_steps(tmp_path / "stopped") == [4] and signal.getsignal(number) == handler
    assert_same_bits(finished("grpo", tmp_path / "stopped", True), finished("grpo", tmp_path / "unbroken"))


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    twice = tiny.At(3, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        finished("sft", tmp_path, callbacks=[twice])
    assert saved_steps(tmp_path) == [2]


def test_a_full_disk_leaves_earlier_checkpoints_whole(tmp_path, monkeypatch):
    def full(tensors, path):
        path.write_bytes(b"part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill = tiny.At(3, lambda _: monkeypatch.setattr(checkpoint_writer, "save_file", full))
    with pytest.raises(BurnishError, match=r"checkpoint-4: No space left on device\. Earlier checkpoints are intact"):
        finished("sft", tmp_path, callbacks=[fill], save_total_limit=1)
    assert checkpoint.open_last_checkpoint(tmp_path).record["step"] == 2 and not list(tmp_path.glob(".*partial"))


def test_two_runs_cannot_write_to_one_folder(tmp_path):
    def intrude(control):
        with pytest.raises(BurnishError, match="Another run is writing"):
            finished("sft", tmp_path, True)

    assert finished("sft", tmp_path, callbacks=[tiny.At(3, intrude)]).state.global_step == runs.STEPS


MOVED = ["dpo with lora", "grpo", "topk saes", "sft", "kto", "reward", "distillation", "jumprelu saes", "gated saes"]


@forks.same_server
@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot register a device from Python",
)
@pytest.mark.parametrize("names", tiny.quick([MOVED[:3], MOVED[3:]], MOVED[:3]), ids=" ".join)
def test_a_run_moves_from_a_second_device_to_the_cpu_and_back(names, tmp_path):
    forks.run("second_device", "move_runs", tmp_path, names)
