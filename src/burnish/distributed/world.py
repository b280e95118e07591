"""Joining the processes of a run, and collectives over groups of them."""

import atexit
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from secrets import token_hex
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from burnish.utils import BurnishError, InputError, RunError, is_main_process, process_info
from burnish.utils.fingerprint import fingerprint
from burnish.utils.grouping import group_by_size

T = TypeVar("T")
_BUCKET = 1 << 23  # Smaller tensors are reduced together, up to this many values at a time.
_state: dict[str, Any] = {}  # Filled by `init_distributed`. Like a process group, it lasts as long as the process.


@dataclass(frozen=True)
class RankGroup:
    """A process group with its collectives. A group of one rank has no `handle`, and its collectives cost nothing."""

    handle: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    def local_slice(self, count: int) -> slice:
        """Return this rank's share of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """Return the maximum over the ranks of each number or flag."""
        maxima = torch.tensor(numbers, dtype=torch.long, device="cpu")
        if self.size > 1:
            dist.all_reduce(maxima, dist.ReduceOp.MAX, self.handle)
        return maxima.tolist()

    def all_reduce(self, tensors: list[Tensor]) -> list[Tensor]:
        """Sum each tensor over the ranks in place, and return the tensors. They have one dtype and one device."""
        if self.size == 1:
            return tensors
        for bucket in buckets(tensors, _BUCKET):
            if len(bucket) == 1:
                dist.all_reduce(bucket[0], group=self.handle)
                continue
            parts = [tensor.view(-1) for tensor in bucket]
            flat = torch.cat(parts)
            dist.all_reduce(flat, group=self.handle)
            torch._foreach_copy_(parts, flat.split(list(map(len, parts))))
        return tensors

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with that of the group's first rank, and return it."""
        if self.handle is not None:
            dist.broadcast(tensor, dist.get_global_rank(self.handle, 0), self.handle)
        return tensor

    def all_sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks, differentiably."""
        if self.size == 1:
            return tensor
        return _Collective.apply(tensor.contiguous(), lambda local: self.all_reduce([local.clone()])[0], self.all_sum)

    def all_gather(self, tensor: Tensor, count: int | None = None) -> Tensor:
        """Concatenate the ranks' rows, differentiably. Pass `count` if each holds its `local_slice` of so many."""
        if self.size == 1:
            return tensor
        bounds = [(count or 0) * rank // self.size for rank in range(self.size + 1)]
        sizes = self.all_gather_object(len(tensor)) if count is None else [b - a for a, b in pairwise(bounds)]

        def forward(local: Tensor) -> Tensor:
            padded = torch.cat([local, local.new_zeros(max(sizes) - len(local), *local.shape[1:])]).contiguous()
            parts = [torch.empty_like(padded) for _ in sizes]
            dist.all_gather(parts, padded, self.handle)
            return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

        return _Collective.apply(tensor, forward, lambda grad: self.all_sum(grad).split(sizes)[self.rank])

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Send row i of [size, ...] to rank i, and return the rows that the ranks sent here, differentiably."""

        def forward(sent: Tensor) -> Tensor:
            received = sent.new_empty(sent.shape)
            dist.all_to_all_single(received, sent.contiguous(), group=self.handle)
            return received

        return _Collective.apply(tensor, forward, self.all_to_all)


class _Collective(torch.autograd.Function):
    """The loss is the sum of the ranks' losses, so a collective's `backward` sums the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable) -> Tensor:
        ctx.compute_grad = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.compute_grad(grad), None, None


def buckets(tensors: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Group neighbors into lists of at most `limit` values. A larger tensor is alone, and an empty one is left out."""
    return group_by_size(filter(Tensor.numel, tensors), Tensor.numel, limit)


def world_group() -> RankGroup:
    """Return the group of all ranks, which has one rank until `init_distributed` is called."""
    return _state.get("world", RankGroup())


def check_group() -> RankGroup:
    """Return a group of all ranks that serves only to tell whether one has failed."""
    return _state.get("checks", RankGroup())


def background_group() -> RankGroup:
    """Return a group of all ranks for the threads that write a checkpoint."""
    return _state.get("background", RankGroup())


def host_groups() -> dict[tuple[int, ...], dist.ProcessGroup]:
    """Return a gloo group for each set of ranks that this rank works with, by those ranks."""
    return _state.get("host groups", {})


def init_distributed(device: torch.device, timeout: int) -> None:
    """Join the processes that a launcher started, once. A default process group that the user made is kept."""
    rank, size, _, _ = process_info()
    if size == 1 or "world" in _state:
        return
    # `accelerate launch` sets this, and transformers would then leave the other ranks' reward models unloaded.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    if device.type == "mps" or (backend := dist.Backend.default_device_backend_map.get(device.type)) is None:
        raise InputError(f"torch cannot join processes on {device.type}. Run one, or set use_cpu.")
    backend = "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"
    options: dict = {"backend": backend, "timeout": timedelta(seconds=timeout)}
    if not dist.is_initialized():
        path = os.environ.get("BURNISH_STORE")  # `--num_processes` sets it, so that its ranks need no server.
        _state["store"] = store = dist.FileStore(path, size) if path else _rendezvous(timeout)
        dist.init_process_group(store=store, rank=rank, world_size=size, **options)
        atexit.register(_destroy_process_group)
    # The main process may take hours to write or check a large checkpoint. If it dies, its connections close.
    long_waits = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    _state.update(world=RankGroup(dist.new_group(**options), rank, size), long_waits=long_waits, options=options)
    _state["checks"] = RankGroup(dist.new_group(backend="gloo", timeout=options["timeout"]), rank, size)
    _state["background"] = RankGroup(dist.new_group(backend="gloo", timeout=timedelta(days=1)), rank, size)
    _state["host groups"] = {tuple(range(size)): check_group().handle}


def _rendezvous(timeout: int) -> dist.Store:
    """Return the launcher's store under a new prefix, because torchrun may keep one store across its restarts."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    store = dist.PrefixStore("burnish", store)
    token = token_hex(8)
    if rank:  # Ask for rank 0's token, which becomes the prefix.
        store.set(f"asks/{rank}", token)
        token = store.get(f"answer/{token}").decode()
        store.set(f"has/{token}/{rank}", "yes")
        return dist.PrefixStore(token, store)
    deadline = time.monotonic() + timeout
    for other in range(1, size):
        while not store.check([f"has/{token}/{other}"]):  # The request may still be that of an earlier attempt.
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", token)
            time.sleep(0.01)
            if time.monotonic() > deadline:
                raise RunError(f"Rank {other} did not join within ddp_timeout={timeout} seconds.")
    return dist.PrefixStore(token, store)


def first_failure(report: str) -> str:
    """Record that this rank is ending with an error, and return the report of the first rank that did."""
    store = _state.pop("store", None)
    try:
        return store.compare_set("failure", "", report).decode() if store else report
    except RuntimeError:  # The store ended with the process that hosted it.
        return report


def _destroy_process_group() -> None:
    # After an error, reported or uncaught, the other ranks may be stuck in a collective, and this would wait for them.
    if "store" in _state and not hasattr(sys, "last_value") and dist.is_initialized():
        dist.destroy_process_group()


def new_subgroups(ranks: Tensor, dim: int) -> RankGroup:
    """Make a group of every line of the grid `ranks` along `dim`, and return this rank's."""
    if (size := ranks.shape[dim]) in (1, world_group().size):
        return RankGroup() if size == 1 else world_group()
    lines = ranks.movedim(dim, -1).reshape(-1, size).tolist()
    handle, _ = dist.new_subgroups_by_enumeration(lines, **_state["options"])
    on_host, _ = dist.new_subgroups_by_enumeration(lines, _state["options"]["timeout"], "gloo")
    host_groups().setdefault(tuple(dist.get_process_group_ranks(handle)), on_host)
    return RankGroup(handle, dist.get_rank(handle), size)


def set_timeout(groups: list[dist.ProcessGroup]) -> None:
    """Apply `ddp_timeout` to groups that torch made with its own default."""
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(_state["options"]["timeout"], group)


def run_on_main(action: Callable[[], T]) -> T:
    """Run `action` in the main process. All ranks call this together, and get its result or its `BurnishError`."""
    return run_on_main_with_peers(lambda call_on_all: action(), lambda argument: None)


def run_on_main_with_peers(action: Callable[[Callable], T], collective: Callable) -> T:
    """Run `action(call_on_all)` as `run_on_main` does. Each `call_on_all(x)` makes all ranks call `collective(x)`."""
    if world_group().size == 1:
        return action(collective)

    def broadcast(kind: str | None = None, payload: object = None) -> tuple:
        box = [(kind, payload)]
        dist.broadcast_object_list(box, 0, _state["long_waits"])
        return box[0]

    def call_on_all(argument: object) -> object:
        broadcast("call", argument)
        return collective(argument)

    if is_main_process():
        try:
            result = action(call_on_all)
        except BurnishError as error:
            broadcast("error", error)
            raise
        broadcast("result", result)
        return result
    while (message := broadcast())[0] == "call":
        collective(message[1])
    if message[0] == "error":
        raise message[1]
    return message[1]


def all_ranks_see(folder: Path) -> bool:
    """Return whether a folder that the main process can write is the same one on all ranks. All call this together."""
    if world_group().size == 1:
        return True

    def leave_mark() -> Path:
        mark = folder / f".{token_hex(8)}"
        with suppress(OSError):
            mark.mkdir()
        return mark

    mark = world_group().all_gather_object(leave_mark() if is_main_process() else folder)[0]
    is_shared = all(world_group().all_gather_object(mark.is_dir()))
    if is_main_process():
        shutil.rmtree(mark, ignore_errors=True)
    return is_shared


def launch_identity() -> dict[str, Sequence[str]] | None:
    """Return what tells a restart by torchrun, whose agents stay while its workers are new, from a new launch."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    agents = world_group().all_gather_object(_process_fingerprint(os.getppid()))
    return {"agents": sorted(set(agents)), "worker": run_on_main(lambda: _process_fingerprint(os.getpid()))}


def _process_fingerprint(pid: int) -> str:
    return fingerprint([socket.gethostname(), pid, round(psutil.Process(pid).create_time() - psutil.boot_time(), 1)])
