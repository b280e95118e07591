"""Timing the code of a subclass, under the names of `trl.extras.profiling`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, TypeVar, cast

if TYPE_CHECKING:
    from burnish.trainers.base import Trainer

__all__ = ["profiling_context", "profiling_decorator"]
Function = TypeVar("Function", bound=Callable[..., object])


@contextmanager
def profiling_context(trainer: "Trainer", name: str) -> Iterator[None]:
    """Time the block. The next training log has the mean of its seconds."""
    started = time.perf_counter()
    yield
    if hasattr(trainer, "_metrics"):  # As in TRL, an object that is no trainer logs nothing.
        metric = f"profiling/Time taken: {type(trainer).__name__}.{name}"
        trainer._metrics["train"][metric].append(time.perf_counter() - started)


def profiling_decorator(func: Function) -> Function:
    """Time every call of a trainer's method."""

    @wraps(func)
    def wrapper(self: "Trainer", *args: object, **kwargs: object) -> object:
        with profiling_context(self, func.__name__):
            return func(self, *args, **kwargs)

    return cast(Function, wrapper)
