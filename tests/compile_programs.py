"""Compiles every Triton kernel, with its real arguments, for two GPU generations. This needs no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from burnish.kernels import triton as backend
from burnish.kernels.head import Distribution, LMHead

_TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64", int: "i32", float: "fp32"}


def compile_kernel(kernel, out, tile, *arguments):
    values = dict(zip(kernel.arg_names, (out, len(out), tile.stop, *arguments, 1024), strict=True))
    constants = {name: value for name, value in values.items() if name.isupper()}
    types = {name: _TYPES[getattr(value, "dtype", type(value))] for name, value in values.items() if not name.isupper()}
    if tuple(map(int, triton.__version__.split(".")[:2])) > (3, 2):
        types = {name: types.get(name, "constexpr") for name in values}
    for generation in (80, 90):
        compiled = triton.compile(ASTSource(kernel, types, constants), target=GPUTarget("cuda", generation, 32))
        assert compiled.asm["cubin"]
        print(kernel.__name__, f"sm_{generation}")
    return out


backend._launch = compile_kernel
tile, row, targets = slice(0, 9), torch.zeros(2), torch.arange(2)
plain = Distribution(LMHead(), torch.zeros(2, 9, dtype=torch.bfloat16), torch.zeros(2, 2))
capped = Distribution(LMHead(softcap=2.0), torch.zeros(2, 9), torch.zeros(2, 2))
for model in (plain, capped):
    backend.statistics(model.head, model.hidden, tile, targets)
    backend.score_gradient(model, tile, targets, row, row, row)
for beta, models in ((0, (plain, capped)), (0.5, (capped, plain)), (1, (plain, plain))):
    backend.divergence_sums(*models, tile, beta)
    backend.divergence_gradient(*models, tile, beta, row, row)
