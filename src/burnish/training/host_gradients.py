"""Gradients that are summed in host memory, while the host neither waits for the device nor does the additions."""

from collections import deque
from typing import Self

import torch
from torch import Tensor

from burnish.distributed import RankGroup
from burnish.distributed.world import buckets
from burnish.utils.modules import GradientBuffer

PIECE = 1 << 23  # The device holds this many fp32 values of the host's at a time.
_MAX_PENDING_BYTES = 1 << 27  # The backward pass may be this far ahead of the copies.


class HostGradients:
    """Brings each piece of a pinned fp32 sum to the device, adds to it and sends it back, all on a side stream.

    The host may read the sums after `all_reduce`, or after the block of this context manager.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        self._pending: deque[tuple[Tensor, torch.Event]] = deque()

    def __enter__(self) -> Self:
        self._staging = torch.empty(PIECE, dtype=torch.float32, device=self._device)
        self._pending_bytes = 0
        return self

    def __exit__(self, *error: object) -> None:
        self._synchronize()
        del self._staging

    def add(self, total: Tensor, gradient: Tensor, alpha: float = 1, overwrite: bool = False) -> None:
        """Queue `total += alpha * gradient`. With `overwrite`, the old total counts as zero."""
        gradient, current = gradient.to_dense().contiguous(), self._module.current_stream(self._device)
        self._stream.wait_stream(current)
        with self._module.stream(self._stream):
            for target, part in zip(total.view(-1).split(PIECE), gradient.view(-1).split(PIECE), strict=True):
                staged = self._staging[: len(part)]
                staged = staged.zero_() if overwrite else staged.copy_(target, non_blocking=True)
                target.copy_(staged.add_(part, alpha=alpha), non_blocking=True)
        # A gradient is freed only behind a wait for its copy, or later work could reuse its memory too early.
        self._pending.append((gradient, self._stream.record_event()))
        self._pending_bytes += gradient.nbytes
        while self._pending_bytes > _MAX_PENDING_BYTES:
            oldest, event = self._pending.popleft()
            current.wait_event(event)
            self._pending_bytes -= oldest.nbytes

    def all_reduce(self, ranks: RankGroup, totals: list[Tensor]) -> None:
        """Sum `totals` over the ranks on their devices, whose links are much faster than the hosts'."""
        self._module.current_stream(self._device).wait_stream(self._stream)
        pieces = [piece for total in totals if ranks.size > 1 for piece in total.view(-1).split(PIECE)]
        for bucket in buckets(pieces, PIECE):
            sizes = list(map(len, bucket))
            flat = self._staging[: sum(sizes)]
            for staged, piece in zip(flat.split(sizes), bucket, strict=True):
                staged.copy_(piece, non_blocking=True)
            ranks.all_reduce([flat])
            for staged, piece in zip(flat.split(sizes), bucket, strict=True):
                piece.copy_(staged, non_blocking=True)
        self._synchronize()

    def _synchronize(self) -> None:
        current = self._module.current_stream(self._device)
        current.wait_stream(self._stream)
        current.record_event().synchronize()
        self._pending.clear()
        self._pending_bytes = 0


class HostGradientBuffer(GradientBuffer):
    """One weight's sum in pinned memory. It is not offered to kernels."""

    def __init__(self, memory: Tensor, host: HostGradients) -> None:
        super().__init__(memory)
        self._host = host

    def _add(self, gradient: Tensor) -> None:
        self._host.add(self._memory, gradient, overwrite=self._is_stale)
        self._is_stale = False
