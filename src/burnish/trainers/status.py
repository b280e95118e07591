"""What scripts ask a trainer about itself, under the names of transformers and TRL."""

from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING

from torch import nn
from torch.utils.data import DataLoader

from burnish.config.training import TrainingConfig
from burnish.trainers import members
from burnish.utils import is_main_process, process_info
from burnish.utils.terms import BatchSchedule


class StatusMixin:
    """Answers what scripts ask about a run, and reads the settings that TRL copies to its trainers from `args`."""

    args: TrainingConfig
    batch_schedule: BatchSchedule
    model: nn.Module
    is_deepspeed_enabled = False

    def is_world_process_zero(self) -> bool:
        """Return whether this is the main process."""
        return is_main_process()

    def is_local_process_zero(self) -> bool:
        """Return whether this is the first process on its machine."""
        return process_info().local_rank == 0

    def get_tp_size(self) -> int:
        """Return over how many processes the weights of a layer are split."""
        return getattr(self.args, "tp_size", 1)

    def get_cp_size(self) -> int:
        """Return over how many processes a sequence is split."""
        return getattr(self.args, "cp_size", 1)

    def get_total_train_batch_size(self, args: TrainingConfig) -> int:
        """Return the examples of an optimizer step, over all processes."""
        return getattr(args, "examples_per_step", self.batch_schedule.examples // self.batch_schedule.steps)

    def num_examples(self, dataloader: DataLoader[object]) -> int:
        """Return the length of a data loader's dataset."""
        assert isinstance(dataloader.dataset, Sized)
        return len(dataloader.dataset)

    def metrics_format(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return metrics rounded for reading."""
        return {name: round(value, 4) if isinstance(value, float) else value for name, value in metrics.items()}

    if not TYPE_CHECKING:  # With it, a type checker would accept any attribute.

        def __getattr__(self, name: str) -> object:
            if field := members.copied_setting(name, vars(self).get("args")):
                return getattr(self.args, field)
            if name in members.LEFT_OUT:
                raise AttributeError(f"{type(self).__name__} has no {name}. {members.LEFT_OUT[name]}.")
            return object.__getattribute__(self, name)  # This raises the usual error, or that of a property.
