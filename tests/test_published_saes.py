"""SAEs of others, from the Hub and in Gemma Scope's layouts, ours in SAELens, and `burnish latents`."""

import json
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file
from test_activations import HOOK, ROWS, make

import burnish
from burnish import SAE, BurnishError
from burnish.cli import main
from burnish.sae.files import SAEFormat, write_sae

import finished
import tiny

SHAPES = {"W_enc": (4, 8), "b_enc": (8,), "threshold": (8,), "W_dec": (8, 4), "b_dec": (4,)}
TENSORS = {
    name: torch.rand(shape, generator=torch.Generator().manual_seed(len(name))) for name, shape in SHAPES.items()
}
INPUTS = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))


def jump_relu(inputs):
    values = inputs @ TENSORS["W_enc"] + TENSORS["b_enc"]
    return (values * (values > TENSORS["threshold"])) @ TENSORS["W_dec"] + TENSORS["b_dec"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It returns a new folder of a repository, named as in the Hub's cache. `asked` lists the downloads."""

    def folder(repository, path=""):
        (place := tmp_path / f"models--{repository.replace('/', '--')}" / "snapshots" / "0" / path).mkdir(
            0o777, True, True
        )
        return place

    def download(repository, name, **options):
        if not (file := folder(repository) / name).exists():
            raise LocalEntryNotFoundError(name)
        folder.asked.append(name)
        return str(file)

    def list_files(repository, **options):
        return [str(path.relative_to(folder(repository))) for path in folder(repository).rglob("*")]

    folder.asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    return folder


def test_one_sae_of_a_repository_is_downloaded_in_the_layout_of_sae_lens_or_of_sparsify(hub):
    form = SAEFormat("jumprelu", None, False, metadata={"hook_name": HOOK})
    for layer in range(2):
        write_sae(hub("some/saes", f"blocks.{layer}"), form, TENSORS)
    for sae in (
        SAE.from_pretrained("some/saes", "blocks.1", device="cpu"),
        SAE.from_pretrained("some/saes/blocks.1", "cpu"),
    ):
        torch.testing.assert_close(sae(INPUTS), jump_relu(INPUTS))
    assert set(hub.asked) == {"blocks.1/cfg.json", "blocks.1/sae_weights.safetensors"}
    assert SAE.from_pretrained(hub("some/saes", "blocks.0"), torch.device("meta")).W_enc.is_meta
    with pytest.raises(BurnishError, match=r"no SAE at 'block.1'. It has 2, such as blocks.1"):
        SAE.from_pretrained("some/saes", "block.1")
    theirs = {"encoder.weight": TENSORS["W_enc"].T.contiguous(), "encoder.bias": TENSORS["b_enc"]}
    save_file(theirs | {name: TENSORS[name] for name in ("W_dec", "b_dec")}, hub("a/b", "layers.3") / "sae.safetensors")
    (hub("a/b", "layers.3") / "cfg.json").write_text('{"k": 2}', encoding="utf-8")
    assert SAE.from_pretrained("a/b", "layers.3").hook_name == "layers.3"


@pytest.mark.parametrize(
    ("name", "path", "model", "hook"),
    [
        ("2b-pt-res", "layer_12/width_16k/average_l0_82", "2b", "blocks.12.hook_resid_post"),
        ("9b-it-res", "embedding/width_4k/average_l0_6", "9b-it", "blocks.0.hook_resid_pre"),
        ("9b-pt-att", "layer_3/width_16k/average_l0_37", "9b", "blocks.3.attn.hook_z"),
        ("2b-pt-mlp", "layer_0/width_65k/average_l0_12", "2b", "blocks.0.hook_mlp_out"),
    ],
)
def test_gemma_scope(name, path, model, hook, hub):
    np.savez(
        hub(f"google/gemma-scope-{name}", path) / "params.npz", **{key: each.numpy() for key, each in TENSORS.items()}
    )
    sae, scale = (
        SAE.from_pretrained(f"google/gemma-scope-{name}", f"{path}/params.npz"),
        1 + path.startswith("embedding"),
    )
    assert (sae.form.metadata["model_name"], sae.hook_name) == (f"google/gemma-2-{model}", hook)
    torch.testing.assert_close(sae(scale * INPUTS), scale * jump_relu(INPUTS))


def test_gemma_scope_2_and_a_damaged_file(hub):
    folder, skip = hub("google/gemma-scope-2-270m-pt", "transcoder/layer_5_width_16k_affine"), torch.rand(4, 4)
    tensors = {name.lower(): values for name, values in TENSORS.items()} | {"affine_skip_connection": skip}
    save_file(tensors, folder / "params.safetensors")
    points = {"in": "pre_feedforward_layernorm", "out": "post_feedforward_layernorm"}
    config = {f"hf_hook_point_{side}": f"model.layers.5.{name}.output" for side, name in points.items()}
    for _ in range(2):
        metadata = (sae := SAE.from_pretrained(folder)).form.metadata
        assert metadata["model_name"] == "google/gemma-3-270m"
        assert (sae.hook_name, metadata["hook_name_out"]) == ("blocks.5.mlp.hook_in", "blocks.5.hook_mlp_out")
        torch.testing.assert_close(sae(INPUTS), jump_relu(INPUTS) + INPUTS @ skip)
        (folder / "config.json").write_text(json.dumps(config | {"model_name": "gemma-v3-270m-pt"}), encoding="utf-8")
    for content in (b"", b"PK\x03\x04", b"<html>"):
        (folder / "params.npz").write_bytes(content)
        with pytest.raises(BurnishError, match="damaged"):
            SAE.from_pretrained(folder)


def test_half_precision_is_decoded():
    sae = SAE(SAEFormat("jumprelu", None, False), TENSORS)
    latents = sae.encode(INPUTS).bfloat16()
    assert torch.equal(sae.decode(latents), sae.decode(latents.float()))
    assert sae.bfloat16().decode(latents.float()).dtype == torch.bfloat16


SPELLINGS = [
    (HOOK, "AutoModelForCausalLM", "model.layers.0"),
    ("layers.1.mlp", "AutoModelForCausalLM", "model.layers.1.mlp"),
    ("blocks.1.hook_z", "TransformerBridge", "blocks.1.attn.hook_z"),
    ("blocks.1.hook_resid_mid", "TransformerBridge", "blocks.1.hook_resid_mid"),
    ("model.layers.0.mlp.down_proj:input", "TransformerBridge", "blocks.0.mlp.hook_post"),
]


@pytest.mark.parametrize(("hook", "model_class", "written"), SPELLINGS)
def test_the_config_names_the_hook_as_its_class_of_model_does(hook, model_class, written, llama, tmp_path):
    make(tmp_path, llama, hook_name=hook).save_model()
    metadata = json.loads((tmp_path / "cfg.json").read_bytes())["metadata"]
    assert (metadata["model_class_name"], metadata["hook_name"]) == (model_class, written)
    assert SAE.from_pretrained(tmp_path).hook_name == hook
    assert (tmp_path / "sae_weights.safetensors").stat().st_mode == (tmp_path / "cfg.json").stat().st_mode


@pytest.mark.peers
@pytest.mark.parametrize("hook", [hook for hook, *_ in SPELLINGS])
def test_sae_lens_runs_the_model_of_our_sae(hook, llama, tmp_path):
    from sae_lens import SAE as TheirSAE
    from sae_lens.load_model import load_model

    (trainer := make(tmp_path, llama, hook_name=hook)).save_model()
    theirs, source = TheirSAE.load_from_disk(tmp_path), trainer.train_examples.split(1)[0]
    metadata = theirs.cfg.metadata
    model = load_model(metadata.model_class_name, metadata.model_name, "cpu", metadata.model_from_pretrained_kwargs)
    cache = model.run_with_cache(torch.tensor(source.contexts[0].ids).long()[None], names_filter=metadata.hook_name)[1]
    expected = trainer.sae.encode(source.read(source.chunks)[hook])
    torch.testing.assert_close(theirs.encode(cache[metadata.hook_name])[0, 1:], expected, atol=1e-4, rtol=0)


def test_evaluation_and_top_examples_come_from_all_over_a_file(llama, tmp_path, capsys):
    rows = [{"text": f"{index} " + tiny.words(20, index)} for index in range(200)]
    trainer = make(tmp_path / "sae", llama, rows, eval_tokens=300, max_steps=2)
    trainer.train()
    trainer.save_model()
    contexts = json.loads((tmp_path / "sae" / "latents" / "sae.json").read_bytes())["contexts"]
    numbers = [int("".join(texts[1:]).split()[0]) for texts in contexts if texts[1].isdigit()]
    assert min(numbers) < 70 and max(numbers) > 130
    assert not set(trainer.eval_examples[""].chunks) & set(trainer.train_examples.chunks)
    charts = burnish.report(tmp_path / "sae").read_text(encoding="utf-8").partition("<details")[0]
    assert "Recovered loss" in charts and "Dead latents" in charts


def test_latents_lists_what_a_text_or_a_file_turns_on(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trainer, outputs = make("sae", llama, eval_tokens=500), []
    trainer.train()
    trainer.save_model()
    with (
        (model := finished.opened(llama)).model.layers[0].register_forward_hook(lambda *given: outputs.append(given[2]))
    ):
        model(torch.tensor([[1, *tiny.tokenizer().encode("bcd\x1b")]]))
    latents = trainer.sae.encode(outputs[0][0, 1:])
    found = burnish.find_latents("sae", "bcd\x1b", num_latents=64)
    assert {each["latent"] for each in found} == set(latents.any(0).nonzero()[:, 0].tolist())
    for each in found:
        assert each["mean_activation"] == pytest.approx(latents[:, each["latent"]].mean().item(), rel=1e-3)
        assert each["found"][0]["token"] == "bcd\x1b"[latents[:, each["latent"]].argmax()]
        assert bool(each["examples"]) == (each["density"] > 0)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)), encoding="utf-8")
    Path("one.csv").write_text("Text\nbcd\x1b\n", encoding="utf-8")
    capsys.readouterr()
    assert main(["latents", "sae", "--find", "bcd\x1b"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"Latent {found[0]['latent']} fires") and "[[" in printed and "\x1b" not in printed
    assert main(["latents", "sae", "--find", "one.csv"]) == 0 and capsys.readouterr().out == printed
    assert not burnish.find_latents("sae", "b", hook_name="model.layers.1")[0]["examples"]
    unbegun = SAE(
        replace(trainer.sae.form, metadata=trainer.sae.form.metadata | {"prepend_bos": False}), trainer.sae.state_dict()
    )
    assert burnish.find_latents(unbegun, "b")[0]["found"][0]["token"] == "b"
    Path("sae/latents/sae.json").unlink()
    assert not burnish.find_latents("sae", "b")[0]["examples"]
    assert main(["latents", "sae", "--find", "b", "--dataset_name", "rows.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["examples"][0]["token"] == "b"
    assert [main(["latents", "sae", *flags]) for flags in ([], ["--find", " "], ["--dataset_name", "rows.jsonl"])] == [
        2,
        2,
        0,
    ]
