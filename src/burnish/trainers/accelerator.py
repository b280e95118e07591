"""`trainer.accelerator`: the members of accelerate's `Accelerator` that scripts and overrides use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

from burnish.config.training import TrainingConfig
from burnish.distributed import world_group
from burnish.distributed.world import RankGroup
from burnish.training.loaders import BatchSampler, PreparedLoader
from burnish.utils import InputError, is_main_process, process_info
from burnish.utils.hardware import compute_dtype

Tensors = TypeVar("Tensors")  # a tensor, or lists, tuples and dicts of them
Items = Sequence[object] | Mapping[str, Sequence[object]]


class Accelerator:
    """What scripts use of accelerate's `Accelerator`, built on burnish's own process groups.

    Every rank must make the same calls of the methods that gather, reduce or wait.
    """

    def __init__(
        self, args: TrainingConfig, backward: Callable[[Tensor], None], data_ranks: Callable[[], RankGroup]
    ) -> None:
        self._data_ranks = data_ranks
        self._args, self.device, self.backward = args, args.device, backward
        self.process_index, self.num_processes = world_group().rank, world_group().size
        self.local_process_index = process_info().local_rank
        self.is_main_process, self.is_local_main_process = is_main_process(), self.local_process_index == 0
        self.is_last_process = self.process_index == self.num_processes - 1
        self.use_distributed = self.num_processes > 1

    @property
    def mixed_precision(self) -> str:
        """The compute precision under accelerate's name for it: bf16, fp16 or no."""
        dtype = compute_dtype(self.device, self._args.bf16, self._args.fp16)
        return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, "no")

    def print(self, *args: object, **kwargs: object) -> None:
        """Print in the main process only."""
        if self.is_main_process:
            print(*args, **kwargs)  # type: ignore[call-overload]

    def wait_for_everyone(self) -> None:
        """Wait until all processes have called this."""
        world_group().all_reduce_max(0)

    end_training = wait_for_everyone  # The trackers close with the run, and the process group with the process.

    def main_process_first(self) -> AbstractContextManager[None]:
        """Make the other processes wait until the main one has left the block."""
        return self._in_turn(self.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        """Make the other processes wait until the first of each machine has left the block."""
        return self._in_turn(self.is_local_main_process)

    @contextmanager
    def split_between_processes(self, inputs: Items) -> Iterator[Items]:
        """Yield this rank's share of a list, or of every list in a dict."""
        share = world_group().local_slice
        if isinstance(inputs, Mapping):
            yield {name: values[share(len(values))] for name, values in inputs.items()}
        else:
            yield inputs[share(len(inputs))]

    def autocast(self) -> AbstractContextManager[None]:
        """Return a context that changes nothing, since a run's weights are in the compute dtype already."""
        return nullcontext()

    def prepare(self, *parts: object) -> object:
        """Deal a data loader's batches out to the ranks, and move a model to the device. The rest stays as it is."""

        def prepared(part: object) -> object:
            if isinstance(part, DataLoader) and not isinstance(part.batch_sampler, BatchSampler):
                return PreparedLoader(part, self._data_ranks(), self.device)
            return part.to(self.device) if isinstance(part, nn.Module) else part

        return prepared(*parts) if len(parts) == 1 else tuple(map(prepared, parts))

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> nn.Module:  # fmt: skip
        """Return the model, which burnish never wraps."""
        return model

    def gather(self, tensor: Tensors) -> Tensors:
        """Concatenate every rank's tensor along the first dimension."""
        if not self.use_distributed:
            return tensor
        return tree_map_only(Tensor, lambda own: world_group().all_gather(torch.atleast_1d(own.detach())), tensor)

    def gather_for_metrics(self, input_data: Tensors, use_gather_object: bool = False) -> Tensors:
        """Gather tensors, or else join every rank's list of objects."""
        if not self.use_distributed or (not use_gather_object and all(map(torch.is_tensor, tree_leaves(input_data)))):
            return self.gather(input_data)
        parts = world_group().all_gather_object(cast(Sequence[object], input_data))
        return cast(Tensors, [item for part in parts for item in part])

    def reduce(self, tensor: Tensors, reduction: str = "sum", scale: float = 1.0) -> Tensors:
        """Return the ranks' sum or mean, times `scale`."""
        if reduction not in ("sum", "mean"):
            raise InputError(f"reduction must be 'sum' or 'mean', not {reduction!r}.")
        scale /= self.num_processes if reduction == "mean" else 1

        def reduced(own: Tensor) -> Tensor:
            total = world_group().all_sum(own.detach().clone())
            return total if scale == 1 else total * scale

        return tree_map_only(Tensor, reduced, tensor)

    def pad_across_processes(
        self, tensor: Tensors, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Tensors:
        """Pad along `dim` to the largest size that any rank has."""

        def padded(own: Tensor) -> Tensor:
            missing = world_group().all_reduce_max(own.shape[dim])[0] - own.shape[dim]
            sides = (missing, 0) if pad_first else (0, missing)
            return pad(own.movedim(dim, -1), sides, value=pad_index).movedim(-1, dim)

        return tree_map_only(Tensor, padded, tensor)

    @contextmanager
    def _in_turn(self, is_first: bool) -> Iterator[None]:
        if not is_first:
            self.wait_for_everyone()
        yield
        if is_first:
            self.wait_for_everyone()
