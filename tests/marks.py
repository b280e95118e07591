"""Marks for tests that need Triton or a GPU."""

import os
from importlib.util import find_spec

import pytest
import torch

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs triton")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_accelerator = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
interpreted = pytest.mark.skipif(torch.accelerator.is_available(), reason="Triton compiles here")
on_gpu, on_cuda = [pytest.mark.gpu, needs_accelerator], [pytest.mark.gpu, needs_cuda]


def compiling_environment():
    """Return the variables for a process in which Triton compiles its kernels."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
