import gc
import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(100_000)  # Tracing and building models make many objects and little garbage.


def pytest_collectstart():
    """The process that deals out the tests collects none, and its workers would have to wait for torch's import."""
    import torch

    if not torch.accelerator.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # triton reads it once, when it is imported.
    torch.set_num_threads(1)  # Tiny models gain nothing from more, and test processes run side by side.


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["BURNISH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_environment():
    """The command exports variables for `--accelerate_config` and a recipe's `env`, which later tests must not see."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def few_charts(monkeypatch, request):
    """A chart takes a quarter of a second to render, so only the test in a browser renders them."""
    if "report" in request.node.nodeid:
        monkeypatch.setattr("burnish.tools.report._MAX_OTHER_CHARTS", 1)
        if "opened" not in request.fixturenames:
            monkeypatch.setattr("burnish.tools.charts._data_url", lambda axes: "data:,")


@pytest.fixture
def fresh_kernels():
    """The kernels in C are loaded and checked anew, in this test and after it."""
    from burnish.kernels import rounding, tiles
    from burnish.kernels.native import attention, library, matmul, optimizer, topk

    def forget():
        checks = attention._works, matmul._works, optimizer._works, rounding.select_rounding, tiles.select_backend
        for function in (library.macros, library.library, topk._works, *checks):
            function.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture
def no_compiler(fresh_kernels):
    @contextmanager
    def block():
        fresh_kernels()
        with patch.dict(os.environ, CC="no-such-compiler"):
            yield
        fresh_kernels()

    return block


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny model with its tokenizer."""
    import tiny

    return tiny.save(tmp_path_factory.mktemp("llama"))


# These modules test burnish's own logic, on library calls that the other modules make too.
_SAME_AT_ANY_VERSION = ("activations", "launch", "manual", "online", "planner", "preference", "resume", "sae", "verify")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark what a dependency's version can break: the first quick case of each test, outside those modules."""
    gc.freeze()  # The libraries' million objects would otherwise be scanned again and again.
    seen = set()
    for item in items:
        is_quick = not any(item.get_closest_marker(name) for name in ("slow", "peers", "gpu", "vllm"))
        if is_quick and item.function not in seen and item.path.stem.removeprefix("test_") not in _SAME_AT_ANY_VERSION:
            seen.add(item.function)
            item.add_marker(pytest.mark.floors)


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report frozen objects as leaks.
