import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from burnish.utils.imports import TORCH_FLOOR

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
FLOORS = {
    requirement.name: next(Version(part.version) for part in requirement.specifier if part.operator == ">=")
    for requirement in map(Requirement, PROJECT["dependencies"])
}


def test_the_floor_that_is_checked_is_the_declared_one():
    assert FLOORS["torch"].release[:2] == TORCH_FLOOR


@pytest.mark.skipif("BURNISH_AT_FLOORS" not in os.environ, reason="for the job that installs the floors")
def test_exactly_the_floors_are_installed():
    assert torch.__version__.partition("+")[0] == "2.6.0"
    assert {name: Version(Version(metadata.version(name)).public) for name in FLOORS} == FLOORS


@pytest.mark.parametrize(
    "code",
    [
        "from burnish import SFTTrainer",
        "import burnish.kernels",
        "import burnish.memory",
        "from burnish.cli import main; main(['sft'])",
    ],
)
def test_an_older_torch_gets_one_clear_message(code):
    old = "import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__='2.5.1+cu121'); "
    error = subprocess.run([sys.executable, "-c", old + code], capture_output=True, text=True).stderr
    assert "burnish needs torch 2.6 or later, but this is 2.5." in error and "AttributeError" not in error
