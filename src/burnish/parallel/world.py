"""All ranks of a run: joining them, and letting the first act for all."""

import atexit
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from secrets import token_hex
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from burnish.core.errors import BurnishError, InputError, RunError
from burnish.core.fingerprint import fingerprint
from burnish.core.process import is_first, place
from burnish.parallel import alarm
from burnish.parallel.group import Group, Value

STORE_FILE = "BURNISH_STORE"  # where the ranks that `--num_processes` starts find each other, without a server
_joined: dict[str, Any] = {}


def everyone() -> Group:
    return _joined.get("group", Group())


def join(device: torch.device, timeout: int) -> None:
    """Once a process. A process group that the user started is kept."""
    rank, size, _, _ = place()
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
    _joined.update(options=options, group=Group(dist.new_group(**options), rank, size), patient=patient)
    alarm.listen(on_first(_process_mark))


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


def group_among(ranks: Tensor) -> Group:
    """Make a group of each row of `ranks`, and return this rank's."""
    if ranks.shape[1] in (1, everyone().size):
        return Group() if ranks.shape[1] == 1 else everyone()
    handle, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), **_joined["options"])
    return Group(handle, dist.get_rank(handle), ranks.shape[1])


def with_timeout(mesh: DeviceMesh) -> DeviceMesh:
    """The groups that it makes for itself would have torch's default."""
    for group in mesh.get_all_groups():
        dist.distributed_c10d._set_pg_timeout(_joined["options"]["timeout"], group)
    return mesh


def on_first(action: Callable[[], Value]) -> Value:
    """The first rank acts, and all get its result or its error."""
    return led(lambda ask: action(), lambda question: None)


def led(lead: Callable[[Callable[[Any], Any]], Value], serve: Callable[[Any], Any]) -> Value:
    """As `on_first`, for work that needs the others: `lead(ask)` has all ranks `serve` each question that it asks."""
    if everyone().size == 1:
        return lead(serve)

    def ask(question: Any) -> Any:
        _announce(("question", question))
        return serve(question)

    if is_first():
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


def launch_marks() -> dict[str, Any] | None:
    """What tells torchrun's restart of a run from a new launch: its agents stay, and its workers are new."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return {"agents": sorted(set(everyone().objects(_process_mark(os.getppid())))), "worker": on_first(_process_mark)}


def _process_mark(number: int | None = None) -> str:
    process = psutil.Process(number)
    return fingerprint([socket.gethostname(), process.pid, round(process.create_time() - psutil.boot_time(), 1)])


def _announce(news: Any) -> Any:
    box = [news]
    dist.broadcast_object_list(box, 0, _joined["patient"])
    return box[0]
