"""The base class of every method's preprocessor, which turns rows into examples and counts what became of them."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from burnish.data.batching import Task, run_tasks
from burnish.data.checks import CONTROL_TOKEN
from burnish.data.formats import RowFormats
from burnish.data.images import attach_images
from burnish.data.masks import LossMasks
from burnish.data.rows import BadRowError, DroppedRow, Row
from burnish.data.sequence import ImageSplitError, TokenSequence
from burnish.data.tokenization import ProcessingClass, TextTokenizer
from burnish.utils import InputError, logger, plural

_MAX_LOGGED_ERRORS = 20
_MAX_RECORDED_ERRORS = 10_000
_MAXIMA = ("longest", "largest", "image_tokens")
Entry = TypeVar("Entry")
Rejection = BadRowError | DroppedRow


@dataclass
class DatasetStats:
    name: str
    kept: int = 0
    notes: Counter[str] = field(default_factory=Counter)  # counts of kept rows, such as the "truncated" ones
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    longest: int = 0  # the tokens of the longest sequence
    largest: int = 0  # the most tokens that must share one forward pass
    image_tokens: int = 0  # of the largest image
    cut_tokens: int = 0
    images: int = 0
    skipped: int = 0
    bad: list[str] = field(default_factory=list)  # the error messages of the first skipped rows
    warnings: Counter[str] = field(default_factory=Counter)  # the number of kept rows with each `RowReport` warning
    first_rows: dict[str, str] = field(default_factory=dict)  # the place of the first of them
    corrected: int = 0  # the rows whose report has `is_corrected`

    @classmethod
    def merge(cls, name: str, parts: Sequence[Self]) -> Self:
        """Return the statistics of several datasets taken together."""
        total = cls(name)
        for part in parts:
            total.add(part)
        return total

    def add(self, later: Self) -> None:
        """Count the rows of `later` too."""
        for key in vars(self).keys() - {"name", "first_rows"}:
            values = getattr(self, key), getattr(later, key)
            setattr(self, key, max(values) if key in _MAXIMA else values[0] + values[1])
        self.first_rows = later.first_rows | self.first_rows
        del self.bad[_MAX_RECORDED_ERRORS:]

    @property
    def left_out(self) -> int:
        return self.dropped.total() + self.skipped

    def record_kept(
        self, lengths: list[int], full: Sequence[Sized] = (), kept: Sequence[Sized] = (), batch_tokens: int = 0
    ) -> None:
        """Count a row that reaches the model with these `lengths`, and whose `full` sequences were cut to `kept`."""
        num_truncated = sum(map(len, full)) - sum(map(len, kept))
        self.kept += 1
        self.cut_tokens += num_truncated
        self.notes["truncated"] += num_truncated > 0
        self.longest = max(self.longest, *lengths)
        self.largest = max(self.largest, batch_tokens, *lengths)

    def record_warnings(self, row: Row) -> None:
        """Count the warnings of a kept row."""
        for warning in sorted(row.report.warnings):
            self.warnings[warning] += 1
            self.first_rows.setdefault(warning, row.place)

    def warning_sentences(self) -> list[str]:
        """Return what differs between the rows and what is trained, with how many rows and the first of them."""
        return [
            f"{self.name}: In {plural(count, 'row')}, {warning}. The first is {self.first_rows[warning]}."
            for warning, count in self.warnings.items()
        ]

    def __str__(self) -> str:
        notes = "".join(f", {count:,} {note}" for note, count in self.notes.items() if count)
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        dropped = f"{self.dropped.total():,} dropped" + (f" ({reasons})" if reasons else "")
        skipped = f", {self.skipped:,} bad and skipped" if self.skipped else ""
        return f"{self.name}: {plural(self.kept, 'row')} kept{notes}, {dropped}{skipped}"

    def report(self) -> None:
        """Log the skipped rows and the summary. Raise if no row was kept."""
        for message in self.bad[:_MAX_LOGGED_ERRORS]:
            logger.warning(f"Skipped {message}")
        if self.skipped > _MAX_LOGGED_ERRORS:
            logger.warning(f"`burnish data` with --json lists up to {_MAX_RECORDED_ERRORS:,} skipped rows.")
        if not self.kept:
            raise InputError(f"No row is left to use. {self}.")
        logger.info(f"{self}.")
        sentences = sorted(self.warning_sentences(), key=lambda sentence: CONTROL_TOKEN in sentence)
        for sentence in sentences[:_MAX_LOGGED_ERRORS]:
            logger.warning(sentence)
        if len(sentences) > _MAX_LOGGED_ERRORS:
            logger.warning(f"`burnish data` lists {len(sentences) - _MAX_LOGGED_ERRORS:,} more such warnings.")

    def report_since(self, earlier: Self) -> None:
        """Log what later rows of a stream are the first to show."""
        for message in self.bad[len(earlier.bad) : _MAX_LOGGED_ERRORS]:
            logger.warning(f"Skipped {message}")
        for sentence in self.warning_sentences()[len(earlier.warnings) : _MAX_LOGGED_ERRORS]:
            logger.warning(sentence)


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
        self.layouts = RowFormats(args.columns, self._text_field, has_template, reads_text)

    @abstractmethod
    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[Entry]:
        """Return a row's entry and count it in `stats`, or raise `BadRowError` or `DroppedRow`."""

    @abstractmethod
    def sequences(self, example: Any) -> dict[str, TokenSequence]:
        """Return the sequences that the model sees of an example, under names to show to a user."""

    def normalize(self, row: Row) -> Row:
        """Return a row under the standard column names."""
        return self.layouts.convert(row)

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
        """Do the same, and yield each entry with its row."""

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
                stats.skipped += 1
                stats.bad += [str(row.error(result))] if stats.skipped <= _MAX_RECORDED_ERRORS else []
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
