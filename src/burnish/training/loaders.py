"""Data loaders: a run's order as a batch sampler, and the order of a run that reads a user's loader."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

from torch import Tensor, device
from torch.utils._pytree import tree_map_only

from burnish.config.language_model import LanguageModelConfig
from burnish.distributed.world import RankGroup
from burnish.training.data_order import DataOrder
from burnish.utils import InputError, logger, plural
from burnish.utils.fingerprint import fingerprint
from burnish.utils.seeds import permutation, seed_everything
from burnish.utils.terms import Round


@dataclass(frozen=True)
class Collated:
    """A batch of a user's loader. It takes the place of an example."""

    inputs: Mapping[str, Any]
    is_dummy: bool  # This rank has run out of batches before the others.


@dataclass
class BatchSampler:
    """This rank's batches of indices. Every pass is the next epoch of a run."""

    total: int
    size: int
    ranks: RankGroup
    seed: int | None = None  # None keeps the examples' own order.
    drop_last: bool = False
    epoch: int = 0

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Sequence[int]]:
        order = range(self.total) if self.seed is None else permutation(self.total, self.seed, "order", self.epoch)
        self.epoch += 1
        for start in self._starts:
            yield list(map(int, order[start : start + self.size]))

    @property
    def _starts(self) -> range:
        end = self.total - self.total % self.size if self.drop_last else self.total
        return range(self.ranks.rank * self.size, end, self.ranks.size * self.size)


class PreparedLoader:
    """What `accelerator.prepare` makes of a loader: this rank's share of its batches, on the device."""

    def __init__(self, loader: Any, ranks: RankGroup, device: device) -> None:
        self.base_dataloader, self._ranks, self._device = loader, ranks, device

    def __len__(self) -> int:
        return len(range(self._ranks.rank, len(self.base_dataloader), self._ranks.size))

    def __iter__(self) -> Iterator[object]:
        for batch in islice(self.base_dataloader, self._ranks.rank, None, self._ranks.size):
            batch = dict(batch) if isinstance(batch, Mapping) else batch
            yield tree_map_only(Tensor, lambda values: values.to(self._device), batch)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "base_dataloader"), name)


class LoaderReader:
    """Reads a user's loader so that every pass follows from the seed, and all ranks get as many batches."""

    def __init__(self, loader: Any, method: str, args: LanguageModelConfig, ranks: RankGroup) -> None:
        """`method` is the override that returned the loader."""
        self._loader, self._method, self._args = loader, method, args
        try:
            lengths = ranks.all_gather_object(len(loader))
        except TypeError:
            raise InputError(f"{method} must return a loader with a length. Pass a stream as the dataset.") from None
        if not min(lengths):
            raise InputError(f"The loader of {method} needs at least one batch for every process.")
        self.length = max(lengths)

    def read(self, epoch: int) -> Iterator[Collated]:
        """Yield the batches of one pass."""
        loader, seed, device = self._loader, self._args.order_seed, self._args.device
        for part in (loader, getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        seed_everything(seed, "loader", epoch, device=device)
        batches, last = iter(loader), None
        for index in range(self.length):
            seed_everything(seed, "loader", epoch, index, device=device)
            batch = next(batches, None)
            last = last if batch is None else batch
            if not isinstance(last, Mapping):
                raise InputError(f"The loader of {self._method} must give dicts of tensors, not {type(last).__name__}.")
            yield Collated(last, batch is None)
        if next(batches, None) is not None:  # A sampler may also advance its state at the end of a pass.
            raise InputError(f"The loader of {self._method} gives more batches than its length of {len(loader)}.")


class LoaderOrder(DataOrder[Any]):
    """The order of a run whose batches come from the user's own `get_train_dataloader`.

    A step takes `gradient_accumulation_steps` batches. A resumed run reads the loader again from its start.
    """

    def __init__(self, reader: LoaderReader, args: LanguageModelConfig) -> None:
        if args.batch_size is not None:
            raise InputError("With your own get_train_dataloader, set gradient_accumulation_steps and not batch_size.")
        self._size, self.is_stream = args.gradient_accumulation_steps, False
        self.steps_per_epoch = math.ceil(reader.length / self._size)
        self.total_steps = args.total_steps(self.steps_per_epoch)
        steps = chain.from_iterable(self._in_steps(reader.read(epoch)) for epoch in count())
        first = next(steps)
        self._steps = chain([first], steps)
        tensors = ((name, values) for name, values in first[0].inputs.items() if isinstance(values, Tensor))
        tokens = {name: values.tolist() for name, values in tensors if name.endswith("input_ids")}
        self.identity = {
            "batch size": f"{self._size} of a loader's batches for 1 step",
            "data": f"a loader of length {reader.length} whose first batch has the digest {fingerprint(tokens)}",
        }

    def rounds(self, step: int) -> Iterator[tuple[Round, Sequence[Collated]]]:
        if step:
            logger.info(f"Reading the batches of {plural(step, 'finished step')} again, to find the loader's place.")
        return ((Round(index), batches) for index, batches in islice(enumerate(self._steps), step, None))

    def _in_steps(self, batches: Iterable[Collated]) -> Iterator[list[Collated]]:
        return iter(lambda: list(islice(batches, self._size)), [])
