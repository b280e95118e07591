"""Compiles the fused layers and an SAE's kernels for a card, in real shapes and at many lengths, and counts them."""

import sys

import torch

from burnish.kernels.triton import layers, sparse

from cards import compiling_for

generation = int(sys.argv[1])


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float16 if generation < 80 else torch.bfloat16, requires_grad=True)


def run(tokens):
    outputs = [
        layers.rms_norm(zeros(1, tokens, 8192), zeros(8192), 1e-5, 0.0),
        layers.rms_norm(zeros(1, tokens, 4, 128), zeros(128).detach(), 1e-6, 1.0),
        layers.rotate(zeros(1, tokens, 12, 128).transpose(1, 2), *zeros(2, 1, tokens, 128).detach()),
        layers.rotate(zeros(1, tokens, 32, 80).transpose(1, 2), *zeros(2, 1, tokens, 32).detach()),
        layers.gated(zeros(1, tokens, 8960), zeros(1, tokens, 8960), "silu", zeros(1, 8960)),
        layers.gated(*zeros(1, tokens, 2 * 6912).chunk(2, dim=-1), "gelu_tanh"),
    ]
    torch.autograd.backward(outputs, [torch.zeros(output.shape, dtype=output.dtype) for output in outputs])
    rows, indices = torch.zeros(tokens, 2304), torch.zeros(64 * tokens, dtype=torch.long)
    for entries, adds in ((indices, False), (indices[:tokens], True)):
        sparse.sum_rows(rows, rows, entries, entries.float(), indices, adds)
    sparse.dot_rows(rows, indices, rows, indices)
    sparse.remove_parallel(rows, rows)
    sparse.normalize(rows)


with compiling_for(generation) as binaries:
    run(7)
    count = len(binaries)
    for tokens in (1, 16, 129):
        run(tokens)
    assert len(binaries) == count == 17, len(binaries)
print(count)
