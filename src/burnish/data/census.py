"""The one summary of what became of a dataset's rows."""

from collections import Counter
from collections.abc import Sized
from dataclasses import dataclass, field

from burnish.core.console import plural, say
from burnish.core.errors import InputError


@dataclass
class Census:
    name: str
    kept: int = 0
    notes: Counter[str] = field(default_factory=Counter)  # about rows that were kept
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    longest: int = 0  # in tokens
    largest: int = 0

    def keep(self, *sequences: Sized, together: int = 0) -> None:
        """`together` is the size of a row whose sequences must share a forward pass."""
        self.kept += 1
        self.largest = max(self.largest, together, *map(len, sequences))
        self.longest = max(self.longest, *map(len, sequences))

    def __str__(self) -> str:
        notes = "".join(f", {count:,} {note}" for note, count in self.notes.items() if count)
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        dropped = f"{self.dropped.total():,} dropped" + (f" ({reasons})" if reasons else "")
        return f"{self.name}: {plural(self.kept, 'row')} kept{notes}, {dropped}"

    def report(self) -> None:
        if not self.kept:
            raise InputError(f"No row is left to use. {self}.")
        say(f"{self}.")
