"""A row of a dataset, which knows where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from burnish.utils.errors import InputError, suggest

LONGEST_ROW, DEEPEST = 32_000_000, 100
if TYPE_CHECKING:
    from burnish.data.images import LazyImage

TOO_LONG = f"it is longer than {LONGEST_ROW:,} characters, the limit for a row"
TOO_DEEP = f"it is nested too deeply; the limit is {DEEPEST} levels"


class BadRowError(Exception):
    """Why a row cannot be used. `Row.error` adds where it stands."""


class DroppedRow(Exception):
    """A row that is sound but gives nothing to train on. The reason goes on from "5 rows"."""


@dataclass(frozen=True, slots=True)
class Row:
    values: Mapping[str, Any]
    place: str = field(hash=False)  # "train.jsonl, line 7"
    fault: str | None = field(default=None, hash=False)  # why it could not be read
    folder: str = field(default=".", hash=False)  # where its relative paths start
    lazy_images: tuple["LazyImage", ...] = field(default=(), hash=False)
    source_columns: Mapping[str, object] | None = field(default=None, hash=False)  # as given, with `keep_columns`

    def __contains__(self, column: str) -> bool:
        return self.values.get(column) is not None

    def __getitem__(self, column: str) -> Any:
        if column not in self:
            raise self.lacks(f"a value for {column!r}", column)
        return self.values[column]

    def get(self, column: str) -> Any:
        return self.values.get(column)

    def lacks(self, needed: str, *columns: str) -> BadRowError:
        present = [str(name) for name in self.values if name in self]
        near = next(filter(None, (suggest(name, present) for name in columns)), "")
        has = f"its columns are {', '.join(map(repr, present))}" if present else "it is empty"
        return BadRowError(f"it needs {needed}, but {has}.{near}".removesuffix("."))

    def message(self, reason: BadRowError | str) -> str:
        return f"{self.place}: {reason}{'' if str(reason).endswith(('.', '?')) else '.'}"

    def error(self, reason: BadRowError | str) -> InputError:
        return InputError(self.message(reason))


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True


def kind_of(value: Any) -> str:
    """A value's type in JSON's words."""
    kinds = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}
    return "null" if value is None else kinds.get(type(value), type(value).__name__)
