"""This process's rank among those of a run, which is known before torch is imported."""

import os
import sys
from typing import NamedTuple


class ProcessInfo(NamedTuple):
    """This process's rank and the number of processes, in the whole run and on this machine."""

    rank: int
    size: int
    local_rank: int  # Among the processes of this machine.
    local_size: int


def process_info() -> ProcessInfo:
    """Return the ranks and sizes, from the process group if there is one, or else from the launcher's variables."""
    rank, size = _int_from_env("RANK", 0), _int_from_env("WORLD_SIZE", 1)
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        rank, size = distributed.get_rank(), distributed.get_world_size()
    if size == 1:
        return ProcessInfo(0, 1, 0, 1)
    return ProcessInfo(rank, size, _int_from_env("LOCAL_RANK", rank), _int_from_env("LOCAL_WORLD_SIZE", size))


def is_main_process() -> bool:
    """Return whether this is rank 0, which alone logs and writes files."""
    return process_info().rank == 0


def _int_from_env(name: str, default: int) -> int:
    return int(os.environ[name]) if os.environ.get(name, "").isdigit() else default
