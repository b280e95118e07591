"""Builds each Triton program for two generations of GPU, which needs none, with the arguments that it really gets."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from burnish.kernels import tiles_triton
from burnish.kernels.head import LMHead, Side

_TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64", int: "i32", float: "fp32"}


def build(program, out, tile, *arguments):
    values = dict(zip(program.arg_names, (out, len(out), tile.stop, *arguments, 1024), strict=True))
    constants = {name: value for name, value in values.items() if name.isupper()}
    types = {name: _TYPES[getattr(each, "dtype", type(each))] for name, each in values.items() if name not in constants}
    if tuple(map(int, triton.__version__.split(".")[:2])) > (3, 2):
        types = {name: types.get(name, "constexpr") for name in values}
    for generation in (80, 90):
        assert triton.compile(ASTSource(program, types, constants), target=GPUTarget("cuda", generation, 32)).asm[
            "cubin"
        ]
        print(program.__name__, f"sm_{generation}")
    return out


tiles_triton._launch = build
tile, row, targets = slice(0, 9), torch.zeros(2), torch.arange(2)
plain, capped = (
    Side(head, torch.zeros(2, 9, dtype=dtype), torch.zeros(2, 2))
    for head, dtype in ((LMHead(), torch.bfloat16), (LMHead(softcap=2.0), torch.float32))
)
for side in (plain, capped):
    tiles_triton.statistics(side.head, side.hidden, tile, targets)
    tiles_triton.score_gradient(side, tile, targets, row, row, row)
for beta, sides in ((0, (plain, capped)), (0.5, (capped, plain)), (1, (plain, plain))):
    tiles_triton.divergence_sums(*sides, tile, beta)
    tiles_triton.divergence_gradient(*sides, tile, beta, row, row)
