"""What version 1 of each format wrote must open in every later release. Never write these fixtures again.

Each run in `fixtures/v1` was stopped after its first step. `expected.json` has the losses of its unbroken run.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from burnish import SAE
from burnish.cli import main

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))


def draws_other_masks():
    torch.manual_seed(1)
    return torch.nn.functional.dropout(torch.ones(64), 0.3)[:12].eq(0).nonzero().tolist() != [[7]]


with_dropout = pytest.mark.xfail(draws_other_masks(), reason="this torch draws other dropout masks", strict=True)


@pytest.mark.parametrize("command", [pytest.param(each, marks=[with_dropout] * (each == "grpo")) for each in EXPECTED])
def test_a_version_1_run_goes_on(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    assert main([command, *EXPECTED[command]["flags"], "--resume_from_checkpoint", "true"]) == 0
    assert "checkpoint-1, after step 1" in capsys.readouterr().err
    lines = Path(command, "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx(
        EXPECTED[command]["losses"], rel=1e-4, abs=1e-6
    )


def test_a_version_1_sae_opens():
    folder = FIXTURES / "sae" / "checkpoint-1"
    torch.testing.assert_close(
        dict(SAE.from_pretrained(folder).state_dict()), load_file(folder / "sae_weights.safetensors")
    )
