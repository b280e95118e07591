"""From a dataset to a run's examples: rows are tokenized, held out, mixed and arranged."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from burnish.data import streams
from burnish.data.cache import Record, cache_key, cache_lock, read_cache, write_records, write_table
from burnish.data.preprocessor import Entry, Preprocessor
from burnish.data.rows import Row
from burnish.data.sources import Mixture, Source, as_mixture, describe, open_source
from burnish.data.splits import Split
from burnish.data.stats import DatasetStats
from burnish.data.stream_rows import interleaved, repeatable
from burnish.data.workers import prepare_in_workers, worker_count
from burnish.utils import InputError, escape_control_chars, is_main_process, logger, plural, process_info
from burnish.utils.lazy import LazySequence
from burnish.utils.seeds import permutation

MAX_EVAL_STREAM_ROWS, _MAX_EVAL_STREAM_CHARS = 100_000, 500_000_000
_MAX_STREAM_EXAMPLES = 10**10
_MAX_MIXTURE_ROWS, _MAX_MIXTURE_GROWTH = 10_000_000, 100  # an epoch is refused if it is past both


@dataclass(frozen=True)
class LoadedDataset:
    """A dataset's examples, with what became of its rows."""

    items: Sequence[Any]  # the examples, whose type the preprocessor decides
    stats: DatasetStats
    note: str  # describes the data in the model card
    held_out: Sequence[Any] | None = None  # the evaluation examples that `eval_fraction` set aside
    is_stream: bool = False
    stream: streams.ExampleStream | None = None  # If it is read as training goes, `items` are its first examples.
    eval_rows: Callable[[], Iterable[Row]] = tuple  # reads again the rows of an evaluation set, or those held out


def load_examples(
    dataset: object, role: str, preprocessor: Preprocessor, training: bool, split: str = "",
    enough: float | None = None, lazily: bool = False,
) -> LoadedDataset:  # fmt: skip
    """Turn a dataset into examples. `role` is its name in messages, such as "train_dataset".

    With `lazily`, a stream is read as training goes. Otherwise it is read now, until it has given `enough` examples.
    """
    mixture = as_mixture(dataset)
    args = preprocessor.args
    split = split or ("train" if training else "test")
    if lazily:
        mixture = replace(mixture, datasets=[repeatable(part, role) for part in mixture.datasets])
    open_part = partial(open_source, role=role, split=split, names=preprocessor.formats.names, encoding=args.encoding)
    sources = list(map(open_part, mixture.datasets))
    eval_fraction = getattr(args, "eval_fraction", None) if training else None
    if training and any(source.is_stream for source in sources):
        enough = args.examples_needed
        if enough is None or eval_fraction:
            advice = "Set max_steps" if enough is None else "Give an eval_dataset instead of eval_fraction"
            raise InputError(f"{role} is a stream, which has no length. {advice}.")
        if lazily:
            return _open_stream(mixture, sources, open_part, role, preprocessor)

    tables, all_stats, notes = [], [], []
    for part, source in zip(mixture.datasets, sources, strict=True):
        if source.is_stream and enough is None and not isinstance(part, Split | str):  # a file or a Hub split ends
            source = replace(source, rows=write_table(refuse_endless(source)))  # it is checked before it is tokenized
        if preprocessor.keep_columns:
            source = _keep_columns(source, part)
        name = role if len(sources) == 1 else f"{role}, {describe(part)}"
        table, stats = _tokenize(source, name, preprocessor, training, enough)
        tables.append(table)
        all_stats.append(stats)
        notes.append(f"{stats}, from {describe(part)}")
    stats = DatasetStats.merge(role, all_stats)
    note = "; ".join(notes)
    is_stream = training and len(sources) == 1 and sources[0].is_stream
    is_in_memory = preprocessor.keep_columns or all(source.is_in_memory for source in sources)

    def arrange(entries: Sequence[object], training: bool) -> Sequence[object]:
        if preprocessor.rearranges(training):
            starts = range(0, len(entries), streams.WINDOW)
            windows = (entries[start : start + streams.WINDOW] for start in starts) if is_stream else [entries]
            examples = (example for window in windows for example in preprocessor.arrange(window, training))
            entries = list(examples) if is_in_memory else write_table(examples)
        return preprocessor.finish(entries, stats)

    def read_again() -> Iterator[Row]:
        return (row for part in mixture.datasets for row in open_part(part).rows)

    def held_out_rows() -> Iterator[Row]:
        usable, wanted = preprocessor.usable_rows(read_again(), DatasetStats(role), True), set(held_out.tolist())
        return (row for index, (row, _) in enumerate(usable) if index in wanted)

    if len(tables) == 1 and not eval_fraction:
        return LoadedDataset(arrange(tables[0], training), stats, note, is_stream=is_stream, eval_rows=read_again)
    kept, held_out = _hold_out(list(map(len, tables)), eval_fraction, args.order_seed, role)
    examples = arrange(_select(tables, _mix(kept, mixture, role)), training)
    if not eval_fraction:
        return LoadedDataset(examples, stats, note, eval_rows=read_again)
    return LoadedDataset(examples, stats, note, arrange(_select(tables, held_out), False), eval_rows=held_out_rows)


def _open_stream(
    mixture: Mixture,
    sources: list[Source],
    open_part: Callable[[object], Source],
    role: str,
    preprocessor: Preprocessor,
) -> LoadedDataset:
    args, stats, ends = preprocessor.args, DatasetStats(role), all(source.is_local for source in sources)
    unread, reported = dict(enumerate(sources)), list[DatasetStats]()

    def rows_of(index: int) -> Iterator[Row]:
        part = mixture.datasets[index]
        source = unread.pop(index, None) or open_part(part)
        rows = (_keep_columns(source, part) if preprocessor.keep_columns else source).rows
        return (replace(row, values=copy(row.values)) for row in rows)  # A generator may reuse its dict.

    def make_windows(rows: Iterator[Row]) -> streams.Windows:
        for window in streams.tokenized_windows(rows, preprocessor, stats, ends):
            if reported:
                stats.report_since(reported.pop())
                reported.append(deepcopy(stats))
            yield window

    openers = [partial(rows_of, index) for index in range(len(sources))]
    open_rows = partial(interleaved, openers, mixture.shares, mixture.repeats)
    order_settings = args.stream_buffer_size, args.order_seed
    stream = streams.ExampleStream(mixture, open_rows, make_windows, *order_settings, preprocessor.runs_user_code)
    if not stats.kept + stats.left_out:
        raise InputError(f"{sources[0].name} has no rows.")
    stream.read_head(lambda head: len(head) > 1 or stats.kept >= streams.WINDOW)  # A short stream has a length.
    stats.report()
    reported.append(deepcopy(stats))
    order = f"through a shuffle buffer of {plural(stream.buffer_size, 'row')}" if stream.buffer_size else "in order"
    logger.info(f"{role} is a stream, which is read as training goes, {order}.")
    note = f"{role}: streamed from {', '.join(map(describe, mixture.datasets))}"
    return LoadedDataset(stream.examples, stats, note, is_stream=True, stream=stream)


def _tokenize(
    source: Source, name: str, preprocessor: Preprocessor, training: bool, enough: float | None
) -> tuple[Sequence[object], DatasetStats]:
    settings_key = source.cache_key and preprocessor.cache_key(training)
    key = cache_key(f"{source.cache_key}\n{settings_key}") if settings_key else ""
    table: Sequence[object]
    with cache_lock(key):
        if key and (cached := read_cache(key)):
            table, stats = cached[0], replace(cached[1], name=name)
        elif source.is_stream and enough is not None:
            entries = _take(source, enough, preprocessor, stats := DatasetStats(name), training)
            table = list(entries) if source.is_in_memory else write_table(entries)
        else:
            table = _prepare(source, preprocessor, stats := DatasetStats(name), training, key)
    if not stats.kept + stats.left_out:
        raise InputError(f"{source.name} has no rows.")
    stats.report()
    return table, stats


def _prepare(
    source: Source, preprocessor: Preprocessor, stats: DatasetStats, training: bool, key: str
) -> Sequence[Any]:
    def prepare(rows: Iterable[Row], stats: DatasetStats) -> Iterator[Any]:
        entries = preprocessor.entries(rows, stats, training)
        return entries if source.is_in_memory else map(Record.of, entries)

    workers = 1
    if preprocessor.may_run_in_workers:
        workers = worker_count(getattr(preprocessor.args, "dataset_num_proc", None))
    if not key:  # Without the cache's lock, all ranks of a machine prepare the rows at once.
        workers = max(workers // process_info().local_size, 1)
    entries = prepare_in_workers(prepare, _with_progress(source, stats.name), stats, workers)
    return list(entries) if source.is_in_memory else write_records(entries, stats, key)


def _keep_columns(source: Source, dataset: Any) -> Source:
    rows = source.rows
    if hasattr(dataset, "features") and not source.is_stream:  # a collator expects its format and decoded images
        rows = (replace(row, source_columns=columns) for row, columns in zip(rows, dataset, strict=True))
    return replace(source, rows=rows, cache_key=None, is_in_memory=True)


def refuse_endless(source: Source) -> Iterator[Row]:
    """Yield the rows of a stream that must end."""
    num_chars = 0
    for number, row in enumerate(source.rows, start=1):
        num_chars += len(repr(row.values))
        if number > MAX_EVAL_STREAM_ROWS or num_chars > _MAX_EVAL_STREAM_CHARS:
            is_large = num_chars > _MAX_EVAL_STREAM_CHARS
            limit = f"{_MAX_EVAL_STREAM_CHARS:,} characters" if is_large else f"{MAX_EVAL_STREAM_ROWS:,} rows"
            problem = f"{source.name} is a stream of more than {limit}, so it may be endless"
            raise InputError(f"{problem}. Cut it with .take(n), or pass a Dataset or a file, which have no such limit.")
        yield row


def _take(
    source: Source, enough: float, preprocessor: Preprocessor[Entry], stats: DatasetStats, training: bool
) -> Iterator[Entry]:
    """Yield a stream's entries until they give `enough` examples. Unless it is in files here, it may be endless."""
    if enough > _MAX_STREAM_EXAMPLES and not source.is_local:
        problem = f"{stats.name} is a stream, which is read before the run, and {enough:.3g} examples or tokens are due"
        raise InputError(f"{problem}. The limit is {_MAX_STREAM_EXAMPLES:.0e}, so lower max_steps or the batch size.")
    total, rows = 0.0, _with_progress(source, stats.name)
    try:
        for number, entry in enumerate(streams.usable_entries(rows, preprocessor, stats, training, source.is_local), 1):
            yield entry
            total += preprocessor.min_examples(entry)
            if total >= enough and number % streams.WINDOW == 0:
                return
    except streams.StuckError:
        if total < enough:
            raise


def _with_progress(source: Source, name: str) -> Iterator[Row]:
    label = TextColumn("{task.description}", markup=False)  # a column's own text is a format string
    columns = label, BarColumn(), TextColumn("{task.completed:,} rows"), TimeElapsedColumn()
    is_shown = sys.stderr.isatty() and is_main_process()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_shown) as bar:
        task = bar.add_task(escape_control_chars(name), total=source.count)
        for number, row in enumerate(source.rows, start=1):
            if source.count is not None and number > source.count + MAX_EVAL_STREAM_ROWS:
                raise InputError(f"{name} goes on past its length of {source.count:,}, so it may be endless.")
            if number % 256 == 0:
                bar.update(task, completed=number)
            if number % 200_000 == 0 and not is_shown:
                logger.info(f"{name}: {number:,} rows read.")
            yield row


def _hold_out(sizes: list[int], fraction: float | None, seed: int, role: str) -> tuple[list[np.ndarray], np.ndarray]:
    """Return every table's training indices and all the held-out ones. Indices run through the tables end to end."""
    kept, held_out = [], []
    for table, size in enumerate(sizes):
        order = sum(sizes[:table]) + permutation(size, seed, "held out")
        num_held = max(round(size * fraction), 1) if fraction else 0
        if num_held >= size:
            raise InputError(f"eval_fraction={fraction} leaves none of {plural(size, 'row')} to train on.")
        kept.append(np.sort(order[num_held:]))
        held_out.append(np.sort(order[:num_held]))
    if fraction:
        logger.info(f"{role}: {plural(sum(map(len, held_out)), 'row')} held out for evaluation.")
    return kept, np.concatenate(held_out)


def _mix(indices: list[np.ndarray], mixture: Mixture, role: str) -> np.ndarray:
    if mixture.shares is None:
        return np.concatenate(indices)
    scales = [len(part) / share for part, share in zip(indices, mixture.shares, strict=True)]
    exact_sizes = [(max(scales) if mixture.repeats else min(scales)) * share for share in mixture.shares]
    if sum(exact_sizes) > (limit := max(_MAX_MIXTURE_ROWS, _MAX_MIXTURE_GROWTH * sum(map(len, indices)))):
        problem = f"The dataset_weights {', '.join(map(str, mixture.shares))} repeat rows into an epoch of more than"
        raise InputError(f"{problem} {limit:,}, the limit for these datasets. Bring the weights closer together.")
    sizes = list(map(round, exact_sizes))
    if not all(sizes):
        logger.warning(f"{role}: the share of {describe(mixture.datasets[sizes.index(0)])} is less than one row.")
    parts = (f"{size:,} from {describe(dataset)}" for size, dataset in zip(sizes, mixture.datasets, strict=True))
    logger.info(f"{role}: an epoch has {', '.join(parts)}.")
    return np.concatenate(list(map(np.resize, indices, sizes)))


def _select(tables: Sequence[Sequence[Entry]], indices: np.ndarray) -> Sequence[Entry]:
    starts = np.cumsum([0, *map(len, tables)])

    def get(position: int) -> Entry:
        table = int(np.searchsorted(starts, indices[position], side="right")) - 1
        return tables[table][int(indices[position] - starts[table])]

    return LazySequence(len(indices), get)
