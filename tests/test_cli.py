"""The `burnish` command: its flags, its errors, and a short run of every method."""

import json
import math
import os
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM

from burnish import SFTConfig
from burnish.cli import _TOOLS, main
from burnish.cli.parser import parse
from burnish.config.registry import METHODS
from burnish.config.script import ModelConfig

import tiny


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps({"text": "grüße 🙂"}, ensure_ascii=False) + "\n", encoding="utf-8")
    return str(path)


def parsed(*arguments):
    return parse("sft", "", [ModelConfig, SFTConfig], arguments)


def test_flags_in_trls_spelling():
    model, args = parsed(
        *["--use_peft", "--bf16", "false", "--max_length", "none", "--learning-rate=2e-4", "--report_to", "none"],
        *["--lora_target_modules", "q_proj", "v_proj", "--lr_scheduler_kwargs", '{"num_cycles": 2}'],
        *["--resume_from_checkpoint", "true", "--no_gradient_checkpointing", "--dataloader_pin_memory", "false"],
    )
    assert (model.use_peft, model.lora_target_modules) == (True, ["q_proj", "v_proj"])
    assert (args.bf16, args.max_length, args.learning_rate, args.report_to) == (False, None, 2e-4, [])
    assert args.lr_scheduler_kwargs == {"num_cycles": 2}
    assert args.resume_from_checkpoint is True and args.checkpoints_activations is False


def test_flags_override_the_yaml_file(tmp_path):
    (tmp_path / "run.yaml").write_text("learning_rate: 2e-5\nmax_steps: 7\nsave_strategy: no\n", encoding="utf-8")
    _, args = parsed("--max_steps", "3", "--config", str(tmp_path / "run.yaml"))
    assert (args.learning_rate, args.max_steps, args.save_strategy) == (2e-5, 3, "no")


def test_help_does_not_import_torch():
    commands = [[], *([name] for name in (*_TOOLS, *METHODS))]
    script = f"""
import contextlib, sys
from burnish.cli import main
for command in {commands}:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert "torch" not in sys.modules
"""
    assert "--learning_rate" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.slow
def test_a_run_in_an_ascii_locale_leaves_a_model(llama, data, tmp_path):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (tmp_path / "run.yaml").write_text("run_name: grüße\nmax_steps: 2\n", encoding="utf-8")
    flags = ["--model_name_or_path", llama, "--dataset_name", data, "--output_dir", "out", "--config", "run.yaml"]
    subprocess.run([sys.executable, "-m", "burnish", "sft", *flags], env=environment, cwd=tmp_path, check=True)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.vocab_size == tiny.VOCABULARY
    assert "grüße" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")


def test_an_adapter_with_evaluation(llama, data, tmp_path):
    flags = ["--model_name_or_path", llama, "--dataset_name", data, "--eval_dataset_name", data, "--use_peft"]
    assert main(["sft", *flags, "--output_dir", str(tmp_path), "--max_steps", "1"]) == 0
    assert (tmp_path / "adapter_model.safetensors").exists()
    assert "eval_loss" in json.loads((tmp_path / "metrics.jsonl").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_step", "3"], "Did you mean 'max_steps'"),
        (["--max_steps", "many"], "max_steps cannot be 'many'"),
        (["--dataset_name", "missing.jsonl"], "no such file"),
        (["--dataset_text_field", "body"], "rows.jsonl, line 1: it needs 'body'"),
        (["--model_name_or_path", "./missing"], "no such folder"),
        (["--config", "missing.yaml"], "Cannot read missing.yaml"),
        (["--eval_strategy", "epoch"], "has no split 'test'"),
        (["--lr_scheduler_type", "cosine", "--lr_scheduler_kwargs", '{"x": 1}'], "lr_scheduler_kwargs do not fit"),
    ],
)
def test_bad_input_gets_one_message(flags, message, llama, data, tmp_path, capsys):
    usual = ["--model_name_or_path", llama, "--dataset_name", data, "--output_dir", str(tmp_path / "out")]
    assert main(["sft", *usual, *flags]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_control_characters_do_not_reach_the_terminal(capsys):
    assert main(["sft", "--model_name_or_path", "m", "--dataset_name", "d", "--config", "\x1b[2J.yaml"]) == 2
    assert "\\x1b[2J" in capsys.readouterr().err


def test_env(capsys):
    assert main(["env"]) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for name in ("Platform", "torch", "Accelerator", "Memory", "Fast paths"))


@pytest.mark.slow
def test_the_demo_changes_the_answers(capsys):
    assert main(["demo"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert ["Over and out" in line for line in lines if line.startswith("  ")] == [False, True] * 3


def method_flags(command, llama, folder):
    (folder / "rows.json").write_text(json.dumps(tiny.preference_rows()), encoding="utf-8")
    flags = [command, "--model_name_or_path", llama, "--output_dir", str(folder / "out"), "--max_steps", "1"]
    if command in ("grpo", "async-grpo", "rloo", "online-dpo"):
        flags += ["--reward_funcs", "think_format_reward", "get_soft_overlong_punishment"]
        flags += ["--max_completion_length", "5"]
    if command == "distill":
        flags += ["--max_completion_length", "5", "--teacher_model_name_or_path", llama]
    return flags + ["--columns", "completion=chosen"] * (command == "sft")


@pytest.mark.parametrize("command", [name for name in METHODS if name != "sft"])
def test_each_command_leaves_a_model(command, llama, tmp_path):
    assert main([*method_flags(command, llama, tmp_path), "--dataset_name", str(tmp_path / "rows.json")]) == 0
    assert {"model.safetensors", "README.md", "metrics.jsonl"} <= {path.name for path in (tmp_path / "out").iterdir()}


ONLY_EVALUATE = ["--do_train", "false", "--do_eval"]


@pytest.mark.parametrize("command", METHODS)
def test_each_command_can_only_evaluate(command, llama, tmp_path, capsys):
    flags = [*method_flags(command, llama, tmp_path), "--eval_dataset_name", str(tmp_path / "rows.json")]
    assert main([*flags, *ONLY_EVALUATE]) == 0
    assert math.isfinite(json.loads(capsys.readouterr().out)["eval_loss"]) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("rows", [["--eval_fraction", "0.25"], ["--eval_strategy", "epoch"]], ids=["held out", "split"])
@pytest.mark.parametrize("model", [[], ["--use_peft"]], ids=["full", "lora"])
def test_evaluating_a_result_gives_the_runs_last_loss_and_changes_no_file(model, rows, llama, tmp_path, capsys):
    out, data = tmp_path / "out", tmp_path / "data"
    data.mkdir()
    for split, count in (("train", 8), ("test", 3)):
        (data / f"{split}.json").write_text(json.dumps(tiny.completion_rows(count)), encoding="utf-8")
    flags = ["sft", "--dataset_name", str(data), "--output_dir", str(out), "--bf16", "false", *rows]
    assert main([*flags, *model, "--model_name_or_path", llama, "--max_steps", "2", "--learning_rate", "0.01"]) == 0
    last_line = json.loads((out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()[-1])
    files = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert main([*flags, "--model_name_or_path", str(out), *ONLY_EVALUATE]) == 0
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(last_line["eval_loss"], abs=1e-5)
    assert files == {path: path.stat().st_mtime_ns for path in out.rglob("*")}


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("sft", ["--do_train", "false"], "nothing to do"),
        ("sft", ["--do_train", "later"], "do_train cannot be 'later'"),
        ("sft", ONLY_EVALUATE, "has no split 'test'"),
        ("sft", [*ONLY_EVALUATE, "--resume_from_checkpoint"], "give it as model_name_or_path"),
        ("sae", ONLY_EVALUATE, "burnish sae-eval"),
    ],
)
def test_nothing_trains_without_do_train(command, flags, message, llama, data, tmp_path, capsys):
    usual = ["--model_name_or_path", llama, "--dataset_name", data, "--output_dir", str(tmp_path / "out")]
    assert main([*command.split(), *usual, *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_tool_says_that_it_assumes_training(llama, data, capsys):
    flags = ["plan", "sft", "--model_name_or_path", llama, "--eval_dataset_name", data, *ONLY_EVALUATE]
    assert main([*flags, "--dataset_name", data]) == 0 and "as if it trained" in capsys.readouterr().err
    assert main(flags) == 2 and "--dataset_name is required" in capsys.readouterr().err


def test_do_eval_beside_training(llama, data, tmp_path, capsys):
    flags = ["sft", "--model_name_or_path", llama, "--dataset_name", data, "--max_steps", "1", "--output_dir"]
    assert main([*flags, str(tmp_path / "a"), "--do_eval"]) == 0
    assert "do_eval has no effect" in capsys.readouterr().err
    assert main([*flags, str(tmp_path / "b"), "--do_train", "--do_eval", "false", "--eval_dataset_name", data]) == 0
    assert "eval_loss" not in capsys.readouterr().err
