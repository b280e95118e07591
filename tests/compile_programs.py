"""Compiles the head's Triton kernels for the cards that are named, such as 75 and 90. This needs no GPU."""

import sys

import torch

from burnish.kernels.head import Distribution, LMHead
from burnish.kernels.triton import head as backend

from cards import compiling_for

tile, row, targets = slice(0, 9), torch.zeros(2), torch.arange(2)
for generation in map(int, sys.argv[1:]):
    half = torch.float16 if generation < 80 else torch.bfloat16
    plain = Distribution(LMHead(), torch.zeros(2, 9, dtype=half), torch.zeros(2, 2))
    capped = Distribution(LMHead(softcap=2.0), torch.zeros(2, 9), torch.zeros(2, 2))
    with compiling_for(generation) as binaries:
        for model in (plain, capped):
            backend.statistics(model.head, model.hidden, tile, targets)
            backend.score_gradient(model, tile, targets, row, row, row)
        for beta, models in ((0, (plain, capped)), (0.5, (capped, plain)), (1, (plain, plain))):
            backend.divergence_sums(*models, tile, beta)
            backend.divergence_gradient(*models, tile, beta, row, row)
    print(f"sm_{generation}: {len(binaries)}")
