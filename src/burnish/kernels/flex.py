"""Attention over a packed row in one call of torch's FlexAttention.

It compiles once for each shape of heads, precision, scale and soft cap. To that end its inputs are always fresh
contiguous tensors of two or more whole blocks that require gradients, and the sliding window is data, not code.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from burnish.kernels.attention import AttentionParams, Segment, Window, visibility
from burnish.kernels.autograd import Gradients
from burnish.kernels.devices import has_triton
from burnish.utils import recompile_limit_name
from burnish.utils.transfers import to_device

Keep = Callable[[Tensor], Callable[[], Tensor]]  # It stores a tensor, and returns a function that brings it back.
_FLEX_DEVICES = ("cuda",)
_BLOCK = 128
_MIN_WIDTH = 16  # Triton's dot takes no less.
_REQUEST = getattr(sys.modules[flex_attention.__module__], "AuxRequest", None)  # torch has had it since 2.9.
_WITH_LOGSUMEXP = {"return_aux": _REQUEST(lse=True)} if _REQUEST else {"return_lse": True}


def has_flex_attention(device: torch.device) -> bool:
    """Return whether FlexAttention's forward and backward kernels can be compiled for this kind of device."""
    return device.type in _FLEX_DEVICES and has_triton(device)


class FlexAttention:
    """The attention of one packed row. All layers share its block masks."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._length = max(-(-segments[-1].stop // _BLOCK), 2) * _BLOCK
        self._masks: dict[Window | None, list[Tensor]] = {}
        self._zeros: dict[tuple[torch.Size, torch.dtype], Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams,
        keep: Keep | None = None, saved_output: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Return the attention output. All tensors are [tokens, heads, width].

        With `keep`, activation checkpointing recomputes only the inputs, and passes the result as `saved_output`.
        """
        tensors = (query, key, value, *([] if params.sinks is None else [params.sinks]))
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [self._pad(states).requires_grad_() for states in (query, key, value)]
            if not needs_gradient:
                return self._run(inputs, params, value.shape[2]).detach()
            if keep is None:
                return self._run(inputs, params, value.shape[2])
            recomputed: list[Tensor] = []
            if saved_output is None:
                with _saving_all_but(inputs, recomputed, keep):
                    saved_output = self._run(inputs, params, value.shape[2])
            return _SaveInputs.apply(saved_output, recomputed, *inputs)

    def _pad(self, states: Tensor) -> Tensor:
        """Pad the tokens to whole blocks, which spares the kernels all bounds checks, and the width to a power of 2."""
        tokens, heads, width = states.shape
        if extra := max(1 << (width - 1).bit_length(), _MIN_WIDTH) - width:
            states = F.pad(states, (0, extra))
        kind = states.shape, states.dtype
        if kind not in self._zeros:
            self._zeros[kind] = states.new_zeros(self._length - tokens, heads, width + extra)
        return torch.cat([states, self._zeros[kind]])  # Unlike `pad`, it has one kernel, and none in backward.

    def _run(self, inputs: list[Tensor], params: AttentionParams, width: int) -> Tensor:
        if params.window not in self._masks:
            self._masks[params.window] = _to_device(_mask(self._segments, params.window, self._length), self._device)
        for states in inputs:
            torch._dynamo.mark_dynamic(states, 0)
        options = _kernel_options(self._device, max(states.shape[2] for states in inputs), inputs[0].dtype)
        sinks = None if params.sinks is None else params.sinks.to(torch.float32, copy=True).requires_grad_()
        output = _compiled()(*inputs, sinks, self._masks[params.window], params.scale, params.softcap, options)
        output = output[: self._segments[-1].stop]
        return output if output.shape[2] == width else output[..., :width]


def _mask(segments: Sequence[Segment], window: Window | None, length: int) -> list[np.ndarray]:
    """Return the `visibility`, and then BlockMask's eight tables. They come from each block's extremes."""
    first_keys, query_stops = visibility(segments, window, length)
    firsts, stops = first_keys.reshape(-1, _BLOCK, 1), query_stops.reshape(-1, _BLOCK)
    keys = np.arange(0, length, _BLOCK)
    queries = keys[:, None]
    is_seen = (firsts.min(1) < keys + _BLOCK) & (keys <= queries) & (queries < stops.max(1))
    is_full = (firsts.max(1) <= keys) & (keys < queries) & (queries + _BLOCK <= stops.min(1))
    is_partial = is_seen & ~is_full
    tables = [first_keys, query_stops]
    for marks in (is_partial, is_full, is_partial.T, is_full.T):
        tables += [marks.sum(1)[None, None], np.argsort(~marks, axis=1, kind="stable")[None, None]]
    return tables


def _to_device(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    """Copy in one transfer. The results are not views, since Dynamo guards on their bases."""
    joined = to_device(np.concatenate(arrays, axis=None, dtype=np.int32), device)
    tensors = [joined.new_empty(array.shape) for array in arrays]
    torch._foreach_copy_([tensor.view(-1) for tensor in tensors], joined.split([array.size for array in arrays]))
    for tensor in tensors:
        torch._dynamo.mark_dynamic(tensor, [dim for dim, size in enumerate(tensor.shape) if size > 1])
    return tensors


@cache
def _kernel_options(device: torch.device, width: int, dtype: torch.dtype) -> dict[str, int]:
    """Return block sizes that fit the card's shared memory. torch's own are tuned for large cards."""
    options: dict[str, int] = {"IS_DIVISIBLE": True}  # Inductor cannot see that a dynamic length is whole blocks.
    capability = torch.cuda.get_device_capability(device)
    if capability == (8, 0) or capability[0] in (9, 10):
        return options
    block_bytes = 16_384 if capability >= (8, 0) else 8_192  # A kernel holds up to six blocks, in 99 or 64 KiB.
    size = max(block_bytes // (width * dtype.itemsize), 16)
    if size < _BLOCK:
        options |= {"BLOCK_M": size, "BLOCK_N": size}
        if capability >= (8, 0) and dtype != torch.float32:  # Otherwise, backward has the smallest blocks already.
            options |= dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), size)
    return options


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None,
    mask: list[Tensor], scale: float, softcap: float | None, options: dict[str, int],
) -> Tensor:  # fmt: skip
    first_keys, query_stops, *tables = mask

    def mask_mod(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (first_keys[row] <= column) & (column <= row) & (row < query_stops[column])

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    block_mask = BlockMask((query.shape[0], key.shape[0]), *tables, (_BLOCK, _BLOCK), mask_mod)  # type: ignore[call-arg, arg-type]
    query, key, value = (states[None].transpose(1, 2) for states in (query, key, value))
    settings: dict[str, Any] = {"enable_gqa": True, "kernel_options": options}
    if sinks is not None:
        settings |= _WITH_LOGSUMEXP
    output = flex_attention(query, key, value, score_mod, block_mask, scale, **settings)
    if sinks is not None:  # A sink takes its share from all keys alike.
        output, logsumexp = output[0], getattr(output[1], "lse", output[1])
        output = (output * (logsumexp - sinks[:, None]).sigmoid()[..., None]).to(output.dtype)
    return output.transpose(1, 2).squeeze(0)


@cache
def _compiled() -> Callable[..., Tensor]:
    """Compile at the first call, because it imports Dynamo. Only the sizes that are marked as such are dynamic."""
    # Inductor cannot put a symbolic float into the kernel, and a process may meet many kinds of model.
    settings = torch._dynamo.config.patch({"specialize_float": True, recompile_limit_name(): 256})
    return settings(torch.compile(_attend, dynamic=False, fullgraph=True))


def _saving_all_but(
    inputs: list[Tensor], recomputed: list[Tensor], keep: Keep
) -> torch.autograd.graph.saved_tensors_hooks:
    """Save tensors with `keep` instead of the checkpoint. Backward takes views of the `inputs` from `recomputed`."""
    indices = {states.data_ptr(): index for index, states in enumerate(inputs)}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        index, shape, strides = indices.get(tensor.data_ptr()), tensor.shape, tensor.stride()
        return keep(tensor.detach()) if index is None else lambda: recomputed[index].as_strided(shape, strides)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


class _SaveInputs(torch.autograd.Function):
    """Saves attention's inputs as any operation would, and puts them in `recomputed` just before its backward."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, recomputed: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.recomputed = recomputed
        ctx.save_for_backward(*inputs)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        ctx.recomputed.extend(states.detach() for states in ctx.saved_tensors)
        ctx.recomputed = []  # This node outlives backward, and must not hold them.
        return grad_output, None, None, None, None
