"""Streams for the simulated device of `second_device`, and a record of where the host waits for it.

Everything happens as late as CUDA would allow. A side stream runs only when it is waited for, and a copy reaches the
host only when the host waits. A missing wait therefore gives wrong numbers or an error.
"""

import traceback
import weakref
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import second_device
import torch
from second_device import DEVICE, ToyTensor, aten, values_of
from torch.utils._pytree import tree_leaves

from burnish.utils import transfers

# On CUDA, these read a value or a size from the device.
_READS = {"_local_scalar_dense", "equal", "nonzero", "bincount", "masked_select", "_unique2", "unique_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
waits = []  # the file and function of each wait
_arriving = {}  # by host address: the time, target and values of a copy that the host cannot see yet


class Clock:
    now = 0  # the operations that have been queued
    reached = 0  # those that the host has waited for


def _wait(until):
    if until > Clock.reached:
        frame = next(each for each in reversed(traceback.extract_stack()) if _is_caller(Path(each.filename)))
        waits.append(f"{Path(frame.filename).name}:{frame.name}")
    Clock.reached = max(until, Clock.reached)
    for address, (time, target, values) in list(_arriving.items()):
        if time <= until:
            target.copy_(values)
            del _arriving[address]


def _is_caller(file):
    return "torch" not in file.parts and file.name not in ("streams.py", "second_device.py", "transfers.py")


class Event:
    def __init__(self, stream):
        self.stream, self.time = stream, Clock.now

    def synchronize(self):
        self.stream.run(self.time)
        _wait(self.time)


class Stream:
    def __init__(self, device=None):
        self.queue, self.follows = deque(), 0

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.follows = event.time
        event.stream.run(event.time)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def run(self, until):
        while self.queue and self.queue[0][0] <= until:
            _, storages, action = self.queue.popleft()
            assert all(storage() is not None for storage in storages), "Memory was freed while a stream needed it."
            action()


_streams = [Stream()]  # The last is the current one.


@contextmanager
def _use(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def _dispatch(run, function, args, kwargs):
    """Queue an operation, or run it and note whether the host would have waited."""
    if function.is_view or function.overloadpacket in (aten.empty_like, aten.new_empty):
        return run(function, args, kwargs)
    Clock.now += 1
    on_device = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value) and not value.is_cpu]
    storages, plain = list(map(_storage, on_device)), list(map(values_of, args))
    is_copy = function is aten.copy_.default and args[0].is_cpu != args[1].is_cpu
    is_queued = is_copy and any(args[2:]) and hasattr(args[not args[0].is_cpu].untyped_storage(), "pinned")
    to_host = is_copy and args[0].is_cpu

    def action():
        if not is_queued:
            function(*plain, **kwargs)
        elif to_host:
            _arriving[plain[0].data_ptr()] = time, plain[0], plain[1].clone()
        else:
            plain[0].copy_(_arriving.get(plain[1].data_ptr(), [plain[1]])[-1])

    time, stream = Clock.now, _streams[-1]
    if stream is not _streams[0]:
        assert function._schema.is_mutable and is_queued == is_copy, f"A side stream cannot queue {function}."
        assert all(getattr(each, "used", 0) <= stream.follows for each in storages), "A stream did not wait its turn."
        stream.queue.append((time, list(map(weakref.ref, storages)), action))
        return args[0]
    if is_queued:
        action()
    elif (is_copy and args[1].numel()) or _reads(function, args, kwargs):
        _wait(time)
    result = args[0] if is_queued else run(function, args, kwargs)
    for value in [*on_device, *tree_leaves(result)]:
        if isinstance(value, ToyTensor):
            _storage(value).used = time
    return result


def _storage(tensor):
    """On this device, a view has a storage object of its own."""
    return (tensor if tensor._base is None else tensor._base).untyped_storage()


def _reads(function, args, kwargs):
    name = function.overloadpacket.__name__
    if name in _INDEXING:
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return has_mask or any(torch.is_tensor(value) and value.is_cpu for value in tree_leaves(args))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _READS or (name == "_to_copy" and kwargs.get("device", DEVICE).type == "cpu")


def _pinned(shape, dtype):
    tensor = torch.empty(shape, dtype=dtype)
    tensor.untyped_storage().pinned = True
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def enable():
    """Give the device streams and pinned memory for the rest of the process."""
    module = torch.get_device_module(DEVICE)
    module.Stream, module.stream, module.current_stream = Stream, _use, lambda device=None: _streams[-1]
    transfers.STREAM_DEVICES, transfers._pinned = (DEVICE.type,), _pinned
    second_device.dispatch = _dispatch
