"""What `accelerate launch`, `--accelerate_config` and a DeepSpeed config turn into."""

import json
import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from burnish import BurnishError, SFTConfig, SFTTrainer
from burnish.cli.launch import Launch
from burnish.cli.parser import parse
from burnish.config.launcher import follow_launcher

KEEPS = {"fsdp": True, "fsdp_config": {"reshard_after_forward": False}}
FSDP, ZERO = {"ACCELERATE_USE_FSDP": "true"}, {"ACCELERATE_USE_DEEPSPEED": "true"}
MESH = FSDP | {"ACCELERATE_USE_PARALLELISM_CONFIG": "true"}
ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "offload_param": {"device": "none", "pin_memory": True}},
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping", "train_batch_size"), "auto"),
    "steps_per_print": 2000,
    "flops_profiler": {"enabled": False, "profile_step": 1},
}


@pytest.fixture(autouse=True)
def two_machines_of_two(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"})


def followed(variables=(), **fields):
    os.environ.update(variables)
    follow_launcher(args := SFTConfig(**fields))
    return args


@pytest.mark.parametrize(
    ("variables", "given", "changes"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "no", "ACCELERATE_DYNAMO_BACKEND": "NO"}, {}, {}),
        ({"ACCELERATE_MIXED_PRECISION": "fp16", "ACCELERATE_USE_CPU": "True"}, {}, {"fp16": True, "use_cpu": True}),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, {"bf16": False}, {}),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, {}, {"torch_compile_backend": "inductor"}),
        (FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}, {}, {"fsdp": True, "fsdp_cpu_offload": True}),
        (FSDP | {"FSDP_SHARDING_STRATEGY": "FULL_SHARD", "FSDP_RESHARD_AFTER_FORWARD": "false"}, {}, KEEPS),
        (FSDP | {"FSDP_SHARDING_STRATEGY": "5"}, {}, KEEPS | {"fsdp": "hybrid_shard"}),
        (FSDP | {"FSDP_RESHARD_AFTER_FORWARD": "no_shard"}, {}, {}),
        (
            FSDP | {"FSDP_ACTIVATION_CHECKPOINTING": "true"},
            {"gradient_checkpointing": False},
            {"fsdp": True, "activation_checkpointing": True, "gradient_checkpointing": None},
        ),
        (MESH | {"PARALLELISM_CONFIG_CP_SIZE": "2"}, {}, {"fsdp": True, "cp_size": 2}),
        (MESH | {"PARALLELISM_CONFIG_TP_SIZE": "2", "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "2"}, {}, {"tp_size": 2}),
        (
            MESH | {"PARALLELISM_CONFIG_DP_SHARD_SIZE": "2", "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "2"},
            {},
            {"fsdp": "hybrid_shard"},
        ),
        (ZERO | {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "1"}, {"gradient_accumulation_steps": 4}, KEEPS),
        (ZERO | {"ACCELERATE_GRADIENT_CLIPPING": "0.5"}, {}, KEEPS | {"max_grad_norm": 0.5}),
        (
            ZERO | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3", "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"},
            {},
            {"fsdp": True, "optimizer_offloading": True},
        ),
        ({}, {"deepspeed": ALL_AUTO}, {"fsdp": True}),
        ({}, {"deepspeed": {"zero_optimization": {"stage": 0}, "train_batch_size": 32}}, {}),
        ({}, {"deepspeed": {"train_batch_size": 6, "bf16": {"enabled": False}}}, {"batch_size": 6, "bf16": False}),
        (
            {},
            {"deepspeed": {"optimizer": {"params": {"betas": [0.9, 0.95]}}, "scheduler": {"type": "WarmupLR"}}},
            {"adam_beta2": 0.95, "lr_scheduler_type": "constant_with_warmup"},
        ),
        ({}, {"fsdp_config": {"fsdp_activation_checkpointing": True}}, {"activation_checkpointing": True}),
    ],
)
def test_settings_are_followed_and_named(variables, given, changes, caplog):
    assert followed(variables, **given) == SFTConfig(**given | changes)
    assert all(f"{name}={value!r}" in caplog.text for name, value in changes.items() if value is not None)


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, {}, "mixed_precision='fp8'"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, {}, "Megatron-LM"),
        (FSDP | {"FSDP_IGNORED_MODULES": "head"}, {}, "fsdp_ignored_modules"),
        (MESH | {"PARALLELISM_CONFIG_CP_SIZE": "2", "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "4"}, {}, "dp_replicate"),
        (ZERO | {"ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "nvme"}, {}, "offload_param.device='nvme'"),
        (ZERO | {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "2"}, {"gradient_accumulation_steps": 4}, "but that is 4"),
        (ZERO | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "two"}, {}, "must be a number"),
        ({}, {"deepspeed": "absent.json"}, "Cannot read absent.json"),
        ({}, {"deepspeed": '{"zero'}, "neither valid JSON"),
        ({}, {"deepspeed": {"pipeline": {"stages": 2}}}, "DeepSpeed's pipeline.stages"),
        ({}, {"deepspeed": {"zero_optimization": {"zero_quantized_weights": True}}}, "zero_quantized_weights"),
        ({}, {"deepspeed": {"optimizer": {"type": "OneBitLamb"}}}, "optimizer.type='OneBitLamb'"),
        ({}, {"deepspeed": {"scheduler": {"type": "WarmupLR"}}, "warmup_steps": 5}, "logarithmic warmup"),
        ({}, {"deepspeed": {"train_batch_size": 6}, "per_device_train_batch_size": 2}, "a step has 8 examples"),
    ],
)
def test_what_cannot_be_mapped_is_refused_before_a_model_loads(variables, given, message):
    os.environ.update(variables)
    with pytest.raises(BurnishError, match=message):
        SFTTrainer("./no-such-model", SFTConfig(**given))


def test_a_deepspeed_config_as_json_as_a_file_or_in_a_recipe(tmp_path, caplog):
    (tmp_path / "zero.json").write_text(json.dumps(ALL_AUTO), encoding="utf-8")
    (tmp_path / "run.yaml").write_text("deepspeed: {zero_optimization: {stage: 3}}", encoding="utf-8")
    flags = ["--config", str(tmp_path / "run.yaml")], ["--deepspeed", str(tmp_path / "zero.json")]
    flags += ["--deepspeed", json.dumps(ALL_AUTO)], ["--fsdp", "--fsdp_config", '{"version": 2}']
    for args in (parse("sft", "", [SFTConfig], words)[0] for words in flags):
        follow_launcher(args)
        assert args.layout() == SFTConfig(fsdp=True).layout()
    assert followed(ZERO | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(tmp_path / "zero.json")}) == SFTConfig(fsdp=True)
    assert caplog.text.count("The settings of DeepSpeed run as burnish's own FSDP2") == 4


def test_accelerate_config_takes_a_name_or_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zero3").mkdir()
    text = "distributed_type: DEEPSPEED\nnum_processes: 3\nmixed_precision: no\ndeepspeed_config:\n  zero_stage: 1\n"
    (path := tmp_path / "zero.yaml").write_text(text + "  gradient_accumulation_steps: 2", encoding="utf-8")
    os.environ["WORLD_SIZE"] = "1"
    assert Launch(accelerate_config="zero3", nproc_per_node=2).prepare() == 2 and followed() == SFTConfig(fsdp=True)
    assert Launch(accelerate_config=path).prepare() == 3
    assert followed() == SFTConfig(**KEEPS, gradient_accumulation_steps=2)
    for content, message in [
        (text + "num_machines: 2", "this machine only"),
        ("distributed_type: XLA", "distributed_type XLA"),
        (text.replace("3", "many"), "num_processes cannot be"),
        ("a: b", "not a file of `accelerate config`"),
    ]:
        path.write_text(content, encoding="utf-8")
        with pytest.raises(BurnishError, match=message):
            Launch(accelerate_config=path).prepare()
    with pytest.raises(BurnishError, match="a file or one of single_gpu"):
        Launch(accelerate_config="zero4").prepare()


@pytest.mark.peers
@pytest.mark.parametrize("name", ["multi_gpu", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"])
def test_trls_files_mean_the_same_through_accelerate_and_the_flag(name, monkeypatch):
    path = Path(find_spec("trl").origin).with_name("accelerate_configs") / f"{name}.yaml"
    launch, clean = import_module("accelerate.commands.launch"), dict(os.environ)
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda port: False)
    flags, *_ = launch._validate_launch_command(
        launch.launch_command_parser().parse_args(["--config_file", str(path), "script.py"])
    )
    flags.deepspeed_fields_from_accelerate_config = ""
    launched = launch.prepare_deepspeed_cmd_env(flags)[1] if "zero" in name else launch.prepare_multi_gpu_env(flags)
    expected = SFTConfig(bf16=True, **KEEPS if name in ("zero1", "zero2") else {"fsdp": name != "multi_gpu"})
    assert followed(launched) == expected
    for source in (path, name):
        monkeypatch.setattr(os, "environ", dict(clean))
        Launch(accelerate_config=source).prepare()
        assert followed(**{"bf16": True} if source == name else {}) == expected
