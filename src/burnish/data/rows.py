"""A dataset row, which knows where it came from, and the errors that reject or drop one."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy import array_equal

from burnish.utils import InputError, suggest

if TYPE_CHECKING:
    from burnish.data.images import LazyImage
    from burnish.data.sequence import TokenSequence

_MAX_LISTED_COLUMNS = 20
MAX_ROW_CHARS = 32_000_000
TOO_LONG = f"it is longer than {MAX_ROW_CHARS:,} characters, the limit for a row"


class BadRowError(Exception):
    """Says why a row cannot be used. `Row.error` adds the row's place."""


class DroppedRow(Exception):
    """A valid row that has nothing to train on. The message continues "5 rows ...", as in "with no answer"."""


@dataclass(slots=True)
class RowReport:
    """What a run has to say about a row. All copies of the row share it."""

    warnings: set[str] = field(default_factory=set)  # Each continues "In 5 rows, ...".
    is_corrected: bool = False  # whether its tokens may differ from those that a checkpoint of format 1 was trained on


@dataclass(frozen=True, slots=True)
class Row:
    """A row's values by column. A column that holds null counts as missing."""

    values: Mapping[str, Any]
    place: str = field(hash=False)  # such as "train.jsonl, line 7"
    fault: str | None = field(default=None, hash=False)  # why the row could not be parsed
    folder: str = field(default=".", hash=False)  # where its relative paths start
    lazy_images: tuple["LazyImage", ...] = field(default=(), hash=False)
    source_columns: Mapping[str, object] | None = field(default=None, hash=False)  # as given, with `keep_columns`
    report: RowReport = field(default_factory=RowReport, hash=False, compare=False, repr=False)

    def __contains__(self, column: str) -> bool:
        return self.values.get(column) is not None

    def __getitem__(self, column: str) -> Any:
        if column not in self:
            raise self.missing_column_error(f"a value for {column!r}", column)
        return self.values[column]

    def get(self, column: str) -> Any:
        """Return a column's value, or None."""
        return self.values.get(column)

    def missing_column_error(self, needed: str, *columns: str) -> BadRowError:
        """Return an error that says what is `needed` and suggests a column whose name is close to one of `columns`."""
        present = [str(name) for name in self.values if name in self]
        suggestion = next(filter(None, (suggest(name, present) for name in columns)), "")
        more = f" and {len(present) - _MAX_LISTED_COLUMNS:,} more" if len(present) > _MAX_LISTED_COLUMNS else ""
        listed = ", ".join(map(repr, present[:_MAX_LISTED_COLUMNS]))
        contents = f"its columns are {listed}{more}" if present else "it is empty"
        return BadRowError(f"it needs {needed}, but {contents}.{suggestion}".removesuffix("."))

    def error(self, reason: BadRowError | str) -> InputError:
        """Return the error that shows the user the row's place and `reason`."""
        return InputError(f"{self.place}: {reason}{'' if str(reason).endswith(('.', '?')) else '.'}")


class TokenizedRow(dict[str, Any]):
    """A user's row with its token columns, as a trainer shows it. `sequences` are those of the columns."""

    def __init__(
        self, own: Mapping[str, Any], tokens: Mapping[str, Any] | None = None,
        sequences: Sequence["TokenSequence"] = (),
    ) -> None:  # fmt: skip
        super().__init__(own)
        self.token_columns, self.sequences = dict(tokens or {}), sequences
        self._replaced = {name: self[name] for name in self.token_columns if name in self}
        for name, values in self.token_columns.items():
            if not (self.has_array(name) and array_equal(self[name], values)):  # A user's own tensor stays a tensor.
                self[name] = copy(values)

    def has_array(self, column: str) -> bool:
        """Return whether a column holds a tensor or an array, which only the user's own columns do."""
        return getattr(self.get(column), "ndim", 0) > 0

    def as_given(self) -> dict[str, Any]:
        """Return the row without its token columns, which another trainer makes itself, unless they were edited."""
        is_edited = any(name in self and not array_equal(self[name], old) for name, old in self.token_columns.items())
        if is_edited:
            return dict(self)
        return {name: value for name, value in self.items() if name not in self.token_columns} | self._replaced

    def __eq__(self, other: object) -> bool:
        """It also equals the row that it was made from."""
        return super().__eq__(other) is True or self.as_given() == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def json_type_name(value: object) -> str:
    """Return a value's type in JSON's words, for an error message."""
    names = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}
    return "null" if value is None else names.get(type(value), type(value).__name__)
