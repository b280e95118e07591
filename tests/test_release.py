"""The first release, taken from git: its manual runs today, and what it writes now is opened and resumed.

`test_formats.py` has stored files, which need no history. This also covers defaults, all metrics and finished runs.
"""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_formats import leaves, read
from test_manual import exit_status

import burnish
from burnish.cli import main
from burnish.config.training import TrainingConfig

import runs
import seeing
import tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("release")]
RELEASE = "2b4a4b0"
SMALL, LARGER, SEEING = (f"HuggingFaceTB/Smol{name}-Instruct" for name in ("LM2-135M", "LM2-360M", "VLM-256M"))

_EXACT = f"--model_name_or_path {SMALL} --use_cpu --bf16 false"
_STEPS = "--max_steps 4 --save_steps 2 --logging_steps 1 --learning_rate 3e-3 --eval_strategy steps --eval_steps 4"
_ROWS, _PAIRS, _PROMPTS = (
    f"--batch_size 4 --dataset_name {name}.jsonl --eval_fraction 0.25" for name in ("rows", "pairs", "prompts")
)
_SAMPLED = f"{_PROMPTS} --max_completion_length 6 --reward_funcs rewards.py:spread"
_SAE = "sae --hook_name model.layers.0 --d_sae 32 --k 4 --train_batch_size_tokens 32 --n_batches_in_buffer 2"
_TEXT = "--dataset_name text.txt"
RUNS = {
    "sft": f"sft {_ROWS}",
    "sft-packed": f"sft {_ROWS} --packing --max_length 64 --loss_type dft --weight_decay 0.1 --warmup_steps 2",
    "sft-lora": f"sft {_ROWS} --use_peft --lora_r 2 --lora_dropout 0 --use_rslora --merge_adapter",
    "sft-fsdp": f"sft {_ROWS} --num_processes 2 --fsdp",
    "dpo": f"dpo {_PAIRS} --loss_type sigmoid sft --loss_weights 1 0.2 --ref_model_name_or_path {LARGER}",
    "dpo-dora": f"dpo {_PAIRS} --use_peft --use_dora --lora_dropout 0 --precompute_ref_log_probs --loss_type ipo",
    "kto": f"kto {_PAIRS}",
    "orpo": f"orpo {_PAIRS}",
    "reward": f"reward {_PAIRS}",
    "reward-lora": f"reward {_PAIRS} --use_peft --lora_dropout 0",
    "grpo": f"grpo {_SAMPLED} --num_generations 2 --beta 0.1 --num_iterations 2 --log_completions",
    "grpo-judged": f"grpo {_SAMPLED} --num_generations 4 --reward_model_name_or_path reward --top_k 20",
    "rloo": f"rloo {_SAMPLED}",
    "online-dpo": f"online-dpo {_SAMPLED}",
    "distill": f"distill {_ROWS} --teacher_model_name_or_path {LARGER} --max_completion_length 6 --lmbda 0.5",
    **{
        f"sae-{kind}": f"{_SAE} {_TEXT} --architecture {kind}"
        for kind in ("topk", "batchtopk", "matryoshka_batchtopk", "jumprelu", "standard", "gated")
    },
    "sae-transcoder": f"{_SAE} {_TEXT} --hook_name_out model.layers.1 --skip_connection",
    "sae-cached": f"{_SAE} --cached_activations_path cache",
}
COMMANDS = {"cache": f"cache-activations {_EXACT} {_TEXT} --hook_name model.layers.0 --output_dir cache"}
COMMANDS |= {name: f"{flags} {_EXACT} {_STEPS} --output_dir {name}" for name, flags in RUNS.items()}
COMMANDS["diff"] = f"diff {SMALL} sft-lora {_TEXT} --use_cpu --control other.txt --output_dir diff"
# What these print is read by programs.
PRINTING = {f"eval-{name}": f"sae-eval --sae {name} {_TEXT} {_EXACT}" for name in RUNS if name.startswith("sae")}
PRINTING |= {f"data-{name}": f"data {RUNS[name]} {_EXACT} --json" for name in ("sft", "dpo", "kto", "grpo")}


def write_inputs(folder):
    """Tiny models under the Hub names that the manual uses, and the files that it names."""
    tiny.save(folder / SMALL)
    tiny.save(folder / LARGER, seed=1)
    tiny.save(folder / "openai-community/gpt2", "gpt2", num_hidden_layers=7)
    config = transformers.AutoConfig.for_model("idefics3", **seeing._CONFIGS["idefics3"], scale_factor=4)
    config.vision_config.image_size, config.vision_config.patch_size = 256, 16
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder / SEEING)
    seeing.processor("idefics3").save_pretrained(folder / SEEING)
    prompts = [{"prompt": tiny.chat(row["prompt"])} for row in tiny.prompt_rows(24)]
    for name, rows in {"rows": tiny.completion_rows(24), "pairs": tiny.preference_rows(24), "prompts": prompts}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    texts = {
        name: "\n".join(tiny.words(60, f"{name}{line}") for line in range(120)) for name in ("text.txt", "other.txt")
    }
    texts["rewards.py"] = (
        "def spread(completion_ids, **columns):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
    )
    texts["run.yaml"] = f"model_name_or_path: {SMALL}\ndataset_name: rows.jsonl\noutput_dir: resumed\n"
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's tree, with the inputs beside it."""
    folder, has_git = tmp_path_factory.mktemp("release"), shutil.which("git")
    archive = has_git and subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[1], capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip(f"this checkout lacks the history of git, in which {RELEASE} is the first release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, [member for member in tar if not member.name.startswith("tests/")], filter="data")
    write_inputs(folder / "inputs")
    return folder


@pytest.fixture(scope="module")
def written(release):
    """The folder in which the release has carried out every command."""
    folder = shutil.copytree(release / "inputs", release / "written")
    commands = json.dumps({name: command.split() for name, command in (COMMANDS | PRINTING).items()})
    variables = {"PYTHONPATH": str(release / "src"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    program = [sys.executable, Path(__file__).with_name("at_release.py"), release]
    subprocess.run(program, input=commands, text=True, cwd=folder, env=os.environ | variables, check=True)
    return folder


@pytest.fixture
def in_copy(written, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "copy"))


def assert_has(found, expected):
    """Today's results may have more keys, and other rounding."""
    found, expected = leaves(found), leaves(expected)
    for name, value in expected.items():
        if name != "/0/rewards/accuracies":  # In the first step the answers tie, so rounding decides it.
            assert found[name] == (pytest.approx(value, rel=2e-3, abs=2e-4) if type(value) is float else value), name


def test_configs_have_their_defaults_and_take_what_they_took(written):
    changes = []
    for name, fields in read(written, "configs.json").items():
        config = getattr(burnish, name)
        for field, was in fields.items():
            if (default := json.loads(json.dumps(getattr(config(), field)))) != was["default"]:
                changes.append(f"{name}.{field} was {was['default']!r}, and is {default!r}")
            for value in was["takes"]:
                try:
                    config(**{field: value})
                except burnish.BurnishError as error:
                    changes.append(f"{name}({field}={value!r}): {error}")
    # These defaults learn better features. A run that resumes keeps the ones that it had.
    improved = [f"SAEConfig.{field}" for field in ("lr_scheduler_type", "adam_beta1", "adam_beta2")]
    assert [change.split()[0] for change in changes] == improved, "\n".join(changes)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_and_starts_again_as_it_did(name, written, in_copy, capsys):
    command = COMMANDS[name].replace("--num_processes 2 --fsdp", "").split()
    for flags in (["--resume_from_checkpoint", f"{name}/checkpoint-2"], []):
        assert main([*command, *flags]) == 0
        said = capsys.readouterr().err
        assert ("after step 2" in said) == bool(flags) and "from here on" not in said
        if flags or not name.startswith("sae"):  # A new SAE has better defaults.
            assert_has(runs.metrics(name), runs.metrics(written / name))
        for old in (written / name).rglob("*.*"):
            new = old.relative_to(written)
            assert new.exists() or old.parent.name == "training"
            if old.suffix == ".safetensors" and "checkpoint" not in str(new):
                assert load_file(new).keys() == load_file(old).keys()
        shutil.rmtree(name)


@pytest.mark.parametrize("name", PRINTING)
def test_a_command_prints_what_it_did(name, in_copy, capsys):
    assert main(PRINTING[name].split()) == 0
    assert_has(json.loads(capsys.readouterr().out), read(f"{name}.out"))


def test_a_diff_is_made_again(in_copy):
    old = read("diff", "diff.json")
    assert main(COMMANDS["diff"].split()) == 0
    new = read("diff", "diff.json")
    assert new["features"].keys() >= old.pop("features").keys()  # Its latents included the mean difference.
    assert_has(new, old)


def test_every_run_is_reported(in_copy):
    page = Path(burnish.report(*RUNS, output="page.html")).read_text(encoding="utf-8")
    assert [name for name in RUNS if name not in page] == []


def test_the_manual_and_the_examples_run(release, tmp_path, monkeypatch):
    """They run in the order of reading, since some use what others wrote. Compiling takes minutes, and is left out."""
    monkeypatch.chdir(shutil.copytree(release / "inputs", tmp_path / "copy"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(release / "examples", "examples")
    pages = [release / "README.md", *sorted(release.glob("docs/*.md")), release / "examples" / "sft.yaml"]
    pattern = r"^(?:# |[^\n]*\.venv/bin/)?burnish ([a-z-]+(?: [^\n]*--[^\n]*)?)$|^```python\n(from .*?)```"
    snippets = [each for page in pages for each in re.findall(pattern, page.read_text(encoding="utf-8"), re.M | re.S)]
    snippets += [("", path.read_text(encoding="utf-8")) for path in sorted(release.glob("examples/*.py"))]
    assert len(snippets) == 22
    shutil.copytree(LARGER, SMALL.removesuffix("-Instruct"))
    total_steps = TrainingConfig.total_steps
    monkeypatch.setattr(TrainingConfig, "total_steps", lambda *arguments: min(total_steps(*arguments), 2))
    for command, script in dict.fromkeys(snippets):
        shutil.rmtree("trainer_output", ignore_errors=True)
        for names in re.findall(r'--output_dir (\S+)|Config\("(\w+)"|(sft.yaml)', command + script):
            shutil.rmtree("".join(names).replace("sft.yaml", "tuned"), ignore_errors=True)
        with torch.random.fork_rng():
            exec(script, {"__name__": "__main__"})
        assert not command or exit_status(shlex.split(command.removesuffix(" --torch_compile"))) == 0, command
