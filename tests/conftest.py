import os

import pytest
import torch

import tiny

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.accelerator.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)  # tiny models gain nothing from more, and test processes run side by side


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["BURNISH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny model with its tokenizer."""
    return tiny.save(tmp_path_factory.mktemp("llama"))
