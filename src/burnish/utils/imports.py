"""The oldest torch that burnish runs on, checks of its version, and faster imports."""

import gc
import re
import sys
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from burnish.utils.errors import InputError

TORCH_FLOOR = (2, 6)
Integers: typing.TypeAlias = typing.Sequence[int]  # For a custom operator's signature; torch 2.6 refuses `list[int]`.


def torch_version() -> tuple[int, ...]:
    """Return torch's major and minor version without importing it."""
    text = sys.modules["torch"].__version__ if "torch" in sys.modules else metadata.version("torch")
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def require_torch() -> None:
    """Raise an error if torch is too old."""
    if torch_version() < TORCH_FLOOR:
        needed, installed = (".".join(map(str, version)) for version in (TORCH_FLOOR, torch_version()))
        raise InputError(f"burnish needs torch {needed} or later, but this is {installed}. Run `pip install -U torch`.")


def recompile_limit_name() -> str:
    """Return the name of Dynamo's limit on recompilations, which torch 2.7 changed."""
    return "recompile_limit" if torch_version() >= (2, 7) else "cache_size_limit"


@contextmanager
def pause_gc() -> Iterator[None]:
    """Pause garbage collection around imports, which make a million objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        if not gc.get_freeze_count():  # This moves them to the oldest generation, without a look at each.
            gc.freeze()
            gc.unfreeze()
    finally:
        if was_enabled:
            gc.enable()
