"""The helpers of TRL's scripts: the parser, the model's arguments and dataset mixtures."""

import json
import os
import pickle
from dataclasses import asdict, dataclass, field, replace
from unittest.mock import mock_open, patch

import pytest
import torch
from transformers import HfArgumentParser

import burnish
from burnish import BurnishError, DatasetMixtureConfig, ModelConfig, ScriptArguments, SFTConfig, TrlParser
from burnish.cli import main
from burnish.config.registry import METHODS
from burnish.scripts.utils import DatasetConfig

USUAL = (ScriptArguments, SFTConfig, ModelConfig, DatasetMixtureConfig)


@dataclass
class Own:
    count: int
    label: str | None = "first"
    rate: float = 0.5


@pytest.fixture
def config(tmp_path):
    def config(text):
        (tmp_path / "run.yaml").write_text(text, encoding="utf-8")
        return ["--config", str(tmp_path / "run.yaml")]

    return config


@pytest.mark.parametrize("parser_class", [HfArgumentParser, TrlParser])
def test_a_command_line_of_trls(parser_class):
    flags = "--dataset_name rows --dtype bfloat16 --use_peft --lora_target_modules all-linear --lora_task_type SEQ_CLS"
    flags += " --dataloader_num_workers 4 --no_dataloader_pin_memory --use_liger_kernel --no_gradient_checkpointing"
    flags += " --dataset-num-proc 2 --do_eval --ignore_bias_buffers false --test_split_size 2"
    script, args, model, mixture = parser_class(USUAL).parse_args_into_dataclasses(flags.split())
    assert (script.dataset_name, script.ignore_bias_buffers, repr(mixture.test_split_size)) == ("rows", False, "2")
    assert (model.dtype, model.lora_target_modules, model.lora_task_type) == ("bfloat16", "all-linear", "SEQ_CLS")
    assert (args.dataloader_num_workers, args.dataloader_pin_memory, args.use_liger_kernel) == (4, False, True)
    assert args.do_eval and args == SFTConfig(gradient_checkpointing=False, dataset_num_proc=2)
    with pytest.raises(BurnishError, match="does not support ignore_data_skip"):
        parser_class(USUAL).parse_args_into_dataclasses(["--ignore_data_skip"])


def test_copies_keep_every_field_and_records_leave_out_those_that_do_nothing():
    args = SFTConfig(dtype="bfloat16", dataloader_num_workers=3)
    for other in (replace(args, seed=1), SFTConfig(**asdict(args)), pickle.loads(pickle.dumps(args))):
        assert (other.dtype, other.dataloader_num_workers) == ("bfloat16", 3)
    assert replace(args, dtype=torch.float16).dtype == "float16"
    assert "dtype" in args.to_dict() and "dataloader_num_workers" not in args.to_dict()


def test_a_recipe_with_a_scripts_own_fields(config, monkeypatch):
    monkeypatch.setenv("RECIPE", "")
    text = "env: {RECIPE: 1.10}\ncount: 2\nlabel: none\nrate: 1e-3\nlearning_rate: 1e-4\nsave_strategy: no\nseed: 1\n"
    text += "output_dir: 1.10\ndataloader_num_workers: 2\ndatasets:\n- {path: a, columns: [b]}\n"
    own, _, args, _, mixture = TrlParser((Own, *USUAL)).parse_args_and_config([*config(text), "--seed", "7"])
    assert own == Own(2, "none", 1e-3) and os.environ["RECIPE"] == "1.10" and args.dataloader_num_workers == 2
    assert args == SFTConfig("1.10", learning_rate=1e-4, seed=7, save_strategy="no")
    assert mixture.datasets == [DatasetConfig("a", columns=["b"])]


def test_what_no_field_takes_is_refused_reported_or_returned(config, caplog):
    flags = [*config("count: 1\nlabl: x\n"), "--rate", "2"]
    with pytest.raises(BurnishError, match=r"no setting 'labl'\. Did you mean 'label'"):
        TrlParser(Own).parse_args_and_config(flags)
    assert TrlParser(Own).parse_args_and_config(flags, fail_with_unknown_args=False) == (Own(1, rate=2),)
    assert "'labl', so it has no effect" in caplog.text
    assert TrlParser(Own).parse_args_and_config([*flags, "--more"], True)[1:] == (["--labl", "x", "--more"],)
    assert TrlParser(Own).parse_args_and_config([*flags, "--more"], True, True, True)[1:] == (
        ["--labl", "x"],
        ["--more"],
    )


def test_subparsers_take_the_files_defaults(config):
    parser = TrlParser()
    parser.add_subparsers(dest="command").add_parser("sft", dataclass_types=[Own, SFTConfig])
    (found,) = parser.parse_args_and_config(["sft", *config("count: 3\noutput_dir: 1.10\n"), "--label", "b"])
    assert (found.command, found.count, found.label, found.output_dir) == ("sft", 3, "b", "1.10")


def test_a_users_test_can_stand_in_for_the_file():
    with patch("builtins.open", mock_open(read_data="count: 4")):
        assert TrlParser(Own).parse_args_and_config(["--config=absent.yaml"]) == (Own(4),)
    with pytest.raises(BurnishError, match=r"Cannot read absent\.yaml"):
        TrlParser(Own).parse_args_and_config(["--config=absent.yaml"])


def test_a_scripts_field_keeps_a_name_that_burnish_also_has(config):
    @dataclass
    class Mine:
        batch_size: int = 1
        columns: str = ""

    mine, args = TrlParser((Mine, SFTConfig)).parse_args_and_config([*config("columns: a"), "--batch_size", "3"])
    assert mine == Mine(3, "a") and args == SFTConfig()

    @dataclass
    class Bad:
        config: str

    with pytest.raises(BurnishError, match="field named 'config'"):
        TrlParser(Bad)


def test_a_subclass_with_loose_types():
    @dataclass
    class Mine(SFTConfig):
        template: str = None
        extra: Own | None = None
        benchmarks: list[str] = field(default_factory=list)
        report_to: str = "tensorboard"
        loss_type: str = "mine"

        def __post_init__(self):
            super().__post_init__()
            self.workers = self.dataloader_num_workers

    (args,) = TrlParser(Mine).parse_args_and_config(["--benchmarks", "a", "b", "--dataloader_num_workers", "2"])
    assert (args.template, args.benchmarks, args.workers) == (None, ["a", "b"], 2)
    assert (args.report_to, args.loss_type) == (["tensorboard"], "mine")


def test_accelerates_logger_works_after_parsing(caplog):
    from accelerate.logging import get_logger

    TrlParser(SFTConfig).parse_args_and_config(["--use_cpu"])
    get_logger(__name__).warning("from the script")
    assert "from the script" in caplog.text


@pytest.mark.parametrize(
    ("given", "targets"),
    [("q_proj", {"q_proj"}), (["a", "b"], {"a", "b"}), (["all-linear"], "all-linear"), (".*j", ".*j")],
)
def test_the_peft_config(given, targets):
    config = burnish.get_peft_config(ModelConfig(use_peft=True, lora_r=4, lora_target_modules=given, use_dora=True))
    assert (config.r, config.target_modules, config.use_dora, config.task_type) == (4, targets, True, "CAUSAL_LM")


def test_the_quantization_config():
    assert burnish.get_quantization_config(ModelConfig()) is burnish.get_peft_config(ModelConfig()) is None
    assert burnish.get_quantization_config(ModelConfig(load_in_8bit=True)).load_in_8bit
    config = burnish.get_quantization_config(ModelConfig(load_in_4bit=True, dtype="bfloat16"))
    assert (config.bnb_4bit_quant_type, config.bnb_4bit_compute_dtype) == ("nf4", torch.bfloat16)
    with pytest.raises(BurnishError, match="Choose one"):
        ModelConfig(load_in_4bit=True, load_in_8bit=True)


@pytest.fixture
def mixture(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for name, count in (("a", 8), ("b", 2)):
        (tmp_path / name).mkdir()
        rows = [{"text": name, "number": number} for number in range(count)]
        (tmp_path / name / "train.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")

    def mixture(first, second, **fields):
        entries = [{"path": str(tmp_path / name)} | entry for name, entry in (("a", first), ("b", second))]
        return burnish.get_dataset(DatasetMixtureConfig(entries, **fields))

    return mixture


def test_mixtures(mixture):
    assert "".join(mixture({"fraction": 2}, {"fraction": 1})["train"]["text"]) == "aaaabb"
    assert "".join(mixture({"weight": 2}, {"weight": 1})["train"]["text"]) == "aaaaaaaabbbb"
    only_text = {"columns": ["text"]}
    assert list(mixture(only_text, only_text, streaming=True)["train"])[-3:] == [{"text": name} for name in "abb"]
    first, second = (mixture({}, {}, test_split_size=size) for size in (3, 0.3))
    assert len(first["train"]) == 7 and first["test"][:] == second["test"][:]


@pytest.mark.parametrize(
    ("first", "second", "fields", "message"),
    [
        ({"fraction": 1}, {}, {}, "every dataset"),
        ({"fraction": 1}, {"fraction": 1}, {"streaming": True}, "not supported with streaming"),
        ({"fracton": 1}, {}, {}, "fracton"),
        ({"split": "dev"}, {}, {}, "Cannot read the dataset"),
        ({"columns": ["body"]}, {}, {}, "has no column 'body'"),
        ({}, {}, {"test_split_size": 10}, "Cannot mix"),
    ],
)
def test_a_bad_mixture(first, second, fields, message, mixture):
    with pytest.raises(BurnishError, match=message):
        mixture(first, second, **fields)


def test_an_empty_dataset_cannot_have_a_share(mixture, monkeypatch):
    load = burnish.scripts.utils._load
    monkeypatch.setattr("burnish.scripts.utils._load", lambda *arguments: load(*arguments).select([]))
    with pytest.raises(BurnishError, match="has no rows"):
        mixture({"weight": 2}, {"weight": 1})


def test_trls_other_paths_lead_to_the_same_names():
    from burnish.trainer.grpo_config import GRPOConfig

    from burnish import scripts, trainer
    from burnish.experimental import distillation, kto, online_dpo, orpo
    from burnish.models import create_reference_model

    for module in (scripts, trainer, distillation, kto, online_dpo, orpo):
        assert module.__all__ and all(getattr(module, name) is getattr(burnish, name) for name in module.__all__)
    assert (GRPOConfig, create_reference_model) == (burnish.GRPOConfig, burnish.create_reference_model)


@pytest.mark.parametrize("command", [*METHODS, "distillation"])
def test_the_help_begins_with_the_flags_that_everyone_needs(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    groups = [text for text in capsys.readouterr().out.split("\n\n") if "\n  --" in text]
    assert groups[0].startswith("Start here:\n  --model_name_or_path") and "\n  --output_dir" in groups[0]
    assert groups[0].count("\n  --") <= 14 and max(group.count("\n  --") for group in groups) <= 35
