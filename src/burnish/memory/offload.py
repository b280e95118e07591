"""Moving what autograd saves off the device in the forward pass, and back just before backward needs it."""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from typing import Any, Protocol, Self
from warnings import warn

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from burnish.memory.disk import DiskStore
from burnish.memory.host import HostStore
from burnish.utils.errors import InputError

_SHARED_WITH_HOST = ("cpu", "mps")  # where only a disk frees any memory
_HEAD_NAMES = ("lm_head", "output", "head", "score")


class Copy(Protocol):
    """Bytes on their way out, away, or on their way back."""

    def release(self) -> None: ...
    def prefetch(self) -> None: ...
    def get(self) -> Tensor: ...
    def close(self) -> None: ...


class _Spill:
    """One storage, for as long as autograd holds a tensor in it."""

    def __init__(self, copy: Copy, earlier: list["weakref.ref[_Spill]"]) -> None:
        self.copy, self.earlier = copy, earlier  # backward needs those next
        weakref.finalize(self, copy.close).atexit = False


class OffloadActivations:
    """A reusable context for forward passes. Its first four arguments are those of TRL's class.

    Tensors of at least `min_offload_size` bytes go to host memory, or from a CPU or MPS to a file in
    `directory`. At most `max_fwd_stash_size` are in flight in either direction. `model` tells its buffers
    from activations, and nothing moves while one of the modules in `skipped` runs.
    """

    def __init__(
        self,
        use_pin_memory: bool = True,
        use_streams: bool = True,
        min_offload_size: int = 1024,
        max_fwd_stash_size: int = 5,
        *,
        directory: str | PathLike[str] | None = None,
        model: nn.Module | None = None,
        skipped: tuple[nn.Module, ...] = (),
    ) -> None:
        if max_fwd_stash_size < 0 or min_offload_size < 0:
            raise InputError("min_offload_size and max_fwd_stash_size cannot be negative.")
        self._pins, self._uses_streams, self._directory = use_pin_memory, use_streams, directory
        self._smallest, self._most_in_flight = max(min_offload_size, 1), max_fwd_stash_size
        self._model, self._skipped = model, skipped
        self._stores: dict[torch.device, HostStore | DiskStore] = {}
        self._stack: ExitStack | None = None
        self.offloaded_bytes = 0  # since it was made

    def __enter__(self) -> Self:
        if self._stack is not None:
            raise InputError("This OffloadActivations is already in use. Make another to nest them.")
        self._spills: weakref.WeakValueDictionary[tuple[StorageWeakRef, int], _Spill] = weakref.WeakValueDictionary()
        self._recent: deque[weakref.ref[_Spill]] = deque()
        owned = () if self._model is None else (*self._model.parameters(), *self._model.buffers())
        self._owned = {StorageWeakRef(_local(each).untyped_storage()) for each in owned if _is_plain(_local(each))}
        self._is_paused = False
        with ExitStack() as stack:
            for module in self._skipped:
                stack.enter_context(module.register_forward_pre_hook(lambda *_: setattr(self, "_is_paused", True)))
                stack.enter_context(module.register_forward_hook(lambda *_: setattr(self, "_is_paused", False)))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self.hold, lambda unpack: unpack()))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        assert self._stack is not None
        stack, self._stack = self._stack, None
        stack.close()

    def hold(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Inside the block: treat a tensor as one that autograd saves, and return the function that gives it back."""
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        tensor = tensor.detach()  # an output that held its own node would never be freed
        local = _local(tensor)
        if self._is_paused or is_weight or not _is_plain(local) or local.nbytes < self._smallest:
            return lambda: tensor
        storage = StorageWeakRef(local.untyped_storage())
        if storage in self._owned:
            return lambda: tensor
        spill = self._spills.get((storage, local._version)) or self._spill(local, storage)
        layout, dtype, rewrap = (local.storage_offset(), local.shape, local.stride()), local.dtype, _rewrapper(tensor)

        def unpack() -> Tensor:
            for each in (spill, *(earlier() for earlier in reversed(spill.earlier))):
                if each is not None:
                    each.copy.prefetch()
            data = spill.copy.get()
            return rewrap(data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), *layout))

        return unpack

    def _spill(self, tensor: Tensor, storage: StorageWeakRef) -> _Spill:
        data = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        if data.device not in self._stores:
            self._stores[data.device] = self._store_for(data.device)
        spill = self._spills[storage, tensor._version] = _Spill(self._stores[data.device].put(data), list(self._recent))
        self.offloaded_bytes += len(data)
        self._recent.append(weakref.ref(spill))
        if len(self._recent) > self._most_in_flight and (oldest := self._recent.popleft()()) is not None:
            oldest.copy.release()
        return spill

    def _store_for(self, device: torch.device) -> HostStore | DiskStore:
        if device.type in _SHARED_WITH_HOST:
            return DiskStore(device, self._directory)
        return HostStore(device, self._pins, self._uses_streams)


def get_act_offloading_ctx_manager(
    model: nn.Module,
    use_pin_memory: bool = True,
    use_streams: bool = True,
    min_offload_size: int = 1024,
    max_fwd_stash_size: int = 5,
    warn_if_no_head: bool = True,
    *,
    directory: str | PathLike[str] | None = None,
) -> OffloadActivations:
    """Offloading for a model's forward pass, except in its output head, whose tensors backward needs at once."""
    heads = tuple(module for name, module in model.named_modules() if name.rpartition(".")[2] == _HEAD_NAMES[0])
    heads = heads or tuple(module for name, module in model.named_children() if name in _HEAD_NAMES)
    if not heads and warn_if_no_head:
        warn(
            f"The model has no module named {' or '.join(_HEAD_NAMES)}, so its output head is offloaded too.",
            stacklevel=2,
        )
    sizes = (min_offload_size, max_fwd_stash_size)
    return OffloadActivations(use_pin_memory, use_streams, *sizes, directory=directory, model=model, skipped=heads)


def _local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def _rewrapper(tensor: Any) -> Callable[[Tensor], Tensor]:
    if _local(tensor) is tensor:
        return lambda local: local
    kind, layout = type(tensor), (tensor.device_mesh, tensor.placements)
    whole = {"shape": tensor.shape, "stride": tensor.stride()}
    return lambda local: kind.from_local(local, *layout, **whole)


def _is_plain(tensor: Tensor) -> bool:
    """Whether its storage and its layout say all there is to say."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not is_lazy
