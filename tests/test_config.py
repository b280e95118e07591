"""The configs: their validation, and transformers' HfArgumentParser."""

from dataclasses import dataclass, field, fields

import pytest
from transformers import HfArgumentParser

import burnish
from burnish import BurnishError, DPOConfig, SAEConfig, SFTConfig
from burnish.config.sae import DiffConfig
from burnish.config.script import RewardArguments, ScriptArguments

CONFIGS = [getattr(burnish, name) for name in burnish.__all__ if name.endswith("Config")]


@dataclass
class MyConfig(SFTConfig):
    notes: str = field(kw_only=True)
    margin: float = 0.5
    max_length: int | None = 64


def hf_parse(config_class, *flags):
    return HfArgumentParser(config_class).parse_args_into_dataclasses(list(flags), look_for_args_file=False)[0]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"learning_rate": -1}, "learning_rate cannot be -1"),
        ({"learning_rate": float("nan")}, "finite"),
        ({"batch_size": 0}, "batch_size cannot be 0"),
        ({"bf16": True, "fp16": True}, "Choose one"),
        ({"ignore_data_skip": True}, "does not support ignore_data_skip"),
        ({"packing": True, "max_length": None}, "max_length cannot be none"),
        ({"log_level": "loud"}, "log_level cannot be 'loud'"),
    ],
)
def test_bad_fields(values, message):
    with pytest.raises(BurnishError, match=message):
        SFTConfig(**values)


@pytest.mark.parametrize("config_class", [SFTConfig, SAEConfig])
def test_fields_that_were_once_ignored_accept_what_transformers_accepts(config_class):
    values = {"log_level": "detail", "per_device_eval_batch_size": 0, "remove_unused_columns": None}
    assert config_class(**values).log_level == "debug"
    assert {*values, "tune_cpu_allocator", "encoding"} <= config_class.resume_safe_fields


@pytest.mark.parametrize("config_class", [*CONFIGS, DiffConfig, ScriptArguments, RewardArguments])
def test_hf_argument_parser_gives_the_defaults_and_keeps_the_types(config_class):
    types = [field.type for field in fields(config_class)]
    assert hf_parse(config_class) == HfArgumentParser(config_class).parse_dict({})[0] == config_class()
    assert [field.type for field in fields(config_class)] == types
    assert "--help" in HfArgumentParser(config_class).format_help()


@pytest.mark.parametrize(
    ("config_class", "flags", "values"),
    [
        (SFTConfig, ["--fsdp", "--bf16", "--packing"], {"fsdp": True, "bf16": True, "packing": True}),
        (SFTConfig, ["--fsdp", "hybrid_shard auto_wrap", "--bf16", "false"], {"fsdp": "hybrid_shard", "bf16": False}),
        (SFTConfig, ["--report_to", "wandb", "trackio"], {"report_to": ["wandb", "trackio"]}),
        (SFTConfig, ["--report_to", "none", "--max_length", "none"], {"max_length": None}),
        (SFTConfig, ["--resume_from_checkpoint", "true"], {"resume_from_checkpoint": True}),
        (SFTConfig, ["--resume_from_checkpoint", "out/checkpoint-2"], {"resume_from_checkpoint": "out/checkpoint-2"}),
        (SFTConfig, ["--gradient_checkpointing"], {"gradient_checkpointing": True}),
        (SFTConfig, ["--gradient-checkpointing", "selective"], {"gradient_checkpointing": "selective"}),
        (SFTConfig, ["--model_init_kwargs", '{"revision": "v1"}'], {"model_init_kwargs": {"revision": "v1"}}),
        (SFTConfig, ["--memory_budget", "4GB", "--loss_type", "dft"], {"memory_budget": 4e9, "loss_type": "dft"}),
        (SFTConfig, ["--no_remove_unused_columns"], {"remove_unused_columns": False}),
        (DPOConfig, ["--loss_type", "ipo", "sft", "--beta", "0.5"], {"loss_type": ["ipo", "sft"], "beta": 0.5}),
        (SAEConfig, ["--k", "4", "8", "--hook_name", "a", "b"], {"k": [4, 8], "hook_name": ["a", "b"]}),
        (MyConfig, ["--notes", "x", "--margin", "2", "--fsdp"], {"notes": "x", "margin": 2.0, "fsdp": True}),
    ],
)
def test_hf_argument_parser_reads_flags(config_class, flags, values):
    assert hf_parse(config_class, *flags) == config_class(**values)


def test_hf_argument_parser_reads_yaml_and_leaves_validation_intact(tmp_path):
    (tmp_path / "run.yaml").write_text("notes: x\nlearning_rate: 1e-4\nsave_strategy: no\nfsdp: true", encoding="utf-8")
    (args,) = HfArgumentParser(MyConfig).parse_yaml_file(tmp_path / "run.yaml")
    assert args == MyConfig(notes="x", learning_rate=1e-4, save_strategy="no", fsdp=True)
    args.batch_size = None
    with pytest.raises(BurnishError, match="batch_size cannot be '0'"):
        hf_parse(MyConfig, "--notes", "x", "--batch_size", "0")
