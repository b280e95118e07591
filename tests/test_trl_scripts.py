"""The scripts that TRL installs, run with `trl` standing for burnish, and their helpers against TRL's."""

import json
import math
import runpy
import sys
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import burnish
from burnish import rewards

import tiny

pytestmark = pytest.mark.peers
ROWS = {"sft": tiny.completion_rows(), "dpo": tiny.preference_rows(), "reward": tiny.preference_rows()}
ROWS["kto"] = [row | {"label": index % 3 > 0} for index, row in enumerate(tiny.completion_rows())]
ROWS |= dict.fromkeys(("grpo", "rloo", "distillation"), tiny.prompt_rows())
SAMPLING = "--reward_funcs think_format_reward test_trl_scripts.spread --num_generations 4 --max_completion_length 6"
FLAGS = {"grpo": SAMPLING, "rloo": SAMPLING, "distillation": "--top_k 1 --max_completion_length 6"}
FLAGS["distillation"] += ' --generation_kwargs {"eos_token_id":2}'  # burnish would also stop at the template's <end>.
FLAGS["reward"] = "--lora_task_type SEQ_CLS"
COMMON = "--use_cpu --bf16 false --max_steps 2 --learning_rate 1e-3 --logging_steps 1 --dataloader_num_workers 0"
LORA = "--use_peft --lora_r 4 --lora_dropout 0 --lora_target_modules all-linear"


def spread(completion_ids, **columns):
    return [math.sin(sum(ids)) for ids in completion_ids]


@pytest.fixture
def run(llama, tmp_path, monkeypatch):
    """Runs a script on local rows, and returns the logs of its steps."""
    scripts = Path(find_spec("trl").origin).with_name("scripts")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "rows").mkdir()

    def run(library, name, flags, names_dataset=True):
        for split in ("train", "test"):
            (tmp_path / "rows" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, ROWS[name])), encoding="utf-8")
        model = llama
        if name == "reward":
            model = tiny.save(tmp_path / "base", auto=AutoModelForSequenceClassification, num_labels=1)
        argv = [name, *f"{COMMON} {FLAGS.get(name, '')} {flags}".split(), "--model_name_or_path", model]
        argv += ["--output_dir", str(tmp_path / library), *["--dataset_name", str(tmp_path / "rows")] * names_dataset]
        if name == "distillation":
            argv += ["--teacher_model_name_or_path", tiny.save(tmp_path / "teacher", seed=1)]
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", argv)
            for module in ("", ".rewards") if library == "burnish" else ():
                patch.setitem(sys.modules, f"trl{module}", import_module(f"burnish{module}"))
            runpy.run_path(str(scripts / f"{name}.py"), run_name="__main__")
        if library == "trl":
            return json.loads((tmp_path / "trl/checkpoint-2/trainer_state.json").read_bytes())["log_history"]
        return list(map(json.loads, (tmp_path / "burnish/metrics.jsonl").read_bytes().splitlines()))

    return run


@pytest.mark.parametrize("adapter", ["", LORA], ids=["full", "lora"])
@pytest.mark.parametrize("name", ROWS)
def test_a_script_trains_and_saves(name, adapter, run, tmp_path):
    ours = run("burnish", name, adapter)
    assert [entry["grad_norm"] > 0 for entry in ours] == [True, True]
    assert (tmp_path / "burnish/adapter_config.json").exists() == bool(adapter)
    if name == "reward":
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "burnish", num_labels=1)
    else:
        AutoModelForCausalLM.from_pretrained(tmp_path / "burnish")
    if name not in ("grpo", "rloo"):  # They sample, so test_peers.py compares them on fixed completions.
        for mine, theirs in zip(ours, run("trl", name, adapter), strict=True):
            for metric in ("loss", "grad_norm"):
                assert mine[metric] == pytest.approx(theirs[metric], rel=2e-3), metric


@pytest.mark.parametrize("name", ROWS)
def test_a_script_takes_a_recipe_with_a_mixture_and_evaluates(name, run, tmp_path):
    recipe = {"datasets": [{"path": str(tmp_path / "rows"), "split": split} for split in ("train", "test")]}
    recipe |= {"test_split_size": 4, "eval_strategy": "steps", "eval_steps": 2, "dtype": "bfloat16", "num_processes": 1}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(recipe), encoding="utf-8")
    assert math.isfinite(run("burnish", name, f"--config {tmp_path / 'run.yaml'}")[-1]["eval_loss"])


@pytest.mark.parametrize("flags", ["--load_in_4bit", "--load_in_8bit", "--dataset_streaming"])
@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_a_script_quantizes_and_streams(name, flags, run, tmp_path):
    assert run("burnish", name, f"{LORA} {flags}")[-1]["grad_norm"] > 0
    assert (tmp_path / "burnish/adapter_model.safetensors").exists()


def test_a_script_resumes(run, tmp_path):
    whole = run("burnish", "sft", "--save_steps 1")
    resumed = run("burnish", "sft", f"--resume_from_checkpoint {tmp_path / 'burnish/checkpoint-1'}")
    assert resumed[-1]["loss"] == whole[-1]["loss"]


@pytest.mark.parametrize(
    "fields",
    [
        {"use_peft": True, "lora_target_modules": ["all-linear"], "load_in_4bit": True, "dtype": "bfloat16"},
        {"use_peft": True, "lora_target_modules": "q_proj", "lora_task_type": "SEQ_CLS", "load_in_8bit": True},
        {"use_peft": True, "use_rslora": True, "lora_modules_to_save": ["lm_head"], "lora_alpha": 8},
        {"load_in_4bit": True, "use_bnb_nested_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    ],
)
def test_the_helpers_make_trls_configs(fields):
    for name in ("get_peft_config", "get_quantization_config"):
        ours, theirs = (getattr(side, name)(side.ModelConfig(**fields)) for side in (burnish, import_module("trl")))
        assert (ours and ours.to_dict()) == (theirs and theirs.to_dict())


ANSWERS = [r"\boxed{\frac{1}{2}}", r"\boxed{\frac12}", r"\boxed{0.5 \text{ cm}}", r"\boxed{1/2}", r"\boxed{.5}", "0.5"]
ANSWERS += [
    "The final answer is $0.5$",
    r"\boxed{3}",
    r"\boxed{sqrt(1/4)}",
    r"\boxed{\frac{1}2}",
    "",
    "<think></think>",
]
ANSWERS += [f"<think>{first}</think>{second}" for first in ANSWERS[::7] for second in ANSWERS[::7]]
SETTINGS = {"get_cosine_scaled_reward": (9, -2, 0, 1, 3), "get_soft_overlong_punishment": (10, 4)}
SETTINGS["get_repetition_penalty_reward"] = (2, -0.5)


@pytest.mark.parametrize("name", rewards.__all__)
def test_a_reward_gives_trls_numbers(name):
    of_trl = import_module("trl.rewards")
    assert set(of_trl.__all__) >= set(rewards.__all__) >= {name for name in of_trl.__all__ if name[-1] != "s"}
    ours, theirs = getattr(rewards, name), getattr(of_trl, name)
    if name in SETTINGS:
        assert [*signature(ours).parameters] == [*signature(theirs).parameters]
        ours, theirs = ours(*SETTINGS[name]), theirs(*SETTINGS[name])
    columns = {"completions": [[{"role": "assistant", "content": text}] for text in ANSWERS * 2]}
    columns["solution"] = [r"$\frac{1}{2}$"] * len(ANSWERS) + ["a half"] * len(ANSWERS)
    columns["completion_ids"] = [[token % 3 for token in range(length)] for length in range(2 * len(ANSWERS))]
    assert ours(**columns) == pytest.approx(theirs(**columns))
