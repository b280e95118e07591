"""Triton's own compiler and cache for a card that is not there. The process must not have TRITON_INTERPRET set."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

# The bytes that a block may have on a T4, an A100, an RTX 4090 or L4, and an H100.
SHARED_MEMORY = {75: 65_536, 80: 166_912, 89: 101_376, 90: 232_448}


@contextmanager
def compiling_for(generation):
    """Compile each kernel that the block launches, specialized as on a card, and run none.

    Yield a dict of the distinct binaries by their hashes. Each must fit the card's shared memory.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: generation,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", generation, 32),
    )
    binaries, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY[generation], binary.name
        binaries[binary.hash] = binary

    with (
        patch.object(jit, "driver", SimpleNamespace(active=driver)),
        patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield binaries
