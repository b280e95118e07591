"""The kernels of a decoding step: Triton's on a GPU, those in C on a CPU, and torch's where neither can be had."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from burnish.kernels import native
from burnish.kernels.devices import has_triton
from burnish.kernels.paged import PAGE_SIZE, PagedAttention, PageTable, part_tables
from burnish.kernels.paged_tiles import HeadShape, TiledAttention
from burnish.models.layer_forms import random_tensors
from burnish.models.native_layers import NativeLayers
from burnish.models.probes import AttentionCall
from burnish.models.runner import ModelRunner
from burnish.models.tolerances import is_close
from burnish.rollout.weights import packed_linear
from burnish.utils import first_line, logger
from burnish.utils.transfers import to_device


class DecodingKernels:
    """Chooses them for a model's attention `calls`, and checks them against torch's."""

    def __init__(self, runner: ModelRunner, calls: Mapping[nn.Module, AttentionCall]) -> None:
        self._device, self._calls = runner.device, set(calls.values())
        self.dtype = next((call.dtype for call in self._calls), next(runner.embeddings.parameters()).dtype)
        self._layers: NativeLayers | None = None
        # It makes a step's attention from `part_tables`. Without it, a step has no fixed shapes.
        self.attention: Callable[..., PagedAttention] | None = None
        self.is_triton = self.is_native = False
        if not (runner.fused or runner.compiled):
            return
        try:
            self._choose(runner)
            if self.attention is not None:
                for call in self._calls:
                    self._check(call)
        except Exception as error:  # A compiler or a driver can fail in any way.
            kind = "Triton's attention and CUDA graphs" if has_triton(self._device) else "its kernels in C"
            logger.info(f"The sampler runs without {kind}, which is slower: {first_line(error)}.")
            self.attention, self._layers, self.is_triton, self.is_native = None, None, False, False

    @cached_property
    def are_invariant(self) -> bool:
        """Whether they round a row alike in any batch. torch's activation functions may not, at a vector's end."""
        if self._layers is None or not self._layers.covers_mlps:
            return False
        inputs, weight = (each.to(self.dtype) for each in random_tensors((16, 576), (200, 576)))
        multiply = packed_linear(weight, None, None, is_native=True)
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

    def layers(self) -> AbstractContextManager[None]:
        """Use the kernels for the rest of a layer inside the block, if there are any beside those of training."""
        return nullcontext() if self._layers is None else self._layers.active()

    def _choose(self, runner: ModelRunner) -> None:
        if has_triton(self._device):
            from burnish.kernels.triton.paged import TritonAttention

            self.attention, self.is_triton = TritonAttention, True
        elif self._device.type == "cpu":
            self.attention, self.is_native = native.NativeAttention, True
            _check_packed_linear(self.dtype)
            if runner.fused and not runner.sharded.is_sharded:
                self._layers = NativeLayers(runner.layers, self.dtype)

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


def _check_packed_linear(dtype: torch.dtype) -> None:
    """The layers' copies are also compared with the model, but the head's is not."""
    inputs, weight, bias = (each.to(dtype) for each in random_tensors((11, 40), (45, 40), (45,)))
    expected = inputs.float() @ weight.float().T + bias
    if native.PackedLinear.suits(weight) and not is_close(native.PackedLinear(weight, bias)(inputs), expected, dtype):
        raise ArithmeticError("their results differ from the plain ones")
