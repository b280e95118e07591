"""burnish's own files after an editor, Windows or a broken download has been at them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import burnish
from burnish import SAE, BurnishError
from burnish.sae.activations import TensorActivations
from burnish.sae.cache import CachedActivations, write_cache
from burnish.tools.diff.run import _OWN_FILES
from burnish.tools.html import check_output_dir

import tiny

DATA = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
SAVINGS = {
    "a mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "run"
    args = burnish.SAEConfig(**tiny.settings(folder, max_steps=2, train_batch_size_tokens=16, k=4, d_sae=16))
    trainer = burnish.SAETrainer(args=args, activations=DATA)
    trainer.train()
    trainer.save_model()
    write_cache(folder, TensorActivations({"hook": DATA}), {})
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


@pytest.mark.parametrize("how", SAVINGS)
def test_an_sae_a_cache_and_a_report_are_the_same_when_saved_again(how, original, folder):
    page = burnish.report(folder).read_text(encoding="utf-8")
    assert "never fire" in page
    for path in (*folder.rglob("*.json*"), folder / "report.html"):
        path.write_bytes(SAVINGS[how](path.read_text(encoding="utf-8")))
    assert torch.equal(SAE.from_pretrained(folder)(DATA), SAE.from_pretrained(original)(DATA))
    cache = CachedActivations(folder, None)
    assert torch.equal(cache.read(cache.chunks)["hook"], DATA)
    assert burnish.report(folder).read_text(encoding="utf-8") == page


@pytest.mark.parametrize("how", SAVINGS)
def test_a_diff_knows_its_own_files_when_saved_again(how, tmp_path):
    (tmp_path / "difference-sae").mkdir()
    (tmp_path / "difference-sae" / "cfg.json").write_bytes(SAVINGS[how]('{"metadata":{"input":"difference"}}\n'))
    (tmp_path / "diff.json").write_bytes(SAVINGS[how]('{"mean_kl": 1}\n'))
    check_output_dir(tmp_path, "diff", _OWN_FILES)
    (tmp_path / "diff.json").write_bytes(SAVINGS[how]('{"mine": 1}\n'))
    with pytest.raises(BurnishError, match="was not written by `burnish diff`"):
        check_output_dir(tmp_path, "diff", _OWN_FILES)


def test_a_config_that_was_typed_by_hand(original, folder):
    edit(folder / "cfg.json", k=4.0, architecture="TopK")
    assert torch.equal(SAE.from_pretrained(folder)(DATA), SAE.from_pretrained(original)(DATA))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"apply_b_dec_to_input": "false"}, "apply_b_dec_to_input must be true or false"),
        ({"k": True}, "its k must lie between"),
        ({"metadata": "none"}, "metadata must be an object"),
        ({"metadata": {"burnish_format": "1"}}, "format must be a whole number, not '1'"),
    ],
)
def test_an_unclear_config_is_refused(changes, message, folder):
    edit(folder / "cfg.json", **changes)
    with pytest.raises(BurnishError, match=message):
        SAE.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("cfg.json", lambda content: content[:-20], r"cfg.json is not valid JSON: .* line \d+"),
        ("cfg.json", lambda content: b"[" * 100_000, "nested too deeply"),
        ("cfg.json", lambda content: b"[]", "must hold a JSON object"),
        ("sae_weights.safetensors", lambda content: content[:-20], "damaged or cut short"),
        ("sae_weights.safetensors", lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("sae_weights.safetensors", lambda content: content[:-4] + b"\xff" * 4, "not finite"),
    ],
)
def test_a_damaged_sae_is_refused_with_the_cause(name, damage, message, folder):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(BurnishError, match=message):
        SAE.from_pretrained(folder)


def test_a_damaged_cache_is_refused_with_the_cause(folder):
    first, other = {"file": "shard-00000.safetensors", "tokens": 200}, {"file": "other.safetensors", "tokens": 200}
    save_file({"hook": load_file(folder / first["file"])["hook"][:, :4].contiguous()}, folder / other["file"])
    (folder / "cut.safetensors").write_bytes((folder / first["file"]).read_bytes()[:-9])
    cut = first | {"file": "cut.safetensors"}
    for shards, message in [([], "holds none"), ([first, other], "differ in width"), ([cut], "cut.safetensors is dam")]:
        edit(folder / "activations.json", shards=shards)
        with pytest.raises(BurnishError, match=message):
            CachedActivations(folder, None)


def test_a_report_names_what_it_cannot_read(folder, caplog):
    lines = (folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_bytes(b"".join([lines[0], b"{broken\n", *lines[1:], b'{"step": 3, "lo']))
    (folder / "latents" / "sae.json").write_bytes(b"{}")
    assert "never fire" not in burnish.report(folder).read_text(encoding="utf-8")
    assert "line 2: it is not a JSON object. 1 line left out" in caplog.text and "latents are left out" in caplog.text
