"""`scoped`, which keeps what a trainer changes in the process to the trainer's own methods."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, TypeVar, cast

from burnish.utils import verbosity
from burnish.utils.hardware import tuned_cpu_allocator
from burnish.utils.modules import override_attributes
from burnish.utils.seeds import preserve_rng_state
from burnish.utils.tf32 import allow_tf32

if TYPE_CHECKING:
    from burnish.trainers.base import Trainer

Function = TypeVar("Function", bound=Callable[..., object])


def scoped(method: Function) -> Function:
    """Decorate a trainer's method, so that the run's process-wide settings hold only while it runs.

    These are `log_level`, `tf32`, the allocator's settings and the interventions. The global random generators get
    their states back afterwards.
    """

    @wraps(method)
    def wrapper(self: "Trainer", *args: object, **kwargs: object) -> object:
        device, tunes, self._has_begun = self.args.device, self.args.tune_cpu_allocator, True
        with (
            verbosity(self.args.log_level),
            preserve_rng_state(device),
            tuned_cpu_allocator(device, tunes),
            allow_tf32(device, self.args.tf32),
            override_attributes([self.args], **self._settings_from_arguments()),
            self._intervening(),
        ):
            return method(self, *args, **kwargs)

    return cast(Function, wrapper)
