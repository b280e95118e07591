"""Checkpoints that are written in the background, and by every rank."""

import errno
import json
import os
import re
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from peft import IA3Config, LoHaConfig, LoraConfig, OFTConfig
from safetensors.torch import load_file
from test_parallel import LAYOUTS, MIXED, assert_same_curve, cases, curve, needs_fsdp, pool
from test_resume import assert_same_bits, crashed, finished, saved_steps

import burnish
from burnish import BurnishError
from burnish.models import merging, policy, sharded_export
from burnish.models.layers_on_disk import load_without_layers, reading_layers
from burnish.models.loading import from_pretrained
from burnish.models.precision import largest_activation
from burnish.training import checkpoint, checkpoint_writer
from burnish.utils import process_info

import forks
import runs
import tiny

pytestmark = forks.same_server
two, four = pool(2), pool(4, per_machine=2)
FSDP = LAYOUTS["fsdp"]


@contextmanager
def in_background(before_writing=lambda path: None):
    """Treat a tiny checkpoint as a large one. `before_writing` is called by the thread."""
    write = checkpoint_writer.save_file

    def save_file(tensors, path):
        if threading.current_thread() is not threading.main_thread():
            before_writing(path)
        write(tensors, path)

    with mock.patch.multiple(checkpoint_writer, _BACKGROUND_BYTES=0, save_file=save_file):
        yield


def fill_disk(path):
    if "checkpoint-4" in str(path):
        path.write_bytes(b"part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def stored_tensors(folder):
    opened = checkpoint.Checkpoint.open(folder)
    entries = opened.record["tensors"]
    return {name: load_file(folder / entry["file"])[entry["key"]] for name, entry in entries.items()}


@pytest.mark.parametrize("name", tiny.quick(["sft in bf16", "grpo", "topk saes", "sft with adafactor"], "sft in bf16"))
def test_the_next_step_runs_while_a_checkpoint_is_written_and_does_not_change_it(name, tmp_path):
    has_begun, seen = threading.Event(), []

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **context):
            if state.global_step == 2:
                seen.append(saved_steps(tmp_path / "background"))
                threading.Timer(0.3, has_begun.set).start()  # The update has to wait for it.

    with in_background(lambda path: has_begun.wait(20)):
        finished(name, tmp_path / "background", callbacks=[Watcher()])
    finished(name, tmp_path / "plain")
    assert seen == [[]] and saved_steps(tmp_path / "background") == [2, 4, 6, 8]
    for step in (2, 8):
        found, expected = (stored_tensors(tmp_path / run / f"checkpoint-{step}") for run in ("background", "plain"))
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_on_save_finds_the_checkpoint_of_its_step(tmp_path):
    seen = []

    class Reader(transformers.TrainerCallback):
        def on_save(self, args, state, control, **context):
            seen.append((state.global_step, checkpoint.open_last_checkpoint(tmp_path).record["step"]))

    with in_background():
        finished("sft", tmp_path, callbacks=[Reader()])
    assert seen == [(2, 2), (4, 4), (6, 6), (8, 8)]


def test_the_best_checkpoint_is_kept_and_loaded_when_written_in_the_background(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 1}
    settings |= {"greater_is_better": True}
    with in_background():
        trainer = finished("sft", tmp_path / "background", **settings)
    assert_same_bits(trainer, finished("sft", tmp_path / "plain", **settings))
    assert saved_steps(tmp_path / "background") == saved_steps(tmp_path / "plain") == [2, 8]


def test_a_disk_that_fills_in_the_background_ends_the_run(tmp_path):
    with in_background(fill_disk), pytest.raises(BurnishError, match=r"checkpoint-4: No space left on device\. Earl"):
        finished("sft", tmp_path, save_total_limit=1)
    assert 4 not in saved_steps(tmp_path) and not list(tmp_path.glob(".*partial"))
    assert_same_bits(finished("sft", tmp_path, True), finished("sft", tmp_path / "unbroken"))


def run_on_ranks(name, folder, changes, resume=None):
    with in_background():
        return runs.weights(finished(name, folder, resume, **changes))


def crash_on_ranks(name, folder, step, changes):
    crashed(name, folder, step, **changes)


@pytest.mark.parametrize("layout", cases("fsdp", "replicated") + cases("tensor", "fsdp, offloaded", slow=True))
def test_the_ranks_share_the_writing_and_nothing_is_written_twice(layout, two, tmp_path):
    two.call(run_on_ranks, "sft", tmp_path, LAYOUTS[layout] | {"max_steps": 2})
    sizes = [
        sum(values.numel() for file in files for values in load_file(file).values())
        for files in (tmp_path.glob(f"checkpoint-2/training/state-{rank:05}-*") for rank in (0, 1))
    ]
    entries = checkpoint.Checkpoint.open(tmp_path / "checkpoint-2").record["tensors"]
    moments = sum(torch.Size(entry["shape"]).numel() for name, entry in entries.items() if "weight/" not in name)
    assert sum(sizes) == moments and min(sizes) > 0.4 * moments


@needs_fsdp
def test_a_missing_or_damaged_shard_is_named_and_the_checkpoint_before_is_used(two, tmp_path):
    unbroken = two.call(run_on_ranks, "sft", tmp_path / "unbroken", FSDP)
    two.call(crash_on_ranks, "sft", tmp_path / "crashed", 7, FSDP)
    damages = {"it lacks": Path.unlink, "has changed": lambda file: file.write_bytes(file.read_bytes()[:-2] + b"\1\1")}
    for reason, damage in damages.items():
        folder = shutil.copytree(tmp_path / "crashed", tmp_path / reason)
        damage(shard := next(folder.glob("checkpoint-6/training/state-00001-*")))
        with pytest.raises(BurnishError, match=reason) as caught:
            checkpoint.Checkpoint.open(folder / "checkpoint-6")
        assert shard.name in str(caught.value)
        torch.testing.assert_close(two.call(run_on_ranks, "sft", folder, FSDP, True), unbroken, atol=0, rtol=0)


def fill_one_disk(folder, culprit, place):
    write = sharded_export.save_file
    in_export = mock.patch.multiple(
        sharded_export, _MIN_FILE_BYTES=1, save_file=lambda state, path, meta: fill(path) or write(state, path, meta)
    )

    def fill(path):
        if process_info().rank == culprit:
            fill_disk(path)

    message = r"checkpoint-4: No space left on device\. Earlier checkpoints are intact"
    with in_export if place == "model" else in_background(fill), pytest.raises(BurnishError, match=message):
        finished("sft", folder, save_total_limit=1, **FSDP)


@needs_fsdp
@pytest.mark.parametrize(("culprit", "place"), [(1, "moments"), (1, "model"), (0, "moments")])
def test_a_full_disk_on_one_rank_is_an_error_on_all(culprit, place, two, tmp_path):
    two.call(fill_one_disk, tmp_path, culprit, place)
    assert 4 not in saved_steps(tmp_path) and not list(tmp_path.glob(".*partial"))
    assert checkpoint.open_last_checkpoint(tmp_path) is not None


def in_own_folder(root, changes, stop_after):
    """Run with a relative `output_dir`, as on machines that share no disk."""
    (own := root / str(process_info().rank)).mkdir(exist_ok=True)
    before = Path.cwd()
    os.chdir(own)
    try:
        with in_background():
            return curve("sft", "out", changes, stop_after)
    finally:
        os.chdir(before)


@needs_fsdp
def test_without_a_shared_disk_the_main_process_writes_and_reads_everything(two, tmp_path):
    two.call(in_own_folder, tmp_path, FSDP, 4)
    found = two.call(in_own_folder, tmp_path, FSDP | {"resume_from_checkpoint": True}, None)[1]
    assert found == two.call(curve, "sft", tmp_path / "shared", FSDP)[1]
    assert not list(tmp_path.glob("1/**/*.safetensors"))
    checkpoint.Checkpoint.open(tmp_path / "0" / "out" / "checkpoint-8")


@pytest.mark.slow
@pytest.mark.parametrize("layout", cases(*MIXED, "fsdp"))
def test_a_checkpoint_of_four_ranks_resumes_on_two_and_back(layout, two, four, tmp_path):
    switch, resume = (LAYOUTS | MIXED)[layout], {"resume_from_checkpoint": True}
    four.call(curve, "sft", tmp_path / "moved", switch, 2)
    two.call(curve, "sft", tmp_path / "moved", LAYOUTS["tensor"] | resume, 6)
    found = four.call(curve, "sft", tmp_path / "moved", switch | resume)[0]
    assert_same_curve(found, two.call(curve, "sft", tmp_path / "unbroken", {})[0])


@needs_fsdp
def test_a_killed_run_resumes_to_the_same_weights_and_logs(tmp_path):
    forks.run("killing", "main", tmp_path, 6, [("sft", "fsdp"), ("grpo", "alone")])


@needs_fsdp
@pytest.mark.slow
def test_every_method_survives_kills_in_every_layout(tmp_path):
    forks.run("killing", "main", tmp_path, 200)


def test_a_crash_while_a_small_file_is_written_leaves_none_cut_short(tmp_path):
    trainer = runs.make("topk saes", tmp_path, max_steps=1)
    writers = {
        "k3.json": lambda: trainer.train(resume_from_checkpoint=True),
        "run.json": lambda: trainer.train(resume_from_checkpoint=True),
        "all_results.json": lambda: trainer.save_metrics("train", {"loss": 1.0}),
        "trainer_state.json": trainer.save_state,
        "README.md": trainer.create_model_card,
    }
    write_text = Path.write_text

    def crash(path, text, **options):
        write_text(path, text[:9] if path.name == name else text, **options)
        if path.name == name:
            raise runs.Crash

    for name, write in writers.items():
        write()
        with mock.patch.object(Path, "write_text", crash), pytest.raises(runs.Crash):
            write()
        assert all(path.stat().st_size > 9 for path in tmp_path.rglob(name)), name


def train_and_save(source, folder, switch, adapter=None):
    """Return the names of the matrices that the main process had in memory before sharding, and after merging."""
    held = []

    def watch(module, name):
        function = getattr(module, name)

        def watched(model, *arguments, **options):
            matrices = ((key, w) for key, w in model.named_parameters() if w.ndim > 1 and not w.is_meta)
            held.extend(key for key, w in matrices if w.untyped_storage().nbytes() >= w.nbytes and "lora" not in key)
            return function(model, *arguments, **options)

        return mock.patch.object(module, name, watched)

    settings = {"max_steps": 2, "batch_size": 4, "learning_rate": 1e-3, "optim": "sgd"} | switch
    args = burnish.SFTConfig(**tiny.settings(folder, merge_adapter=adapter is not None, **settings))
    config = LoraConfig(**{"r": 2, "init_lora_weights": False} | adapter) if isinstance(adapter, dict) else adapter
    with (
        mock.patch.object(sharded_export, "_MIN_FILE_BYTES", 1),
        watch(policy, "shard_model"),
        watch(merging, "Exporter"),
    ):
        trainer = burnish.SFTTrainer(source, args, train_dataset=tiny.completion_rows(), peft_config=config)
        trainer.train()
        trainer.save_model()
    return held


def weight_files(folder):
    return {key: values for file in Path(folder).glob("*.safetensors") for key, values in load_file(file).items()}


EXPORTED = cases(("experts", "fsdp"), ("llama", "tensor"))
EXPORTED += cases(*((name, "fsdp") for name in ("llama", "gpt2", "gemma2", "hybrid", *tiny.TODAYS)), slow=True)


@pytest.mark.parametrize(("architecture", "layout"), EXPORTED)
def test_ranks_load_a_model_piece_by_piece_and_save_it_as_one_process_does(architecture, layout, two, tmp_path):
    source = tiny.save(tmp_path / "base", architecture)
    held = two.call(train_and_save, source, tmp_path / "ranks", LAYOUTS[layout])[0]
    assert held and not [name for name in held if ".1." in name]
    train_and_save(source, tmp_path / "alone", {})
    index = json.loads((tmp_path / "ranks" / "model.safetensors.index.json").read_text(encoding="utf-8"))
    assert len(set(index["weight_map"].values())) > 1
    assert index["weight_map"].keys() == weight_files(source).keys()
    torch.testing.assert_close(weight_files(tmp_path / "ranks"), weight_files(tmp_path / "alone"))


ADAPTERS = {
    "lora": ("llama", {"target_modules": "all-linear"}),
    "dora": ("gpt2", {"target_modules": "all-linear", "use_dora": True, "fan_in_fan_out": True}),
    "experts": ("experts", {"target_modules": ["q_proj", "experts"]}),
    "embeddings": ("qwen3", {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
    "pissa": ("llama", {"target_modules": "all-linear", "init_lora_weights": "pissa"}),
    "olora": ("llama", {"init_lora_weights": "olora"}),
    "bias": ("gpt2", {"lora_bias": True}),
    "ia3": ("gpt2", IA3Config(fan_in_fan_out=True)),
    "loha": ("llama", LoHaConfig(target_modules=["q_proj"])),
    "oft": ("llama", OFTConfig(target_modules=["q_proj"], oft_block_size=8)),
}


@needs_fsdp
@pytest.mark.parametrize("name", tiny.quick(ADAPTERS, "pissa"))
def test_an_adapter_is_started_and_merged_a_layer_at_a_time(name, two, tmp_path):
    architecture, adapter = ADAPTERS[name]
    source = tiny.save(tmp_path / "base", architecture)
    held = two.call(train_and_save, source, tmp_path / "ranks", FSDP, adapter)[0]
    assert held and not [name for name in held if re.search(r"\.1\..*(_proj|c_attn|c_fc|base_layer)(\.weight)?$", name)]
    train_and_save(source, tmp_path / "alone", {}, adapter)
    for part in ("", "merged"):
        torch.testing.assert_close(weight_files(tmp_path / "ranks" / part), weight_files(tmp_path / "alone" / part))


@needs_fsdp
@pytest.mark.parametrize("adapter", tiny.quick([None, {}], None), ids=str)
def test_a_sharded_model_is_rounded_when_it_is_saved(adapter, two, llama, tmp_path):
    two.call(train_and_save, llama, tmp_path, FSDP | {"dtype": "bfloat16"}, adapter)
    saved = weight_files(tmp_path if adapter is None else tmp_path / "merged")
    assert {values.dtype for values in saved.values()} == {torch.bfloat16}


def test_activations_are_measured_on_layers_that_stay_on_disk(tmp_path):
    source = tiny.save(tmp_path, "delta")
    model = load_without_layers(transformers.AutoModelForCausalLM, source, {})
    with reading_layers(model):
        assert largest_activation(model) == largest_activation(tiny.model("delta"))
    assert model.model.layers[1].mlp.up_proj.weight.isnan().all()


def test_a_new_head_starts_as_it_does_in_a_model_that_is_loaded_whole(llama, caplog):
    heads = []
    for load in (load_without_layers, from_pretrained):
        torch.manual_seed(0)
        heads.append(load(transformers.AutoModelForSequenceClassification, llama, {"num_labels": 1}).score.weight)
    assert torch.equal(*heads) and "whole" not in caplog.text and "meta device" not in caplog.text
