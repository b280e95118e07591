"""Folders that SAELens wrote before version 6."""

import json

import pytest
import torch
from safetensors.torch import save_file

from burnish import SAE, BurnishError


def open_sae(folder, **config):
    torch.manual_seed(0)
    shapes = {"W_enc": (4, 8), "b_enc": (8,), "W_dec": (8, 4), "b_dec": (4,)}
    save_file({name: torch.randn(shape) for name, shape in shapes.items()}, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"d_in": 4, "d_sae": 8} | config), encoding="utf-8")
    return SAE.from_pretrained(folder)


def test_hook_point_is_the_hooks_name(tmp_path):
    assert open_sae(tmp_path, hook_point="blocks.1.hook_resid_pre").hook_name == "blocks.1.hook_resid_pre"


@pytest.mark.parametrize("scaling", [True, "expected_average_only_in"])
def test_an_sae_of_scaled_activations_warns_until_it_has_its_factor(scaling, tmp_path, caplog):
    unscaled = open_sae(tmp_path, normalize_activations=scaling)
    assert "Add its norm_scaling_factor" in caplog.text
    caplog.clear()
    scaled, inputs = open_sae(tmp_path, normalize_activations=scaling, norm_scaling_factor=0.3), torch.randn(5, 4)
    assert not caplog.text
    torch.testing.assert_close(scaled.encode(inputs), unscaled.encode(0.3 * inputs))
    torch.testing.assert_close(scaled(inputs), unscaled(0.3 * inputs) / 0.3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"normalize_activations": True, "norm_scaling_factor": 0}, "must be a positive number"),
        (
            {"normalize_activations": True, "norm_scaling_factor": 2, "architecture": "transcoder"},
            "was scaled",
        ),
        ({"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 2, "signed": True}}, "'abstopk' is unknown"),
    ],
)
def test_what_would_give_wrong_latents_is_refused(config, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        open_sae(tmp_path, **config)
