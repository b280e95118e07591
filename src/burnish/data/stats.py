"""The one summary of what became of a dataset's rows."""

from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import Self

from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger, plural

logger = get_logger(__name__)
_MOST_SHOWN, _MOST_RECORDED = 20, 10_000


@dataclass
class DatasetStats:
    name: str
    kept: int = 0
    notes: Counter[str] = field(default_factory=Counter)  # about rows that were kept
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    longest: int = 0  # in tokens
    largest: int = 0
    cut_tokens: int = 0
    images: int = 0
    skipped: int = 0
    bad: list[str] = field(default_factory=list)  # the first of the skipped rows, with the reasons

    @classmethod
    def of_all(cls, name: str, parts: Sequence[Self]) -> Self:
        whole = cls(name, longest=max(each.longest for each in parts), largest=max(each.largest for each in parts))
        for part in parts:
            for key in ("kept", "notes", "dropped", "cut_tokens", "images", "skipped", "bad"):
                setattr(whole, key, getattr(whole, key) + getattr(part, key))
        return whole

    def skip(self, message: str) -> None:
        self.skipped += 1
        self.bad += [message] * (len(self.bad) < _MOST_RECORDED)

    def truncate(self, whole: Sequence[Sized], kept: Sequence[Sized]) -> None:
        cut = sum(map(len, whole)) - sum(map(len, kept))
        self.cut_tokens += cut
        self.notes["truncated"] += cut > 0

    def keep(self, *sequences: Sized, together: int = 0) -> None:
        """`together` is the size of a row whose sequences must share a forward pass."""
        self.kept += 1
        self.largest = max(self.largest, together, *map(len, sequences))
        self.longest = max(self.longest, *map(len, sequences))

    def __str__(self) -> str:
        notes = "".join(f", {count:,} {note}" for note, count in self.notes.items() if count)
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        dropped = f"{self.dropped.total():,} dropped" + (f" ({reasons})" if reasons else "")
        return (
            f"{self.name}: {plural(self.kept, 'row')} kept{notes}, {dropped}"
            + f", {self.skipped:,} bad and skipped" * bool(self.skipped)
        )

    def report(self) -> None:
        for message in self.bad[:_MOST_SHOWN]:
            logger.info(f"Skipped {message}")
        if self.skipped > _MOST_SHOWN:
            logger.info(f"`burnish data` with --json lists up to {_MOST_RECORDED:,} skipped rows.")
        if not self.kept:
            raise InputError(f"No row is left to use. {self}.")
        logger.info(f"{self}.")
