"""The summary of how many of a dataset's rows were kept, truncated, dropped and skipped."""

from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import Self

from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger, plural

logger = get_logger(__name__)
_MAX_LOGGED_ERRORS = 20
_MAX_RECORDED_ERRORS = 10_000


@dataclass
class DatasetStats:
    name: str
    kept: int = 0
    notes: Counter[str] = field(default_factory=Counter)  # counts of kept rows, such as the "truncated" ones
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    longest: int = 0  # the tokens of the longest sequence
    largest: int = 0  # the most tokens that must share one forward pass
    cut_tokens: int = 0
    images: int = 0
    skipped: int = 0
    bad: list[str] = field(default_factory=list)  # the error messages of the first skipped rows

    @classmethod
    def merge(cls, name: str, parts: Sequence[Self]) -> Self:
        """Return the statistics of several datasets taken together."""
        total = cls(name, longest=max(part.longest for part in parts), largest=max(part.largest for part in parts))
        for key in vars(total).keys() - {"name", "longest", "largest"}:
            setattr(total, key, sum((getattr(part, key) for part in parts), start=getattr(total, key)))
        return total

    def record_skipped(self, error: InputError) -> None:
        self.skipped += 1
        if len(self.bad) < _MAX_RECORDED_ERRORS:
            self.bad.append(str(error))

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
