"""From a dataset to the items that a run trains on: read, encoded, cached, held out, mixed and arranged."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from burnish.data.cache import cached, stored
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import Row
from burnish.data.sources import Mixture, Source, as_mixture, describe, open_source
from burnish.data.stats import DatasetStats
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger, plural
from burnish.utils.process import is_main_process
from burnish.utils.seeds import permutation

logger = get_logger(__name__)
_STREAM_WINDOW = 1024  # entries that are arranged together, so that a longer run begins with the same items


@dataclass(frozen=True)
class LoadedDataset:
    items: Sequence[Any]
    stats: DatasetStats
    note: str  # for the model card
    held_out: Sequence[Any] | None = None
    is_stream: bool = False


class Picked(Sequence[Any]):
    """Entries of several tables, by their numbers in all of them end to end."""

    def __init__(self, tables: Sequence[Sequence[Any]], numbers: np.ndarray) -> None:
        self._tables, self._numbers = tables, numbers
        self._starts = np.cumsum([0, *map(len, tables)])

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        table = int(np.searchsorted(self._starts, self._numbers[index], side="right")) - 1
        return self._tables[table][int(self._numbers[index] - self._starts[table])]


def load_examples(
    dataset: Any,
    role: str,
    preprocessor: Preprocessor[Any],
    training: bool,
    split: str = "",
    enough: float | None = None,
) -> LoadedDataset:
    """`role` is the argument that the dataset was passed as. A stream is read until its entries are worth `enough`."""
    mixture, args = as_mixture(dataset), preprocessor.args
    names = [role] if len(mixture.datasets) == 1 else [f"{role}, {describe(each)}" for each in mixture.datasets]
    split = split or ("train" if training else "test")
    sources = [
        open_source(each, role, split, preprocessor.layouts.names, preprocessor.keep_columns)
        for each in mixture.datasets
    ]
    fraction = getattr(args, "eval_fraction", None) if training else None
    if training and any(each.is_stream for each in sources) and ((enough := args.examples_needed) is None or fraction):
        raise InputError(f"{role} is a stream, which has no length. Set max_steps, and leave out eval_fraction.")
    tables, all_stats = zip(
        *(_encoded(*each, preprocessor, training, enough) for each in zip(sources, names, strict=True)), strict=True
    )
    stats = DatasetStats.of_all(role, all_stats)
    note = "; ".join(f"{own}, from {describe(each)}" for own, each in zip(all_stats, mixture.datasets, strict=True))
    is_stream = training and len(sources) == 1 and sources[0].is_stream

    def arranged(entries: Sequence[Any], training: bool) -> Sequence[Any]:
        if preprocessor.rearranges(training):
            starts = range(0, len(entries), _STREAM_WINDOW)
            windows = (entries[each : each + _STREAM_WINDOW] for each in starts) if is_stream else [entries]
            items = (item for window in windows for item in preprocessor.arrange(window, training))
            entries = list(items) if all(each.is_in_memory for each in sources) else stored(items, stats)
        return preprocessor.finish(entries, stats)

    if len(tables) == 1 and not fraction:
        return LoadedDataset(arranged(tables[0], training), stats, note, is_stream=is_stream)
    kept, held_out = _divided(list(map(len, tables)), fraction, args.order_seed, role)
    items = arranged(Picked(tables, _mixed(kept, mixture, role)), training)
    return LoadedDataset(items, stats, note, arranged(Picked(tables, held_out), False) if fraction else None)


def _encoded(
    source: Source, name: str, preprocessor: Preprocessor[Any], training: bool, enough: float | None
) -> tuple[Sequence[Any], DatasetStats]:
    own = preprocessor.key(training) if source.key else None
    key, stats = own and f"{source.key}\n{own}", DatasetStats(name)
    entries: Sequence[Any]
    if (table := cached(key)) is not None:
        entries, stats = table, replace(table.stats, name=name)
    else:
        found = preprocessor.entries(_watched(source, name), stats, training)
        found = _until(enough, found, preprocessor) if source.is_stream and enough is not None else found
        entries = list(found) if source.is_in_memory else stored(found, stats, key)
    if not stats.kept + stats.dropped.total() + stats.skipped:
        raise InputError(f"{source.name} has no rows.")
    stats.report()
    return entries, stats


def _until(enough: float, entries: Iterable[Any], preprocessor: Preprocessor[Any]) -> Iterator[Any]:
    """Of a stream, which may have no end."""
    worth = 0.0
    for number, entry in enumerate(entries, start=1):
        yield entry
        worth += preprocessor.worth(entry)
        if worth >= enough and number % _STREAM_WINDOW == 0:
            return


def _watched(source: Source, name: str) -> Iterator[Row]:
    columns = TextColumn(name, markup=False), BarColumn(), TextColumn("{task.completed:,} rows"), TimeElapsedColumn()
    is_shown = sys.stderr.isatty() and is_main_process()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_shown) as bar:
        task = bar.add_task("", total=source.count)
        for number, row in enumerate(source.rows, start=1):
            if number % 256 == 0:
                bar.update(task, completed=number)
            if number % 200_000 == 0 and not is_shown:
                logger.info(f"{name}: {number:,} rows read.")
            yield row


def _divided(sizes: list[int], fraction: float | None, seed: int, role: str) -> tuple[list[np.ndarray], np.ndarray]:
    """The numbers of each table's entries to train on, and of all that are held out."""
    kept, held_out, start = [], [], 0
    for size in sizes:
        order, count = start + permutation(size, seed, "held out"), max(round(size * fraction), 1) if fraction else 0
        if count >= size:
            raise InputError(f"eval_fraction={fraction} leaves none of {plural(size, 'row')} to train on.")
        kept.append(np.sort(order[count:]))
        held_out.append(np.sort(order[:count]))
        start += size
    if fraction:
        logger.info(f"{role}: {plural(sum(map(len, held_out)), 'row')} held out for evaluation.")
    return kept, np.concatenate(held_out)


def _mixed(numbers: list[np.ndarray], mixture: Mixture, role: str) -> np.ndarray:
    if mixture.shares is None:
        return np.concatenate(numbers)
    scale = (max if mixture.repeats else min)(
        len(own) / share for own, share in zip(numbers, mixture.shares, strict=True)
    )
    counts = [round(scale * share) for share in mixture.shares]
    parts = (f"{count:,} from {describe(each)}" for count, each in zip(counts, mixture.datasets, strict=True))
    logger.info(f"{role}: an epoch has {', '.join(parts)}.")
    return np.concatenate([np.resize(own, count) for own, count in zip(numbers, counts, strict=True)])
