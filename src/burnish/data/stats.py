"""`DatasetStats`, which counts what became of the rows of a dataset, and reports it."""

from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import Self

from burnish.data.checks import CONTROL_TOKEN
from burnish.data.rows import Row
from burnish.utils import InputError, logger, plural

_MAX_LOGGED_ERRORS = 20
_MAX_RECORDED_ERRORS = 10_000
_MAXIMA = ("longest", "largest", "image_tokens")


@dataclass
class DatasetStats:
    """How many rows of a dataset were kept, truncated, dropped or skipped, and why."""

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
        """The number of rows that were dropped or skipped."""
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

    def record_skipped(self, error: InputError) -> None:
        """Count a bad row that `skip_bad_rows` leaves out."""
        self.skipped += 1
        if self.skipped <= _MAX_RECORDED_ERRORS:
            self.bad.append(str(error))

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
