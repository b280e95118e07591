"""`save_model`: the swap, the lock, the folder's other files, and the check of what was written."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from filelock import FileLock
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

from burnish import BurnishError, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from burnish.models.export import Exporter
from burnish.utils.swap import finish_swap, replace_files

import runs
import tiny

ROWS = tiny.completion_rows(2)
IDS = torch.tensor([[9, 40, 77, 41, 120, 5]])


def make(model, folder, lora=False, tokenizer=None, **fields):
    args = SFTConfig(**tiny.settings(folder, **{"learning_rate": 1e-2, "max_steps": 1} | fields))
    tokenizer = tokenizer or (None if isinstance(model, str) else tiny.tokenizer())
    return SFTTrainer(model, args, None, ROWS, None, tokenizer, peft_config=LoraConfig(r=2) if lora else None)


def trained(*arguments, **fields):
    trainer = make(*arguments, **fields)
    trainer.train()
    return trainer


def contents(folder):
    """The files that a reader finds, without those of the run."""
    paths = (path for pattern in ("[!.]*", "merged/*") for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if "run" not in path.name}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def assert_same(model, other):
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(IDS).logits, other.eval()(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_swap_shows_the_old_files_or_the_new_ones_at_every_moment(has_links, tmp_path, monkeypatch):
    old = {"config": b"old", "weights": b"old", "gone": b"old", "merged/weights": b"old", "notes": b"mine"}
    new = {"config": b"new", "weights": b"new", "added": b"new", "merged/added": b"new"}
    folder, moments, numbers = tmp_path / "folder", [], itertools.count()
    write(folder, old), write(folder / ".staged", new)

    def watched(operation):
        def call(*arguments, **options):
            with monkeypatch.context() as patch:  # A copy holds what a kill would leave now.
                for name, original in originals.items():
                    patch.setattr(os, name, original)
                moments.append(shutil.copytree(folder, tmp_path / str(next(numbers)), symlinks=True))
            if not has_links and operation in (originals["link"], originals["symlink"]):
                raise PermissionError
            return operation(*arguments, **options)

        return call

    originals = {name: getattr(os, name) for name in ("rename", "replace", "link", "symlink", "unlink", "rmdir")}
    for name, operation in originals.items():
        monkeypatch.setattr(os, name, watched(operation))
    replace_files(folder, folder / ".staged", [Path("gone"), Path("merged/weights")])
    monkeypatch.undo()
    new["notes"] = b"mine"
    assert contents(folder) == new and not list(folder.glob(".*")) and len(moments) > 10
    for moment in moments:
        seen = contents(moment)
        assert seen in (old, new) if has_links else (seen.items() <= old.items() or seen.items() <= new.items())
        finish_swap(moment)
        assert contents(moment) in ([seen] if has_links else (old, new))
        assert not any(path.is_symlink() for path in moment.rglob("*"))


def test_saving_takes_the_lock_and_loses_nothing_without_it(llama, tmp_path):
    trainer = trained(llama, tmp_path)
    with FileLock(tmp_path / ".lock"), pytest.raises(BurnishError, match=r"Another run is writing.*rescued-1"):
        trainer.save_model()
    assert not (tmp_path / "model.safetensors").exists()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "rescued-1"), trainer.model)


def test_a_run_that_began_later_keeps_the_folder(llama, tmp_path):
    first, second = trained(llama, tmp_path), trained(llama, tmp_path, learning_rate=0.1)
    second.save_model()
    with pytest.raises(BurnishError, match="Another run has begun"):
        first.save_model()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path), second.model)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "rescued-1"), first.model)


def test_a_callback_can_save_during_the_run(llama, tmp_path):
    trainer = make(llama, tmp_path, lora=True, bf16=True)
    trainer.add_callback(tiny.At(1, lambda control: trainer.save_model()))
    trainer.train()
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_nothing_of_an_overwritten_model_stays(llama, tmp_path):
    make(llama, tmp_path).save_model()
    write(tmp_path, {"notes.txt": b"mine", "merged/notes.txt": b"mine"})
    make(llama, tmp_path, lora=True, merge_adapter=True, overwrite_output_dir=True).save_model()
    make(llama, tmp_path, lora=True, tokenizer=tiny.tokenizer(None), overwrite_output_dir=True).save_model()
    adapter = ["README.md", "adapter_config.json", "adapter_model.safetensors", "generation_config.json"]
    assert sorted(contents(tmp_path)) == [
        *adapter,
        "merged/notes.txt",
        "notes.txt",
        "tokenizer.json",
        "tokenizer_config.json",
    ]


def test_resuming_without_merge_adapter_moves_the_merged_model_aside(llama, tmp_path):
    trained(llama, tmp_path, lora=True, merge_adapter=True, save_strategy="steps").save_model()
    trained(llama, tmp_path, lora=True, max_steps=2, resume_from_checkpoint=True).save_model()
    assert not (tmp_path / "merged").exists() and (tmp_path / "superseded-1/merged/model.safetensors").exists()


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja"])
def test_a_users_own_file_is_never_overwritten(name, llama, tmp_path):
    write(tmp_path, {name: b"{}"})
    with pytest.raises(BurnishError, match=f"{name} belongs to no saved model"):
        trained(llama, tmp_path)
    trained(llama, tmp_path, overwrite_output_dir=True).save_model()
    assert (tmp_path / "superseded-1" / name).read_bytes() == b"{}" != (tmp_path / name).read_bytes()


def test_files_that_saving_does_not_replace_are_no_obstacle(llama, tmp_path):
    write(tmp_path, {"config.json": b"{}"})
    tiny.tokenizer().save_pretrained(tmp_path)
    for overwrites in (False, True):
        trained(llama, tmp_path, lora=True, overwrite_output_dir=overwrites).save_model()
    assert (tmp_path / "config.json").read_bytes() == b"{}"


@pytest.mark.parametrize("subfolder", [".", "merged"])
def test_an_adapter_is_never_saved_over_its_base(subfolder, tmp_path):
    base = tiny.save(tmp_path / subfolder)
    before = contents(tmp_path)
    trainer = make(base, tmp_path, lora=True, merge_adapter=True, overwrite_output_dir=True)
    for action in (trainer.train, trainer.save_model):
        with pytest.raises(BurnishError, match="would damage its base model"):
            action()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["sft", "topk saes"])
def test_a_non_finite_weight_replaces_no_model(name, tmp_path):
    trainer = runs.make(name, tmp_path)
    trainer.save_model(tmp_path / "model")
    before = contents(tmp_path / "model"), sorted(tmp_path.glob("model/*/*"))
    next(iter(trainer._weights.parameters.values())).data[0] = torch.inf
    with pytest.raises(BurnishError, match=r"is not finite.*rescued-1"):
        trainer.save_model(tmp_path / "model")
    assert load_file(tmp_path / "model/rescued-1/trained_weights.safetensors").keys() == trainer._weights.masters.keys()
    shutil.rmtree(tmp_path / "model/rescued-1")
    assert (contents(tmp_path / "model"), sorted(tmp_path.glob("model/*/*"))) == before


def test_a_weight_that_overflows_the_saved_dtype_is_an_error(llama, tmp_path):
    trainer = make(llama, tmp_path, dtype="float16")
    trainer.model.model.norm.weight.data[0] = 1e6
    with pytest.raises(BurnishError, match=r"float16, where model\.norm\.weight is not finite"):
        trainer.save_model()


@pytest.mark.parametrize(
    ("lora", "file", "change"),
    [(False, "config.json", {"hidden_act": "relu"}), (True, "adapter_config.json", {"lora_alpha": 9})],
)
def test_an_export_that_opens_as_another_model_is_an_error(lora, file, change, llama, tmp_path, monkeypatch):
    def export(self, folder, exact, original=Exporter.export):
        original(self, folder, exact)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_bytes()) | change), encoding="utf-8")

    trainer = trained(llama, tmp_path, lora=lora)
    monkeypatch.setattr(Exporter, "export", export)
    with pytest.raises(BurnishError, match=r"its logits are .* off"):
        trainer.save_model()
    assert not (tmp_path / file).exists()
    rescued = load_file(tmp_path / "rescued-1/trained_weights.safetensors")
    torch.testing.assert_close(rescued, trainer._weights.masters, atol=0, rtol=0)


def test_a_base_that_changed_during_the_run_is_an_error(llama, tmp_path):
    trainer = trained(llama, tmp_path, lora=True)
    trainer.model.get_base_model().model.norm.weight.data[3] += 0.5
    with pytest.raises(BurnishError, match=r"norm\.weight differs"):
        trainer.save_model()


def test_weights_that_a_script_changed_or_unfroze_are_saved_with_the_adapter(llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(llama)
    model.model.layers[0].self_attn.q_proj.weight.data *= 2
    model = peft.get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM"))
    model.get_base_model().model.norm.requires_grad_()
    trained(model, tmp_path).save_model()
    assert_same(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), tmp_path), model)
    assert len([key for key in load_file(tmp_path / "adapter_model.safetensors") if "lora" not in key]) == 2


def test_layers_that_the_base_lacks_are_saved_with_the_adapter(tmp_path):
    sizes = {"intermediate_size": 48, "pooler_hidden_size": 32}
    base = tiny.save(tmp_path / "base", "deberta-v2", auto=transformers.AutoModelForMaskedLM, **sizes)
    args = RewardConfig(**tiny.settings(tmp_path / "out", max_steps=1, learning_rate=1e-2, merge_adapter=True))
    trainer = RewardTrainer(base, args, train_dataset=tiny.preference_rows(2), peft_config=LoraConfig(r=2))
    trainer.train()
    trainer.save_model()
    opened = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    assert_same(PeftModel.from_pretrained(opened, tmp_path / "out"), trainer.model)
    assert_same(AutoModelForSequenceClassification.from_pretrained(tmp_path / "out/merged"), trainer.model)


def test_a_failed_merge_leaves_the_adapter_saved(llama, tmp_path, monkeypatch):
    trainer = trained(llama, tmp_path, lora=True, merge_adapter=True)
    monkeypatch.setattr("burnish.models.merging.merge_weights", lambda model: model.unload())
    with pytest.raises(BurnishError, match=r"cannot be merged.*The adapter itself is saved"):
        trainer.save_model()
    assert (tmp_path / "adapter_model.safetensors").exists() and not (tmp_path / "merged").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_generation_settings_are_saved_even_if_transformers_objects(lora, tmp_path):
    base = tiny.save(tmp_path / "base")
    write(tmp_path, {"base/generation_config.json": b'{"do_sample": false, "temperature": 0.6, "eos_token_id": 2}'})
    make(base, tmp_path / "out", lora=lora, merge_adapter=lora, eos_token="<start>").save_model()
    for folder in ("out", "out/merged")[: 1 + lora]:
        saved = GenerationConfig.from_pretrained(tmp_path / folder)
        assert saved.temperature == 0.6 and {2, 3} <= set(saved.eos_token_id)


def test_the_card_and_the_log_describe_the_adapter(tmp_path, monkeypatch, capsys):
    trainer = trained(tiny.save(tmp_path / "base"), tmp_path, lora=True)
    trainer.save_model()
    assert "rank 2 on q_proj, v_proj: 448 of " in capsys.readouterr().err
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert all(part in card for part in ("library_name: peft", "| `r` | `2` |", "| `targets` | `q_proj, v_proj` |"))
    monkeypatch.chdir(tmp_path)
    exec(card.partition("```python")[2].partition("```")[0], names := {})
    assert_same(names["model"], trainer.model)


@pytest.mark.parametrize(
    "save",
    [
        lambda trainer: trainer.save_metrics("train", {"loss": 1.0}),
        lambda trainer: trainer.save_state(),
        lambda trainer: trainer.create_model_card(),
    ],
    ids=["metrics", "state", "card"],
)
def test_a_full_disk_leaves_a_small_file_as_it_was(save, llama, tmp_path, monkeypatch):
    def write_half(path, text, **options):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    save(trainer := make(llama, tmp_path))
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(BurnishError, match=r"Cannot write .*: No space left"):
        save(trainer)
    assert before and contents(tmp_path) == before and not list(tmp_path.glob(".*-partial"))
