"""The five functions of `tiles` for a CPU. Those of log-probabilities are one matmul and one kernel in C each."""

import torch
from torch import Tensor

from burnish.kernels.head import Distribution, LMHead
from burnish.kernels.native.library import library
from burnish.kernels.tiles import divergence_gradient as divergence_gradient
from burnish.kernels.tiles import divergence_sums as divergence_sums
from burnish.kernels.tiles import softmax_sums as softmax_sums

_MANY_LOGITS = 1 << 13  # With fewer, a second thread costs more than it saves.


def statistics(head: LMHead, hidden: Tensor, tile: slice, targets: Tensor) -> Tensor:
    return _run("statistics", hidden.new_empty(6, len(hidden), dtype=torch.float32), head, hidden, tile, targets)


def score_gradient(
    model: Distribution, tile: slice, targets: Tensor, entropy: Tensor,
    grad_logps: Tensor, grad_entropy: Tensor | None, grad_mean: Tensor | None = None,
) -> Tensor:  # fmt: skip
    values = model.gradient_terms(entropy, grad_logps, grad_entropy, grad_mean).float()
    out = model.hidden.new_empty(len(model.hidden), tile.stop - tile.start)
    return _run("score_gradient", out, model.head, model.hidden, tile, targets, values)


def _run(name: str, out: Tensor, head: LMHead, hidden: Tensor, tile: slice, targets: Tensor, *values: Tensor) -> Tensor:
    x, stride, bias, *factors = head.kernel_arguments(hidden, tile)
    x, targets = x.to(hidden.dtype), targets.long().contiguous()  # Autocast may have chosen another dtype.
    threads = torch.get_num_threads() if x.numel() >= _MANY_LOGITS else 1
    scratch = bias.new_empty(threads, len(bias))
    pointers = (each.data_ptr() for each in (out, scratch, targets, *values))
    arguments = len(x), tile.start, len(bias), x.data_ptr(), stride, bias.data_ptr(), *factors, threads
    getattr(library("head", x.dtype), name)(*pointers, *arguments)
    return out
