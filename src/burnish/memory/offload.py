"""Activation offloading: saved tensors leave the device in the forward pass and return just before backward."""

import weakref
from collections import deque
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from os import PathLike
from typing import Self
from warnings import warn

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from burnish.memory.stores import DiskStore, HostStore, StoredCopy
from burnish.utils import InputError
from burnish.utils.hardware import shares_host_memory

_HEAD_NAMES = ("lm_head", "output", "head", "score")


class _Offloaded:
    """One offloaded storage. It lives for as long as autograd holds a tensor in it."""

    def __init__(self, copy: StoredCopy, earlier: list["weakref.ref[_Offloaded]"]) -> None:
        self.copy, self.earlier = copy, earlier  # The backward pass needs the earlier ones next.
        weakref.finalize(self, copy.close).atexit = False


class OffloadActivations:
    """A reusable context manager for forward passes. Its first four arguments are those of TRL's class.

    Saved tensors of at least `min_offload_size` bytes go to host memory or, if the device shares that, to a file in
    `directory`. At most `max_fwd_stash_size` are in flight in either direction. The buffers of `model` stay where they
    are, and nothing is offloaded while one of the modules in `skipped` runs.
    """

    def __init__(
        self, use_pin_memory: bool = True, use_streams: bool = True, min_offload_size: int = 1024,
        max_fwd_stash_size: int = 5, *, directory: str | PathLike[str] | None = None, model: nn.Module | None = None,
        skipped: tuple[nn.Module, ...] = (),
    ) -> None:  # fmt: skip
        if max_fwd_stash_size < 0 or min_offload_size < 0:
            raise InputError("min_offload_size and max_fwd_stash_size cannot be negative.")
        self._host_options, self._directory = (use_pin_memory, use_streams), directory
        self._min_size, self._max_in_flight = max(min_offload_size, 1), max_fwd_stash_size
        self._model, self._skipped = model, skipped
        self._stores: dict[torch.device, HostStore | DiskStore] = {}
        self._stack: ExitStack | None = None
        self.offloaded_bytes = 0  # the total over all forward passes

    def __enter__(self) -> Self:
        if self._stack is not None:
            raise InputError("This OffloadActivations is already in use. Make another to nest them.")
        self._offloaded: MutableMapping[tuple[StorageWeakRef, int], _Offloaded] = weakref.WeakValueDictionary()
        self._recent: deque[weakref.ref[_Offloaded]] = deque()
        tensors = () if self._model is None else map(_local, (*self._model.parameters(), *self._model.buffers()))
        self._model_storages = {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if _is_plain(tensor)}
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
        """Offload a tensor as if autograd had saved it, and return a function that brings it back."""
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        tensor = tensor.detach()  # An output that referred to its own graph node would never be freed.
        local = _local(tensor)
        if self._is_paused or is_weight or not _is_plain(local) or local.nbytes < self._min_size:
            return lambda: tensor
        storage = StorageWeakRef(local.untyped_storage())
        if storage in self._model_storages:
            return lambda: tensor
        offloaded = self._offloaded.get((storage, local._version)) or self._offload(local, storage)
        dtype, layout = local.dtype, (local.storage_offset(), local.shape, local.stride())
        rewrap = _dtensor_wrapper(tensor)

        def unpack() -> Tensor:
            for upcoming in filter(None, (offloaded, *(reference() for reference in reversed(offloaded.earlier)))):
                upcoming.copy.prefetch()
            data = offloaded.copy.get()
            return rewrap(data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), *layout))

        return unpack

    def _offload(self, tensor: Tensor, storage: StorageWeakRef) -> _Offloaded:
        data = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        offloaded = _Offloaded(StoredCopy(self._store(data.device), data), list(self._recent))
        self._offloaded[storage, tensor._version] = offloaded
        self.offloaded_bytes += len(data)
        self._recent.append(weakref.ref(offloaded))
        if len(self._recent) > self._max_in_flight and (oldest := self._recent.popleft()()) is not None:
            oldest.copy.release()
        return offloaded

    def _store(self, device: torch.device) -> HostStore | DiskStore:
        if device not in self._stores:
            on_disk = shares_host_memory(device)
            self._stores[device] = DiskStore(self._directory) if on_disk else HostStore(device, *self._host_options)
        return self._stores[device]


def get_act_offloading_ctx_manager(
    model: nn.Module, use_pin_memory: bool = True, use_streams: bool = True, min_offload_size: int = 1024,
    max_fwd_stash_size: int = 5, warn_if_no_head: bool = True, *, directory: str | PathLike[str] | None = None,
) -> OffloadActivations:  # fmt: skip
    """Return offloading for a model's forward pass. It skips the output head, whose tensors backward needs at once."""
    heads = tuple(module for name, module in model.named_modules() if name.rpartition(".")[2] == _HEAD_NAMES[0])
    heads = heads or tuple(module for name, module in model.named_children() if name in _HEAD_NAMES)
    if not heads and warn_if_no_head:
        names = " or ".join(_HEAD_NAMES)
        warn(f"The model has no module named {names}, so its output head is offloaded too.", stacklevel=2)
    sizes = (min_offload_size, max_fwd_stash_size)
    return OffloadActivations(use_pin_memory, use_streams, *sizes, directory=directory, model=model, skipped=heads)


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def _dtensor_wrapper(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the inverse of `_local` for tensors like this one, without keeping this one alive."""
    if _local(tensor) is tensor:
        return lambda local: local
    from torch.distributed.tensor import DTensor  # It is slow to import, and already imported if we get here.

    assert isinstance(tensor, DTensor)
    mesh, placements, shape, stride = tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
    return lambda local: DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor can be rebuilt from its storage and its strides."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not is_lazy
