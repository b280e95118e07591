"""The base class of every method's preprocessor, which turns rows into examples."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

from burnish.data.batching import Task, run_tasks
from burnish.data.formats import RowFormats
from burnish.data.images import attach_images
from burnish.data.masks import LossMasks
from burnish.data.rows import BadRowError, DroppedRow, Row
from burnish.data.sequence import ImageSplitError, TokenSequence
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import ProcessingClass, TextTokenizer

Entry = TypeVar("Entry")
Rejection = BadRowError | DroppedRow


class Preprocessor(ABC, Generic[Entry]):
    """Encodes every row as an entry. An entry is also an example, which the batch size counts, unless it `rearranges`.

    With `keep_columns`, every sequence carries its row's columns as the user gave them.
    """

    cache_fields: ClassVar[tuple[str, ...]] = ()  # the config fields that a subclass's entries depend on

    def __init__(self, processing_class: ProcessingClass, args: Any, keep_columns: bool = False) -> None:
        self.args = args  # the method's config
        self.keep_columns = keep_columns
        self.text = TextTokenizer(processing_class, getattr(args, "chat_template_kwargs", None))
        self.masks = LossMasks(self.text)
        self._text_field = getattr(args, "dataset_text_field", "text")
        has_template = self.text.tokenizer.chat_template is not None
        reads_text = hasattr(args, "dataset_text_field") and not getattr(args, "assistant_only_loss", False)
        self.formats = RowFormats(args.columns, self._text_field, has_template, reads_text)

    @abstractmethod
    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[Entry]:
        """Return a row's entry and count it in `stats`, or raise `BadRowError` or `DroppedRow`."""

    @abstractmethod
    def sequences(self, example: Any) -> dict[str, TokenSequence]:
        """Return the sequences that the model sees of an example, under names to show to a user."""

    def normalize(self, row: Row) -> Row:
        """Return a row under the standard column names."""
        return self.formats.convert(row)

    def rearranges(self, training: bool) -> bool:
        """Return whether entries have to pass through `arrange` to become examples."""
        return False

    def arrange(self, entries: Sequence[Entry], training: bool) -> Iterable[object]:
        """Turn entries into examples, for instance by packing them."""
        return entries

    def finish(self, examples: Sequence[Any], stats: DatasetStats) -> Sequence[object]:
        """Check the finished examples, and return them with any state that the method keeps beside them."""
        return examples

    def min_examples(self, entry: Entry) -> float:
        """Return the least that an entry contributes to `args.examples_needed`."""
        return 1

    @property
    def runs_user_code(self) -> bool:
        """Whether a row goes through a function that may keep a state or draw random numbers."""
        return False

    @property
    def may_run_in_workers(self) -> bool:
        """Whether forked processes may prepare the rows. As in TRL, a user's function is forked only on request."""
        return not self.keep_columns and (not self.runs_user_code or bool(self.args.dataset_num_proc))

    def cache_key(self, training: bool) -> str | None:
        """Return everything besides the rows that the entries depend on, or None if that cannot be known."""
        names = ("columns", "encoding", "skip_bad_rows", "chat_template_kwargs", "dataset_text_field")
        settings = [getattr(self.args, name, None) for name in (*names, *self.cache_fields)]
        key = self.text.cache_key
        return key and json.dumps([type(self).__name__, self.rearranges(training), key, settings], default=repr)

    def entries(self, rows: Iterable[Row], stats: DatasetStats, training: bool) -> Iterator[Entry]:
        """Yield the entries of the usable rows, and count the other rows in `stats`."""
        return (entry for _, entry in self.usable_rows(rows, stats, training))

    def usable_rows(self, rows: Iterable[Row], stats: DatasetStats, training: bool) -> Iterator[tuple[Row, Entry]]:
        """Yield each usable row with its entry, and count the other rows in `stats`."""

        def task(row: Row) -> Task[tuple[Row, Entry | Rejection]]:
            return row, (yield from self._try_encode(row, stats, training))

        for row, result in run_tasks(self.text.tokenizer, map(task, rows)):
            stats.corrected += row.report.is_corrected
            if isinstance(result, DroppedRow):
                stats.dropped[str(result)] += 1
            elif not isinstance(result, BadRowError):
                stats.record_warnings(row)
                yield row, result
            elif self.args.skip_bad_rows:
                stats.record_skipped(row.error(result))
            else:
                raise row.error(result) from result.__cause__

    def _try_encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[Entry | Rejection]:
        if row.fault is not None:
            return BadRowError(row.fault)
        if self.keep_columns and row.source_columns is None:
            row = replace(row, source_columns=row.values)
        try:
            fetch_urls = getattr(self.args, "fetch_image_urls", False)
            row = attach_images(self.normalize(row), self.text.image_token, fetch_urls, self._text_field)
            stats.images += len(row.lazy_images)
            entry = yield from self.encode(row, stats, training)
            for image in row.lazy_images:
                stats.image_tokens = max(stats.image_tokens, len(self.text.image_tokens(image)[1]))
            return entry
        except ImageSplitError:
            return DroppedRow(f"with an image across the limit of max_length={self.args.max_length}")
        except (BadRowError, DroppedRow) as error:
            return error
        except RecursionError:
            return BadRowError("it is nested too deeply")
