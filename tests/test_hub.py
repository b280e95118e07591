"""What an upload leaves in a repository that already holds a model."""

import json

import pytest

from burnish import SFTConfig
from burnish.training.hub import HubRepo

from stand_in import FakeHub

SHARDS = {"config.json", "model.safetensors.index.json", *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2))}
SINGLE = {"config.json", "model.safetensors"}
ADAPTER = {"adapter_config.json", "adapter_model.safetensors"}
OTHERS = {"notes.txt", "checkpoint-5/config.json", "checkpoint-5/model.safetensors"}


@pytest.fixture
def hub(monkeypatch):
    with FakeHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


def inside(folder, names):
    return {f"{folder}/{name}" for name in names}


def write(folder, names, base="another/base"):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(json.dumps({"base_model_name_or_path": base}), encoding="utf-8")
    return folder


def repo(tmp_path, **settings):
    return HubRepo(SFTConfig(str(tmp_path / "tuned"), hub_token="hf_x", **settings))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (SHARDS, SINGLE),
        (SINGLE, SHARDS),
        (SHARDS, ADAPTER),
        (ADAPTER | inside("merged", SINGLE), SINGLE),
        (ADAPTER | inside("merged", SHARDS), ADAPTER | inside("merged", SINGLE)),
    ],
)
def test_an_upload_replaces_the_earlier_weights_and_nothing_else(old, new, hub, tmp_path):
    hub.files = dict.fromkeys(old | OTHERS, b"")
    repo(tmp_path).push(write(tmp_path / "new", new), "new")
    assert hub.files.keys() == new | OTHERS


def test_an_adapter_leaves_its_own_base_in_place(hub, tmp_path):
    hub.files = dict.fromkeys(SHARDS, b"")
    target = repo(tmp_path)
    target.push(write(tmp_path / "new", ADAPTER, base=target.repo_id), "new")
    assert hub.files.keys() == SHARDS | ADAPTER


def test_the_last_checkpoint_is_replaced_whole(hub, tmp_path):
    hub.files = dict.fromkeys(OTHERS | SHARDS | inside("last-checkpoint", {*SHARDS, "training/old"}), b"")
    files = {*SINGLE, "training/new"}
    repo(tmp_path, hub_strategy="checkpoint").push_checkpoint(write(tmp_path / "checkpoint-9", files))
    assert hub.files.keys() == OTHERS | SINGLE | inside("last-checkpoint", files)
