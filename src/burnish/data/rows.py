"""A row of a dataset, which knows where it came from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from burnish.core.errors import InputError, suggest


class BadRow(Exception):
    """Why a row cannot be used. `Row.blamed` adds where it stands."""


@dataclass(frozen=True, slots=True)
class Row:
    values: Mapping[str, Any]
    place: str = field(hash=False)  # "train.jsonl, line 7"

    def __contains__(self, column: str) -> bool:
        return self.values.get(column) is not None

    def __getitem__(self, column: str) -> Any:
        if column not in self:
            raise self.lacks(f"a value for {column!r}", column)
        return self.values[column]

    def get(self, column: str) -> Any:
        return self.values.get(column)

    def lacks(self, needed: str, *columns: str) -> BadRow:
        present = [str(name) for name in self.values if name in self]
        near = next(filter(None, (suggest(name, present) for name in columns)), "")
        has = f"its columns are {', '.join(map(repr, present))}" if present else "it is empty"
        return BadRow(f"it needs {needed}, but {has}.{near}".removesuffix("."))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except BadRow as error:
            reason = str(error)
            raise InputError(f"{self.place}: {reason}{'' if reason.endswith(('.', '?')) else '.'}") from None


def kind_of(value: Any) -> str:
    """A value's type in JSON's words."""
    kinds = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}
    return "null" if value is None else kinds.get(type(value), type(value).__name__)
