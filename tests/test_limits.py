"""Settings as YAML files spell them, and the quick refusal of sizes, paths and streams that are past a limit."""

import io
import itertools
import os
import re
import sys

import pytest
import torch

import burnish
from burnish import BurnishError, SFTConfig
from burnish.cli import main
from burnish.cli.parser import parse
from burnish.config.script import DatasetArguments, ModelConfig
from burnish.data.loading import load_examples
from burnish.data.sft import SFTPreprocessor
from burnish.data.splits import Split

import tiny
from tokenized import TOKENIZER, loaded, texts

LONG = "a" * 300


def from_flags(*flags):
    return parse("sft", "", [ModelConfig, DatasetArguments, SFTConfig], flags)


@pytest.fixture
def from_yaml(tmp_path):
    def from_yaml(content):
        (tmp_path / "run.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return from_flags("--config", str(tmp_path / "run.yaml"))

    return from_yaml


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *[("output_dir", text, text) for text in ("1.10", "2024-03-01", "007", "1e3", "12:30", "no", "1_000", "none")],
        ("output_dir", "~/tuned", "/home/me/tuned"),
        ("dataset_name", "~/a.jsonl", ["/home/me/a.jsonl"]),
        ("dataset_name", "2024.10", ["2024.10"]),
        ("model_revision", "1234e56", "1234e56"),
        ("run_name", "None", None),
        ("max_length", "none", None),
        ("max_length", "None", None),
        ("max_steps", "1e3", 1000),
        ("max_length", "2.048e3", 2048),
        ("seed", "010", 10),
        ("learning_rate", "2e-5", 2e-5),
        ("save_strategy", "no", "no"),
        ("packing", "yes", True),
        ("report-to", "none", []),
        ("resume_from_checkpoint", "true", True),
        ("resume_from_checkpoint", "1.10", "1.10"),
        ("lr_scheduler_kwargs", '{"min_lr": 1e-6, "name": "1e-6"}', {"min_lr": 1e-6, "name": "1e-6"}),
        ("neftune_noise_alpha", "none", None),
    ],
)
def test_a_yaml_value_means_what_it_does_as_a_flag(name, text, value, from_yaml, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    configs, field = from_yaml(f"{name}: {text}\n"), name.replace("-", "_")
    assert configs == from_flags(f"--{name}={text}")
    assert [getattr(config, field) for config in configs if field in config.names()] == [value]


def test_yaml_keeps_its_own_forms(from_yaml, monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", {})
    _, script, args = from_yaml(
        "max_steps: 5\nmax_steps: &steps 0x10\nsave_steps: *steps\nrun_name: ~\nresume_from_checkpoint: yes\n"
        "datasets:\n- &first {path: 1.10, split: 2024-03-01, weight: 1e2}\n- {<<: *first, path: b}\n"
        "env: {VERSION: 1.10, IS_ON: true}\nmodel_init_kwargs: {revision: 2024-03-01}\n"
    )
    assert (args.max_steps, args.save_steps, args.run_name, args.resume_from_checkpoint) == (16, 16, None, True)
    entries = [(entry.path, entry.split, entry.weight) for entry in script.datasets]
    assert entries == [("1.10", "2024-03-01", 100), ("b", "2024-03-01", 100)]
    assert os.environ == {"VERSION": "1.10", "IS_ON": "True"} and args.model_init_kwargs == {"revision": "2024-03-01"}
    assert "max_steps is set on lines 1 and 2" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_yaml_file_from_windows(encoding, from_yaml):
    *_, args = from_yaml("# Für später\r\nrun_name: café\r\noutput_dir: C:\\new\\tuned\r\n".encode(encoding))
    assert (args.run_name, args.output_dir) == ("café", "C:\\new\\tuned")


def bomb(first, form):
    levels = (f"  k{level}: &a{level} " + form.format(", ".join([f"*a{level - 1}"] * 9)) for level in range(1, 12))
    return f"model_init_kwargs:\n  k0: &a0 {first}\n" + "\n".join(levels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bomb("[a rather long text, and another one]", "[{}]"), "aliases expand to more than 1 MB"),
        (bomb("{a rather long name: and its text}", "{{<<: [{}]}}"), "aliases expand to more than 1 MB"),
        ("model_init_kwargs: &a {self: *a}", "the limit is 100 levels"),
        ("run_name: " + "[" * 101 + "]" * 101, "the limit is 100 levels"),
        ("#" * 1_000_001, "larger than 1 MB"),
        ('output_dir: "C:\\new\\tuned"', "line 1: .*Windows path in single quotes"),
        ('output_dir: "C:\\Users\\me"', "line 1: .*Windows path in single quotes"),
        ("env: {A=B: c}", "env cannot set 'A=B'"),
        ("run_name: !!python/name:os.system", "not valid YAML"),
        ("max_steps: 1:30", "max_steps cannot be '1:30'"),
    ],
    ids=range(10),
)
def test_a_bad_yaml_file_is_refused_by_name(content, message, from_yaml):
    with pytest.raises(BurnishError, match=message):
        from_yaml(content)


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [
        ("sft", "lora_r", "1e12"),
        ("sft", "num_processes", "1000000"),
        ("sft", "num_train_epochs", "1e308"),
        ("sft", "max_steps", "9" * 400),
        ("sft", "ddp_timeout", "1e30"),
        ("sft", "lr_scheduler_kwargs", "[" * 5000),
        ("sft", "model_init_kwargs", '{"a":' * 101 + "1" + "}" * 101),
        ("grpo", "num_generations_eval", "1e12"),
        ("grpo", "dynamic_sampling_attempts", "1e12"),
        ("grpo", "vllm_server_timeout", "1e308"),
        ("sae", "d_sae", "1e12"),
        ("sae", "dead_after_tokens", "1e30"),
        ("sae", "n_batches_in_buffer", "1e12"),
        *[("sft", name, LONG) for name in ("output_dir", "model_name_or_path", "dataset_name", "config")],
        ("sft", "resume_from_checkpoint", LONG),
        ("sft", "chat_template_path", "a/" * 3000),
        ("sft", "output_dir", "a\0b"),
        ("sae-eval", "sae", LONG),
        ("report", "output", LONG),
    ],
    ids=lambda value: value[:20],
)
def test_a_setting_past_its_limit_is_refused_by_name(command, name, value, capsys):
    assert main([command, f"--{name}", value]) == 2
    said = capsys.readouterr().err
    assert f"{name} cannot be" in said and len(said) < 300 and re.search("at most|limit|too long|zero byte", said)


def test_the_usual_ways_to_say_no_limit_are_accepted():
    args = SFTConfig(max_steps=sys.maxsize, save_steps=sys.maxsize, max_length=int(1e30), max_grad_norm=1e30)
    assert (args.max_steps, args.max_length) == (sys.maxsize, int(1e30))


@pytest.mark.parametrize(
    "call",
    [
        lambda: loaded(LONG),
        lambda: loaded([f"{LONG}.jsonl", "b.jsonl"]),
        lambda: burnish.report(LONG),
        lambda: burnish.SAE.from_pretrained(LONG),
        lambda: burnish.diff("a", "b", "c.txt", LONG),
    ],
)
def test_a_long_path_in_python_is_refused(call):
    with pytest.raises(BurnishError, match="too long: a name may have 255 bytes"):
        call()


def test_an_error_lists_only_some_columns_of_a_wide_table():
    with pytest.raises(BurnishError, match="'c19' and 480 more"):
        loaded([{f"c{index}": "a" for index in range(500)}])


def test_an_empty_name_does_not_mean_the_working_directory():
    with pytest.raises(BurnishError, match="The name of rows is empty"):
        loaded("")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"d_sae": 200_000}, "d_sae=200,000 needs at least .* Lower d_sae"),
        ({"expansion_factor": 25_000}, "d_sae=200,000 needs at least .* Lower expansion_factor"),
        ({"d_sae": 20_000, "architecture": "gated", "train_batch_size_tokens": 900}, "or train_batch_size_tokens"),
    ],
)
def test_an_sae_that_cannot_fit_is_refused_before_it_is_built(fields, message, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.utils.hardware.total_memory", lambda device: 10**8)
    monkeypatch.delattr("burnish.sae.training_sae.TrainingSAE.__init__")
    args = burnish.SAEConfig(**tiny.settings(tmp_path, **{"train_batch_size_tokens": 8} | fields))
    with pytest.raises(BurnishError, match=message):
        burnish.SAETrainer(args=args, activations=torch.ones(1000, 8))


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "part{1}.txt", tmp_path / "[red]\x1b[2J.txt"]
    for path in paths:
        path.write_text("a\nb\n", encoding="utf-8")
    return list(map(str, paths))


@pytest.mark.parametrize("weights", [(1, 1e-320), (1, 1e-9), (1e308, 1e-308)])
def test_weights_that_repeat_rows_without_end_are_refused(weights, files):
    with pytest.raises(BurnishError, match=r"dataset_weights .* more than 10,000,000"):
        loaded(dict(zip(files, weights, strict=True)))


def test_the_progress_bar_shows_names_as_text(files, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert len(loaded(files).items) == 4
    bars = [part for part in re.split("[\r\n]", terminal.getvalue()) if "burnish:" not in part]
    assert all(name in "".join(bars) for name in ("part{1}.txt", r"[red]\x1b[2J.txt"))
    assert "\x1b[2J" not in terminal.getvalue()


@pytest.mark.parametrize("num_good", [0, 3])
@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [
        ({"prompt": "a long prompt", "completion": "a"}, {"max_length": 4}, r"[\d,]+ dropped"),
        ({"txet": "a"}, {"skip_bad_rows": True}, "Did you mean 'txet'"),
    ],
)
def test_an_endless_stream_of_unusable_rows_is_refused(row, fields, message, num_good, monkeypatch):
    monkeypatch.setattr("burnish.data.streams._MAX_UNUSABLE_ROWS", 300)
    with pytest.raises(BurnishError, match=f"300 unusable rows one after another.*{message}"):
        loaded(itertools.chain([{"text": "a"}] * num_good, itertools.repeat(row)), max_steps=5, **fields)


def test_an_endless_stream_of_long_rows_is_refused_sooner(monkeypatch):
    monkeypatch.setattr("burnish.data.streams._MAX_UNUSABLE_CHARS", 10_000)
    long_row, fields = {"prompt": "b" * 100, "completion": "a"}, {"max_length": 4, "max_steps": 1}
    with pytest.raises(BurnishError, match="10,000 characters of unusable rows"):
        loaded(itertools.repeat(long_row), **fields)
    assert texts(loaded(iter([{"text": "a"}, *[long_row] * 600, {"text": "b"}]), **fields).items) == ["a", "b"]


def test_a_stream_with_enough_usable_rows_is_not_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.data.streams._MAX_UNUSABLE_ROWS", 300)
    good, fields = {"text": "a"}, {"max_steps": 1, "batch_size": 4, "skip_bad_rows": True}
    assert texts(loaded(itertools.chain([good] * 4, itertools.repeat({})), **fields).items) == ["a"] * 4
    assert texts(loaded(iter(([{}] * 299 + [good]) * 4), **fields).items) == ["a"] * 4
    (tmp_path / "a.jsonl").write_text("{}\n" * 1000 + '{"text": "a"}', encoding="utf-8")
    assert texts(loaded(Split(str(tmp_path / "a.jsonl"), streaming=True), **fields).items) == ["a"]


def test_a_stream_that_would_be_read_for_ever_is_refused(monkeypatch):
    with pytest.raises(BurnishError, match="lower max_steps"):
        loaded(itertools.repeat({"text": "a"}), max_steps=10**12)
    monkeypatch.setattr("burnish.data.loading._MAX_EVAL_STREAM_CHARS", 10**6)
    with pytest.raises(BurnishError, match="eval_dataset is a stream of more than 1,000,000 characters"):
        preprocessor = SFTPreprocessor(TOKENIZER, SFTConfig())
        load_examples(itertools.repeat({"text": "a" * 240_000}), "eval_dataset", preprocessor, False)


def test_an_endless_iterable_with_a_length_is_refused(monkeypatch):
    class Cycle:
        def __len__(self):
            return 5

        def __iter__(self):
            return itertools.repeat({"text": "a"})

    monkeypatch.setattr("burnish.data.loading.MAX_EVAL_STREAM_ROWS", 100)
    with pytest.raises(BurnishError, match="goes on past its length of 5"):
        loaded(Cycle())
