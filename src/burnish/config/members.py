"""What scripts and callbacks read from transformers' `TrainingArguments`, beside its fields."""

import logging
import math
from contextlib import AbstractContextManager
from enum import Enum
from typing import TYPE_CHECKING

from burnish.utils import is_main_process, process_info

if TYPE_CHECKING:
    import torch


class ArgumentsMixin:
    """Gives a config the properties and methods of transformers' `TrainingArguments`."""

    use_cpu: bool
    log_level: str
    log_level_replica: str
    warmup_steps: float

    world_size = property(lambda _: process_info().size)
    process_index = property(lambda _: process_info().rank)
    local_process_index = property(lambda _: process_info().local_rank)
    should_save = should_log = property(lambda _: is_main_process())
    n_gpu = property(lambda self: int(self.device.type != "cpu"))  # A process drives one at most.

    @property
    def device(self) -> "torch.device":
        """The device on which this process trains."""
        from burnish.utils.hardware import find_device  # This imports torch.

        return find_device(self.use_cpu)

    @property
    def parallel_mode(self) -> Enum:
        """Whether the run has several processes, as transformers' `ParallelMode`."""
        from transformers.training_args import ParallelMode

        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    def main_process_first(self, local: bool = True, desc: str = "work") -> AbstractContextManager[None]:
        """Make the other processes wait until the first has left the block: that of each machine, if `local`."""
        from accelerate import PartialState

        state = PartialState() if PartialState._shared_state else PartialState(cpu=self.device.type == "cpu")
        return state.local_main_process_first() if local else state.main_process_first()

    def get_process_log_level(self) -> int:
        """Return the level at which this process should log. `passive` stands for that of transformers."""
        from transformers.utils.logging import get_verbosity

        name = self.log_level if is_main_process() else self.log_level_replica
        return logging.getLevelNamesMapping().get(name.upper()) or get_verbosity()

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """Return `warmup_steps` as a count, where it is a fraction."""
        return math.ceil(self.warmup_steps * (num_training_steps if self.warmup_steps < 1 else 1))
