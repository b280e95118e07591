import os

import pytest
import torch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.accelerator.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)  # Tiny models gain nothing from more, and test processes run side by side.

import tiny  # noqa: E402 (it imports triton, which reads its variable once)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["BURNISH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny model with its tokenizer."""
    return tiny.save(tmp_path_factory.mktemp("llama"))


# These modules test burnish's own logic, on library calls that the other modules make too.
_SAME_AT_ANY_VERSION = ("activations", "launch", "manual", "online", "planner", "preference", "resume", "sae", "verify")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark what a dependency's version can break: the first quick case of each test, outside those modules."""
    seen = set()
    for item in items:
        is_quick = not any(item.get_closest_marker(name) for name in ("slow", "peers", "gpu", "vllm"))
        if is_quick and item.function not in seen and item.path.stem.removeprefix("test_") not in _SAME_AT_ANY_VERSION:
            seen.add(item.function)
            item.add_marker(pytest.mark.floors)
