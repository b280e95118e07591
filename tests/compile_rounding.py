"""Compiles the rounding kernel for a T4, an A100, an RTX 4090 and an H100. This needs no GPU."""

import torch

from burnish.kernels.triton.optimizer import round_with_dither

from cards import SHARED_MEMORY, compiling_for

for generation in SHARED_MEMORY:
    with compiling_for(generation) as binaries:
        for sizes in ([1], [16, 70_000], [5] * 16):
            sources = list(map(torch.zeros, sizes))
            round_with_dither([source.bfloat16() for source in sources], sources)
    print(f"sm_{generation}: {len(binaries)}")
