"""Some ranks that talk to each other. A group of one needs no process group and costs nothing."""

import atexit
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from secrets import token_hex
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from burnish.distributed import alarm
from burnish.utils.errors import BurnishError, InputError, RunError
from burnish.utils.fingerprint import fingerprint
from burnish.utils.process import is_main_process, process_info

Value = TypeVar("Value")


@dataclass(frozen=True)
class RankGroup:
    handle: Any = None
    rank: int = 0
    size: int = 1

    def local_slice(self, count: int) -> slice:
        """This rank's part of so many things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def all_gather_object(self, value: Value) -> list[Value]:
        """Each rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """Of each number or flag."""
        found = torch.tensor(numbers, dtype=torch.long, device="cpu")
        if self.size > 1:
            dist.all_reduce(found, dist.ReduceOp.MAX, self.handle)
        return found.tolist()

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        for work in [dist.all_reduce(each, group=self.handle, async_op=True) for each in tensors if self.size > 1]:
            work.wait()

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with that of the group's first rank."""
        if self.size > 1:
            dist.broadcast(tensor, dist.get_global_rank(self.handle, 0), self.handle)
        return tensor

    def all_sum(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else _Sum.apply(tensor, self)

    def all_gather(self, tensor: Tensor, count: int | None = None) -> Tensor:
        """The ranks' tensors end to end. With `count`, each holds its `share` of that many rows."""
        if self.size == 1:
            return tensor
        if count is None:
            return _Gather.apply(tensor, self, self.all_gather_object(len(tensor)))
        ends = [count * each // self.size for each in range(self.size + 1)]
        return _Gather.apply(tensor, self, [ends[each + 1] - ends[each] for each in range(self.size)])

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Row i goes to rank i, and row i of the result comes from it."""
        return _Exchange.apply(tensor, self)


# The loss is the sum of the ranks' losses, so each of these hands back the sum of the ranks' gradients.


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: RankGroup) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        group.all_reduce([total])
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_sum(upstream), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: RankGroup, sizes: list[int]) -> Tensor:
        ctx.group, ctx.sizes = group, sizes
        padded = F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, max(sizes) - len(tensor))).contiguous()
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group.handle)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.group.all_sum(upstream).split(ctx.sizes)[ctx.group.rank], None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: RankGroup) -> Tensor:
        ctx.group, received = group, tensor.new_empty(tensor.shape)
        dist.all_to_all_single(received, tensor.contiguous(), group=group.handle)
        return received

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_to_all(upstream), None


STORE_FILE = "BURNISH_STORE"  # where the ranks that `--num_processes` starts find each other, without a server
_joined: dict[str, Any] = {}


def world_group() -> RankGroup:
    return _joined.get("group", RankGroup())


def init_distributed(device: torch.device, timeout: int) -> None:
    """Once a process. A process group that the user started is kept."""
    rank, size, _, _ = process_info()
    if size == 1 or _joined:
        return
    if device.type == "mps" or (backend := dist.Backend.default_device_backend_map.get(device.type)) is None:
        raise InputError(f"torch cannot join processes on {device.type}. Run one, or set use_cpu.")
    backend = "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"
    options: dict[str, Any] = {"backend": backend, "timeout": timedelta(seconds=timeout)}
    if not dist.is_initialized():
        store = dist.FileStore(os.environ[STORE_FILE], size) if STORE_FILE in os.environ else _launchers_store(timeout)
        dist.init_process_group(store=store, rank=rank, world_size=size, **options)
        atexit.register(alarm.leave)
    # The first rank may take hours to write or check a large checkpoint. If it dies, its connections close.
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    _joined.update(options=options, group=RankGroup(dist.new_group(**options), rank, size), patient=patient)
    alarm.listen(run_on_main(_process_mark))


def _launchers_store(timeout: int) -> dist.Store:
    """torchrun may keep one store over its restarts, so each attempt takes keys of its own."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    store, attempt, deadline = dist.PrefixStore("burnish", store), token_hex(8), time.monotonic() + timeout
    if rank:
        store.set(f"asks/{rank}", attempt)
        attempt = store.get(f"answer/{attempt}").decode()
        store.set(f"has/{attempt}/{rank}", "yes")
    for other in () if rank else range(1, size):
        while not store.check([f"has/{attempt}/{other}"]):  # the question may still be one of an earlier attempt
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", attempt)
            time.sleep(0.01)
            if time.monotonic() > deadline:
                raise RunError(f"Rank {other} did not join within ddp_timeout={timeout} seconds.")
    return dist.PrefixStore(attempt, store)


def group_among(ranks: Tensor) -> RankGroup:
    """Make a group of each row of `ranks`, and return this rank's."""
    if ranks.shape[1] in (1, world_group().size):
        return RankGroup() if ranks.shape[1] == 1 else world_group()
    handle, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), **_joined["options"])
    return RankGroup(handle, dist.get_rank(handle), ranks.shape[1])


def with_timeout(mesh: DeviceMesh) -> DeviceMesh:
    """The groups that it makes for itself would have torch's default."""
    for group in mesh.get_all_groups():
        dist.distributed_c10d._set_pg_timeout(_joined["options"]["timeout"], group)
    return mesh


def run_on_main(action: Callable[[], Value]) -> Value:
    """The first rank acts, and all get its result or its error."""
    return run_on_main_with_peers(lambda ask: action(), lambda question: None)


def run_on_main_with_peers(lead: Callable[[Callable[[Any], Any]], Value], serve: Callable[[Any], Any]) -> Value:
    """As `on_first`, for work that needs the others: `lead(ask)` has all ranks `serve` each question that it asks."""
    if world_group().size == 1:
        return lead(serve)

    def ask(question: Any) -> Any:
        _announce(("question", question))
        return serve(question)

    if is_main_process():
        try:
            result = lead(ask)
        except BurnishError as error:
            _announce(("error", error))
            raise
        _announce(("result", result))
        return result
    while (news := _announce(None))[0] == "question":
        serve(news[1])
    if news[0] == "error":
        raise news[1]
    return news[1]


def launch_identity() -> dict[str, Any] | None:
    """What tells torchrun's restart of a run from a new launch: its agents stay, and its workers are new."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return {
        "agents": sorted(set(world_group().all_gather_object(_process_mark(os.getppid())))),
        "worker": run_on_main(_process_mark),
    }


def _process_mark(number: int | None = None) -> str:
    process = psutil.Process(number)
    return fingerprint([socket.gethostname(), process.pid, round(process.create_time() - psutil.boot_time(), 1)])


def _announce(news: Any) -> Any:
    box = [news]
    dist.broadcast_object_list(box, 0, _joined["patient"])
    return box[0]
