"""`skip_prepare_dataset`: rows that are trained as they are, or that only the user's collator can read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from os import PathLike
from typing import Any

import numpy as np

from burnish.config.sft import SFTConfig
from burnish.data.batching import Task
from burnish.data.loading import MAX_EVAL_STREAM_ROWS, LoadedDataset
from burnish.data.rows import BadRowError, DroppedRow, Row
from burnish.data.sequence import TokenSequence
from burnish.data.sft import SFTExample, SFTPreprocessor
from burnish.data.stats import DatasetStats
from burnish.data.stream_rows import repeatable
from burnish.data.streams import ExampleStream, Windows
from burnish.utils import InputError, logger, plural
from burnish.utils.fingerprint import fingerprint
from burnish.utils.lazy import LazySequence

_MASKS = ("completion_mask", "assistant_masks")
_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "seq_lengths")
_UNREAD_WINDOW = 256  # rows, which may hold decoded images
SAMPLED_ROWS = 8  # These identify a dataset for resuming, and stand for the lengths of its rows.


@dataclass(frozen=True)
class UnreadRow:
    """An example that is read at its step, so that a dataset's transform runs anew and no images pile up."""

    index: int
    digest: str
    role: str = field(hash=False)
    rows: Sequence[Any] = field(hash=False, repr=False)

    def read(self, removes_unused_columns: bool = False) -> Any:
        """Return the row. As in TRL, only a tokenized one has unused columns."""
        row = self.rows[self.index]
        is_cut = removes_unused_columns and isinstance(row, Mapping) and "input_ids" in row
        return {name: row[name] for name in _TOKEN_COLUMNS if name in row} if is_cut else row


class UnpreparedPreprocessor(SFTPreprocessor):
    """Reads rows under `skip_prepare_dataset`.

    Neither truncates nor packs rows of `input_ids`. Rows with images are tokenized, as TRL's collator does.
    """

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[SFTExample]:
        if row.lazy_images:
            return (yield from super().encode(row, stats, training))
        if "input_ids" not in row:
            raise row.missing_column_error("'input_ids' or a data_collator under skip_prepare_dataset", "input_ids")
        if "labels" not in row and any(mask in row for mask in _MASKS):
            raise BadRowError("skip_prepare_dataset reads no masks. Add a 'labels' column, with -100 where they are 0")
        whole = self._from_input_ids(row, reads_masks=False)
        lengths = row["seq_lengths"] if "seq_lengths" in row else [len(whole)]
        if np.ndim(lengths) != 1 or sum(lengths) != len(whole):
            raise BadRowError("its 'seq_lengths' must add up to the number of its tokens")
        parts = (whole[int(end - length) : int(end)] for end, length in zip(np.cumsum(lengths), lengths, strict=True))
        if not (example := [part for part in parts if part.num_loss_tokens]):
            raise DroppedRow("with no token to train")
        stats.record_kept(list(map(len, example)))
        return example

    def sequences(self, example: SFTExample | UnreadRow) -> dict[str, TokenSequence]:
        return {} if isinstance(example, UnreadRow) else super().sequences(example)

    def rearranges(self, training: bool) -> bool:
        return False

    def cache_key(self, training: bool) -> None:
        return None

    def tokenize(self, examples: Iterable[UnreadRow]) -> list[SFTExample]:
        """Read rows of `input_ids` now."""
        rows = (Row(example.read(), f"{example.role}, row {example.index + 1}") for example in examples)
        return list(self.entries(rows, DatasetStats(""), False))


def has_transform(dataset: object) -> bool:
    """Return whether a dataset makes its rows anew whenever they are read."""
    return getattr(dataset, "_format_type", None) == "custom"


def load_unread(dataset: Any, role: str, args: SFTConfig, training: bool, lazily: bool) -> LoadedDataset:
    """Return a dataset's rows as `UnreadRow`s. Unless a stream is read `lazily`, its rows are kept in memory."""
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if isinstance(dataset, str | PathLike | Mapping) or not (is_indexed or isinstance(dataset, Iterable)):
        raise InputError(
            f"With skip_prepare_dataset and a data_collator, {role} must be a Dataset, a list or a stream."
        )
    if training and args.eval_fraction:
        raise InputError("eval_fraction cannot split rows that are read at their step. Pass an eval_dataset.")
    if not is_indexed:
        if training and args.examples_needed is None:
            raise InputError(f"{role} is a stream, which has no length. Set max_steps.")
        if lazily:
            return _stream_unread(repeatable(dataset, role), role, args)
        dataset = list(islice(dataset, int(args.examples_needed or 0) if training else MAX_EVAL_STREAM_ROWS + 1))
        if not training and len(dataset) > MAX_EVAL_STREAM_ROWS:
            raise InputError(f"{role} is a stream of more than {MAX_EVAL_STREAM_ROWS:,} rows. Cut it with .take(n).")
    if not (size := len(dataset)):
        raise InputError(f"{role} has no rows.")
    stored = dataset.with_format(None) if has_transform(dataset) else dataset
    digests = {index: fingerprint(stored[index]) for index in range(min(size, SAMPLED_ROWS))}
    examples = LazySequence(size, lambda index: UnreadRow(index, digests.get(index, ""), role, dataset))
    note = f"{role}: {plural(size, 'row')}, left as they are for skip_prepare_dataset"
    logger.info(f"{note}.")
    return LoadedDataset(examples, DatasetStats(role, kept=size), note, is_stream=training and not is_indexed)


def _stream_unread(dataset: Any, role: str, args: SFTConfig) -> LoadedDataset:
    def make_windows(rows: Iterator[Any]) -> Windows:
        while window := list(islice(rows, _UNREAD_WINDOW)):
            digests = chain(map(fingerprint, window[:SAMPLED_ROWS]), repeat(""))
            yield [UnreadRow(index, next(digests), role, window) for index in range(len(window))], len(window)

    stream = ExampleStream(dataset, lambda: dataset, make_windows, args.stream_buffer_size, args.order_seed)
    stream.read_head(lambda head: len(head) > 1 or len(head[0].examples) == _UNREAD_WINDOW)
    if not stream.examples:
        raise InputError(f"{role} has no rows.")
    note = f"{role}: a stream, left as it is for skip_prepare_dataset"
    logger.info(f"{note}.")
    return LoadedDataset(stream.examples, DatasetStats(role), note, is_stream=True, stream=stream)
