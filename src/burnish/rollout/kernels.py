"""The kernels of a decoding step: Triton's on a GPU, those in C on a CPU, and torch's where neither can be had."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from burnish.kernels.devices import has_triton
from burnish.kernels.native import library
from burnish.kernels.native import paged as native
from burnish.kernels.paged import PAGE_SIZE, PagedAttention, PageTable, part_tables
from burnish.kernels.paged_tiles import HeadShape, TiledAttention
from burnish.models.probes import AttentionCall
from burnish.models.runner import ModelRunner
from burnish.models.tolerances import is_close
from burnish.rollout.weights import packed_linear
from burnish.utils import first_line, logger
from burnish.utils.seeds import random_tensors
from burnish.utils.transfers import to_device


class DecodingKernels:
    """Chooses them for a model's attention `calls`, and checks them against torch's."""

    def __init__(self, runner: ModelRunner, calls: Mapping[nn.Module, AttentionCall]) -> None:
        self._device, self._calls = runner.device, set(calls.values())
        self.dtype = next((call.dtype for call in self._calls), next(runner.embeddings.parameters()).dtype)
        self._covers_mlps = runner.fused is not None and runner.fused.covers_all_mlps and not runner.sharded.is_sharded
        # It makes a step's attention from `part_tables`. Without it, a step has no fixed shapes.
        self.attention: Callable[..., PagedAttention] | None = None
        self.is_triton = self.is_native = False
        if not (runner.fused or runner.compiled):
            return
        try:
            self._choose()
            if self.attention is not None:
                for call in self._calls:
                    self._check(call)
        except Exception as error:  # A compiler or a driver can fail in any way.
            kind = "Triton's attention and CUDA graphs" if has_triton(self._device) else "its kernels in C"
            logger.info(f"The sampler runs without {kind}, which is slower: {first_line(error)}.")
            self.attention, self.is_triton, self.is_native = None, False, False

    @cached_property
    def are_invariant(self) -> bool:
        """Whether they round a row alike in any batch. torch's activation functions may not, at a vector's end."""
        if not (self.is_native and self._covers_mlps):
            return False
        inputs, weight = (each.to(self.dtype) for each in random_tensors((16, 576), (200, 576)))
        multiply = packed_linear([weight], None, None)
        return torch.equal(multiply(inputs), torch.cat([multiply(row[None]) for row in inputs]))

    def allocate_pages(self, call: AttentionCall, pages: int) -> list[Tensor]:
        """Return a layer's zeroed keys and values."""
        _, (heads, width), (_, value_width) = call.shapes
        if self.is_native:
            return native.allocate_pages(pages, heads, (width, value_width), call.dtype)
        empty = torch.empty(0, dtype=call.dtype, device=self._device)
        return [empty.new_zeros(pages, heads, PAGE_SIZE, size) for size in (width, value_width)]

    def tiles(self, table: PageTable) -> TiledAttention:
        shapes = {HeadShape(call.shapes[0][0], call.shapes[1][0]) for call in self._calls}
        return TiledAttention(table, shapes, {call.params.window for call in self._calls}, self._device)

    def _choose(self) -> None:
        if has_triton(self._device):
            from burnish.kernels.triton.paged import TritonAttention

            self.attention, self.is_triton = TritonAttention, True
        elif self._device.type == "cpu" and library.macros():
            self.attention, self.is_native = native.NativePagedAttention, True

    def _check(self, call: AttentionCall) -> None:
        """Two rows share a prompt, and one is alone."""
        assert self.attention is not None
        table = PageTable(np.array([[1, 2, 3, 0], [1, 2, 4, 5], [6, 0, 0, 0]]), *np.array([[20, 20, 0], [40, 50, 3]]))
        outputs = []
        for backend in (
            self.attention(*(to_device(each, self._device) for each in part_tables(table, 3))),
            self.tiles(table),
        ):
            generator, pages = torch.Generator().manual_seed(0), self.allocate_pages(call, 7)
            inputs = [pages[0].new_empty(3, *shape) for shape in call.shapes]
            query, key, value, keys, values = (
                tensor.copy_(torch.randn(tensor.shape, generator=generator)) for tensor in (*inputs, *pages)
            )
            outputs.append(backend.attend(query, key, value, keys, values, call.params))
        if not is_close(outputs[0], outputs[1]):
            raise ArithmeticError("their results differ from the plain ones")
