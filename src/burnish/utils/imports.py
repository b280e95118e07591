"""The oldest torch that burnish runs on, and all that differs between the versions above it."""

import gc
import re
import sys
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from typing import Any

from burnish.utils.errors import InputError

TORCH_FLOOR = (2, 6)
# In an operator's signature. This can be `list[int]` at a floor of 2.7.
Integers: typing.TypeAlias = typing.Sequence[int]


@cache
def torch_version() -> tuple[int, ...]:
    """Without importing it."""
    text = sys.modules["torch"].__version__ if "torch" in sys.modules else metadata.version("torch")
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def require_torch() -> None:
    if torch_version() < TORCH_FLOOR:
        needed, found = (".".join(map(str, each)) for each in (TORCH_FLOOR, torch_version()))
        raise InputError(f"burnish needs torch {needed} or later, but this is {found}. Run `pip install -U torch`.")


def recompile_limit_name() -> str:
    """The setting of Dynamo's. This can go at a floor of 2.7."""
    return "recompile_limit" if torch_version() >= (2, 7) else "cache_size_limit"


def reset_fsdp_state(root: Any) -> None:
    """FSDP's state after an exception. This can go at a floor of 2.13; before that, the next pass sets it right."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()


def can_shard_on(device_type: str) -> bool:
    """With FSDP2. This can go at a floor of 2.7."""
    return device_type != "cpu" or torch_version() >= (2, 7)


@contextmanager
def pause_gc() -> Iterator[None]:
    """They make a million objects and no garbage, which the collector would search again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
