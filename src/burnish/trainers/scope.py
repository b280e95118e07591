"""`scoped`, which keeps what a trainer changes in the process to the trainer's own methods."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, TypeVar, cast

from burnish.utils import verbosity
from burnish.utils.hardware import tuned_cpu_allocator
from burnish.utils.seeds import preserve_rng_state

if TYPE_CHECKING:
    from burnish.trainers.base import Trainer

Function = TypeVar("Function", bound=Callable[..., object])


def scoped(method: Function) -> Function:
    """Apply `log_level`, and let a trainer change the random generators and the allocator, only during `method`."""

    @wraps(method)
    def wrapper(self: "Trainer", *args: object, **kwargs: object) -> object:
        device, tunes, self._has_begun = self.args.device, self.args.tune_cpu_allocator, True
        with verbosity(self.args.log_level), preserve_rng_state(device), tuned_cpu_allocator(device, tunes):
            return method(self, *args, **kwargs)

    return cast(Function, wrapper)
