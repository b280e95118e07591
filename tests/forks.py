"""New processes for tests. Importing torch is most of their cost, so they fork from a server that has done it once."""

import gc
import multiprocessing
import os
import sys
from importlib import import_module

import pytest

CONTEXT = multiprocessing.get_context("forkserver")
_TRAINERS = [f"burnish.trainers.{name}" for name in ("sft", "dpo", "grpo", "sae")]
_TORCH = ["torch.distributed.fsdp", "torch.distributed.tensor.parallel", "torch._dynamo"]
CONTEXT.set_forkserver_preload(["pytest", *_TRAINERS, *_TORCH, "transformers.models.llama.modeling_llama"])
same_server = pytest.mark.xdist_group("forks")  # Otherwise every worker of pytest would start a server of its own.


def start(module, function, *arguments, environment=()):
    """Call a function in a new process. It is given by name, so that only that process imports its module."""
    process = CONTEXT.Process(target=_call, args=(module, function, arguments, os.environ | dict(environment)))
    process.start()
    return process


def run(module, function, *arguments):
    """Do the same, wait for the process, and fail if it does. Its traceback goes to stderr."""
    process = start(module, function, *arguments)
    process.join()
    assert process.exitcode == 0


def _call(module, function, arguments, environment):
    gc.freeze()  # A collection would copy every page that the server's objects lie in.
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["torch"].set_num_threads(1)
    getattr(import_module(module), function)(*arguments)
