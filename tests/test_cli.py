"""The `burnish` command: its flags, its errors, and a short run of every method."""

import json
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


@pytest.mark.parametrize("command", ["dpo", "kto", "orpo", "reward", "grpo", "rloo", "online-dpo", "distill"])
def test_each_command_leaves_a_model(command, llama, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(tiny.preference_rows()), encoding="utf-8")
    flags = ["--model_name_or_path", llama, "--dataset_name", str(tmp_path / "rows.json"), "--max_steps", "1"]
    if command in ("grpo", "rloo", "online-dpo"):
        flags += ["--reward_funcs", "think_format_reward", "get_soft_overlong_punishment"]
        flags += ["--max_completion_length", "5"]
    if command == "distill":
        flags += ["--max_completion_length", "5", "--teacher_model_name_or_path", llama]
    assert main([command, *flags, "--output_dir", str(tmp_path / "out")]) == 0
    assert {"model.safetensors", "README.md", "metrics.jsonl"} <= {path.name for path in (tmp_path / "out").iterdir()}
