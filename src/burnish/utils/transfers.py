"""Copies between the host and a device that do not wait for the work that is queued on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

STREAM_DEVICES = ("cuda", "xpu")  # These have streams and pinned memory. On others, every copy waits.


def has_streams(device: torch.device) -> bool:
    """Return whether copies to and from this kind of device can be queued."""
    return device.type in STREAM_DEVICES


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Return `values` on `device`. The caller may change them at once."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if not (tensor.is_cpu and has_streams(device)):
        return tensor.to(device)
    # torch reuses pinned memory only when its copies have finished.
    return _pinned(tensor.shape, tensor.dtype).copy_(tensor).to(device, non_blocking=True)


def indices_to_device(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return one-dimensional arrays of whole numbers as int64 tensors on `device`, in one copy."""
    # Each begins at a multiple of 16 bytes, because Triton compiles a kernel again for another alignment.
    starts = np.cumsum([0, *(len(array) + len(array) % 2 for array in arrays)]).tolist()
    parts = [slice(start, start + len(array)) for start, array in zip(starts, arrays, strict=False)]
    joined = np.zeros(starts[-1], np.int64)
    for part, array in zip(parts, arrays, strict=True):
        joined[part] = array
    moved = to_device(joined, device)
    return [moved[part].data for part in parts]  # torch.compile would guard on the base of a view.


class HostCopy:
    """A tensor's present values on their way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._event = None
        if has_streams(tensor.device):
            self._values = _pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
            self._event = torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()
        else:
            self._values = tensor.to("cpu", copy=True)

    def read(self) -> Tensor:
        """Wait for the copy, but not for the work that was queued behind it."""
        if self._event is not None:
            self._event.synchronize()
        return self._values


def pinned_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return contiguous fp32 tensors of these shapes in pinned memory, without values.

    torch rounds each pinned block up to a power of two, so they share a few blocks of such sizes.
    """
    remaining, block, pinned = sum(tensor.numel() for tensor in tensors), torch.empty(0), {}
    for index in sorted(range(len(tensors)), key=lambda index: -tensors[index].numel()):
        size = tensors[index].numel()
        if size > len(block):
            block = _pinned([1 << max((size - 1).bit_length(), remaining.bit_length() - 1)], torch.float32)
        pinned[index] = block[:size].view(tensors[index].shape).data  # `.data` has its own version counter.
        block, remaining = block[size:], remaining - size
    return [pinned[index] for index in range(len(tensors))]


def _pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
