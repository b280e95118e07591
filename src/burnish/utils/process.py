"""This process's place among those of a run. It is known before torch is imported."""

import os
import sys
from typing import NamedTuple


class ProcessInfo(NamedTuple):
    rank: int
    size: int
    local_rank: int  # on this machine
    local_size: int


def process_info() -> ProcessInfo:
    """From the process group if there is one, else from what the launcher set."""
    rank, size = _number("RANK", 0), _number("WORLD_SIZE", 1)
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        rank, size = distributed.get_rank(), distributed.get_world_size()
    if size == 1:
        return ProcessInfo(0, 1, 0, 1)
    return ProcessInfo(rank, size, _number("LOCAL_RANK", rank), _number("LOCAL_WORLD_SIZE", size))


def is_main_process() -> bool:
    return process_info().rank == 0


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else default
