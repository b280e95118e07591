"""Running a function of fixed shapes as CUDA graphs, one for each shape of its inputs."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from burnish.utils import first_line, logger
from burnish.utils.transfers import to_device

Shapes = tuple[tuple[int, ...], ...]
_SYNC_WARNING = "called a synchronizing CUDA operation"


class GraphedFunction:
    """A shape's first call runs eagerly, which compiles its kernels. Its second is captured, and later ones replay.

    The function may read and write other tensors, which must stay where they are until `clear`. Its result is valid
    until the next call.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device, can_capture: bool) -> None:
        self._function, self._device, self.can_capture = function, device, can_capture
        self._graphs: dict[Shapes, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self._warm: set[Shapes] = set()
        self._is_checked = False
        self.replays = 0

    def __call__(self, arrays: Sequence[np.ndarray]) -> Tensor:
        shapes, inputs = tuple(array.shape for array in arrays), [to_device(array, self._device) for array in arrays]
        if not self.can_capture or shapes not in self._warm:
            self._warm.add(shapes)
            return self._function(*inputs)
        if not self._is_checked:  # A capture that fails can leave CUDA unusable, so its usual cause is ruled out first.
            with _watching_for_syncs() as syncs:
                output = self._function(*inputs)
            self._is_checked = True
            if syncs:
                self._give_up(f"the model waits for the device in {syncs[0]}")
            return output
        if shapes not in self._graphs:
            try:
                self._graphs[shapes] = self._capture([tensor.clone() for tensor in inputs])
            except RuntimeError as error:
                self._give_up(first_line(error))
                return self._function(*inputs)
        graph, static_inputs, output = self._graphs[shapes]
        for target, source in zip(static_inputs, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        self.replays += 1
        return output

    def clear(self) -> None:
        """Drop the graphs, and give their memory back, which other work could not use."""
        if self._graphs:
            torch.cuda.synchronize(self._device)
            self._graphs.clear()
            torch.cuda.empty_cache()

    def _capture(self, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        # Only one graph runs at a time and its result is read at once, so all can share their memory.
        pool = next((graph.pool() for graph, _, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.stream(torch.cuda.current_stream(self._device)),  # A failed capture would keep its own current.
            torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"),  # NCCL's watchdog queries events.
        ):
            output = self._function(*inputs)
        return graph, inputs, output

    def _give_up(self, reason: str) -> None:
        self.can_capture = False
        logger.info(f"Decoding is not captured in a CUDA graph, which is slower: {reason}.")


@contextmanager
def _watching_for_syncs() -> Iterator[list[str]]:
    """Yield a list that afterwards has the files in which the block has waited for the device."""
    syncs: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    syncs += [warning.filename.rpartition("/")[2] for warning in caught if _SYNC_WARNING in str(warning.message)]
