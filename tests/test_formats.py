"""What each version of a format wrote must open in every later release. Never write these fixtures again.

Each run in `fixtures/v1` was stopped after its first step. `expected.json` has the losses of its unbroken run.
`more` has the other methods, SAEs, optimizers and kinds of data, a cache and two diffs, as 0.1.0 wrote them. Its
`expected.json` also has gradient norms, since an on-policy loss is 0 whatever was sampled.

`fixtures/v2` has checkpoints of format 2 on the same model: in two ranks' shards, and in the middle of a stream.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from burnish import SAE, SAEConfig, SAETrainer
from burnish.cli import main

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))
MORE = json.loads((FIXTURES / "more" / "expected.json").read_text(encoding="utf-8"))
# CPUs round fp16 differently, by 1e-3 an operation, and a moment on the edge of two 8-bit codes may take either.
TOLERANCES = {"fp16": 5e-3, "adamw-8bit": 2e-3}
SAES = sorted(path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("cfg.json"))
DIFF = ["diff", "../base", "../sft/checkpoint-1", "--use_cpu", "--dataset_name", "long.jsonl"]


@pytest.fixture
def in_more(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy") / "more")


def read(*path):
    return json.loads(Path(*path).read_text(encoding="utf-8"))


def logged(run, name):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [line[name] for line in lines if name in line]


def leaves(value, path=""):
    if not value or not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, child in items for name, leaf in leaves(child, f"{path}/{key}").items()}


def draws_other_masks():
    torch.manual_seed(1)
    return torch.nn.functional.dropout(torch.ones(64), 0.3)[:12].eq(0).nonzero().tolist() != [[7]]


with_dropout = pytest.mark.xfail(draws_other_masks(), reason="this torch draws other dropout masks", strict=True)


@pytest.mark.parametrize("command", [pytest.param(name, marks=[with_dropout] * (name == "grpo")) for name in EXPECTED])
def test_a_version_1_run_goes_on(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    assert main([command, *EXPECTED[command]["flags"], "--resume_from_checkpoint", "true"]) == 0
    assert "checkpoint-1, after step 1" in capsys.readouterr().err
    lines = Path(command, "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx(
        EXPECTED[command]["losses"], rel=1e-4, abs=1e-6
    )


@pytest.mark.parametrize("run", MORE)
def test_a_version_1_run_of_any_kind_goes_on_and_is_described_as_before(run, in_more, capsys):
    if run == "adamw-8bit":
        pytest.importorskip("bitsandbytes")
    expected, old = MORE[run], read(run, "checkpoint-1", "checkpoint.json")
    assert main([expected["command"], *expected["flags"], "--resume_from_checkpoint", "true"]) == 0
    assert "checkpoint-1, after step 1" in capsys.readouterr().err
    tolerance = TOLERANCES.get(run, 1e-4)
    assert logged(run, "loss") == pytest.approx(expected["losses"], rel=tolerance, abs=1e-6)
    assert logged(run, "grad_norm") == pytest.approx(expected["grad_norms"], rel=10 * tolerance)

    # Resuming compares only the keys that both sides have, so a renamed key would end its check in silence.
    new = read(run, "checkpoint-2", "checkpoint.json")
    assert new["identity"] == old["identity"]
    assert new["layout"].keys() == old["layout"].keys()
    assert new["settings"].keys() >= old["settings"].keys()
    assert new["tensors"].keys() == old["tensors"].keys()
    assert new["optimizer"]["updates"] == 2
    if run == "fp16":  # a forgotten scale would be found again, but its count would not
        assert new["optimizer"]["loss_scale"] == old["optimizer"]["loss_scale"]
        assert new["optimizer"]["steps_at_scale"] == 2


@pytest.mark.parametrize("run", ["shards", "stream"])
def test_a_version_2_run_goes_on(run, tmp_path, monkeypatch, capsys):
    shutil.copytree(FIXTURES / "base", tmp_path / "base")
    monkeypatch.chdir(shutil.copytree(FIXTURES.with_name("v2"), tmp_path, dirs_exist_ok=True))
    expected = read("expected.json")[run]
    assert main(["sft", *expected["flags"], "--resume_from_checkpoint", "true"]) == 0
    assert "checkpoint-3, after step 3" in capsys.readouterr().err
    assert logged(run, "loss") == pytest.approx(expected["losses"], rel=1e-4)


def test_a_version_1_checkpoint_stays_the_best(in_more):
    """The run seeks the highest loss, which is that of its first step."""
    assert main(["sft", *MORE["best"]["flags"], "--resume_from_checkpoint", "true"]) == 0
    assert logged("best", "eval_loss") == pytest.approx(MORE["best"]["eval_losses"], rel=1e-4)
    torch.testing.assert_close(
        load_file("best/adapter_model.safetensors"), load_file("best/checkpoint-1/adapter_model.safetensors")
    )


def test_a_version_1_run_goes_on_with_corrected_tokens(in_more, capsys):
    """Its rows have the role `Assistant`, which was rendered as typed."""
    flags = [*read("corrected", "flags.json"), "--resume_from_checkpoint", "true"]
    assert main(["dpo", *flags]) == 0
    said = capsys.readouterr().err
    assert "after step 1" in said and "up to 4 rows now tokenize differently" in said and "starts again" in said
    assert read("corrected", "checkpoint-3", "checkpoint.json")["state"]["best_global_step"] == 2

    def reference(step):
        entry = read("corrected", f"checkpoint-{step}", "checkpoint.json")["tensors"]["method/reference_logprobs"]
        return load_file(Path("corrected", f"checkpoint-{step}", entry["file"]))[entry["key"]]

    assert not torch.isclose(reference(1).sum(2), reference(3).sum(2)).any()
    rows = Path("corrected.jsonl")
    rows.write_text(rows.read_text(encoding="utf-8").replace("Yes", "Yet"), encoding="utf-8")
    assert main(["dpo", *flags]) != 0  # Its newest checkpoint knows the corrected tokens.
    assert "the run is not the same" in capsys.readouterr().err


def test_a_version_1_run_still_refuses_other_rows(in_more, capsys):
    rows = Path("../rows.jsonl")
    rows.write_text(rows.read_text(encoding="utf-8").replace("say", "ask"), encoding="utf-8")
    assert main(["sft", *MORE["best"]["flags"], "--resume_from_checkpoint", "true"]) != 0
    assert "the run is not the same" in capsys.readouterr().err


@pytest.mark.parametrize("name", SAES)
def test_a_version_1_sae_opens(name):
    folder = FIXTURES / name
    torch.testing.assert_close(
        dict(SAE.from_pretrained(folder).state_dict()), load_file(folder / "sae_weights.safetensors")
    )


def test_a_version_1_cache_is_written_and_read_as_before(in_more):
    hooks = read("cache", "activations.json")["hooks"]
    usual = ["--use_cpu", "--bf16", "false", "--hook_name", *hooks]
    text = ["--model_name_or_path", "../base", "--dataset_name", "text.jsonl"]
    assert main(["cache-activations", *usual, *text, "--output_dir", "fresh"]) == 0
    assert leaves(read("fresh", "activations.json")).items() >= leaves(read("cache", "activations.json")).items()
    stored = load_file("cache/shard-00000.safetensors")
    torch.testing.assert_close(load_file("fresh/shard-00000.safetensors"), stored)

    # A batch holds every stored token, so equal losses show that all were read.
    def losses(folder, activations=None, **source):
        settings = {"use_cpu": True, "bf16": False, "max_steps": 2, "logging_steps": 1, "save_strategy": "no"}
        settings |= {"d_sae": 16, "k": 2, "hook_name": hooks, "n_batches_in_buffer": 1, "warmup_steps": 0}
        settings |= {"train_batch_size_tokens": len(stored[hooks[0]]), "train_sampling_strategy": "sequential"}
        args = SAEConfig(folder, **settings, **source)
        SAETrainer(args=args, activations=activations, eval_dataset=stored).train()
        return logged(folder, "loss")

    given = losses("from-tensors", activations=stored)
    assert len(given) == 2
    assert losses("from-cache", cached_activations_path="cache") == pytest.approx(given, rel=1e-4)


@pytest.mark.parametrize("folder", ["diff", "diff-by-sae"])
def test_a_version_1_diff_is_found_again_and_replaced(folder, in_more):
    """Both are explained by the stored SAE: training another is slow, and would differ between CPUs."""
    old = read(folder, "diff.json")
    assert (
        main([*DIFF, "--control", "text.jsonl", "--sae", "diff/difference-sae", "--output_dir", folder, "--on", "all"])
        == 0
    )
    new = read(folder, "diff.json")
    assert new.keys() >= old.keys() and new["features"].keys() >= old["features"].keys()
    assert new["features"]["latents"][0].keys() == old["features"]["latents"][0].keys()
    del old["features"]  # Its latents included the mean difference.
    new = {name: new[name] for name in old}
    assert leaves(new) == {  # activations are stored rounded to 1e-4
        name: pytest.approx(leaf, rel=1e-3, abs=2e-4) if isinstance(leaf, float) else leaf
        for name, leaf in leaves(old).items()
    }


@pytest.mark.parametrize(
    ("runs", "shown"),
    [
        (["../sft", "best"], "Evaluation loss"),
        (["grpo-chats"], "bbhggd"),
        (["finished-saes"], "k4"),
        pytest.param([*(f"../{name}" for name in EXPECTED), *MORE], "Reward margin", marks=pytest.mark.slow),
    ],
)
def test_version_1_runs_are_reported(runs, shown, in_more):
    assert main(["report", *runs, "--output", "page.html"]) == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert [text for text in [shown, *runs] if Path(text).name not in page] == []
