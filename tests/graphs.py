"""CUDA graphs on a CPU: a capture records each operation with its very tensors, and changes nothing.

As on a card, a replay sees no Python, so a number or a tensor that a step makes on the host would go stale.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from burnish.kernels.triton import paged

_READS = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.item)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in _READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        call = partial(function, *args, **kwargs or {})
        if function._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        outputs = call()
        self.steps.append(call if function._schema.is_mutable else partial(_write, outputs, call))
        return outputs

    def replay(self):
        for step in self.steps:
            step()

    def pool(self):
        return None


def _write(outputs, call):
    for target, source in zip(tree_leaves(outputs), tree_leaves(call()), strict=True):
        if torch.is_tensor(target) and target.data_ptr() != source.data_ptr():
            target.copy_(source)


@contextmanager
def _capture(graph, **options):
    def launch(kernel, *arguments, **constants):
        graph.steps.append(partial(run, kernel, *arguments, **constants))
        with _disable_current_modes():
            graph.steps[-1]()

    run = paged.launch
    with patch.object(paged, "launch", launch), graph:
        yield
    for tensor, values in reversed(graph.overwritten):
        tensor.copy_(values)


def simulate(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", _capture)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in ("current_stream", "synchronize", "empty_cache", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: None)
