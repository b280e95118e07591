"""A user's dataset whose rows also show their tokens. It stands in for the dataset, and tokenizes what is read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from copy import copy, deepcopy
from functools import cached_property, partial
from itertools import islice, tee
from numbers import Integral
from typing import Any

from burnish.data.arrow import find_json, make_arrow_row
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import TokenizedRow
from burnish.data.sources import open_source
from burnish.data.stats import DatasetStats
from burnish.utils import InputError

AddColumns = Callable[[Mapping[str, Any], Any], TokenizedRow]  # It gets a row and the preprocessor's entry.
_SELECTIONS = ("select", "shuffle", "take", "skip", "filter", "sort", "shard", "with_format")
_INDEX = "__index__"
_CONVERSIONS = ("to_pandas", "to_list", "to_dict")


class TokenizedStream:
    """Stands in for an `IterableDataset`. Other code finds the class and the methods of `given_rows`."""

    def __init__(
        self, rows: Any, preprocessor: Preprocessor[Any], add: AddColumns, training: bool, drops: bool
    ) -> None:
        """`drops` says whether the preprocessor leaves out any of the rows."""
        self.given_rows, self._preprocessor, self._add_columns = rows, preprocessor, add
        self._training, self._drops = training, drops

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.given_rows)

    @property
    def column_names(self) -> list[str]:
        """The columns of the first row, with its token columns."""
        return list(next(iter(self), ()))

    def __iter__(self) -> Iterator[TokenizedRow]:
        return (row for _, row in self._tokenize(self._kept))

    def __getitem__(self, key: Any) -> object:
        return self.given_rows[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_kept":
            return object.__getattribute__(self, name)
        value = getattr(self.given_rows, name)
        return partial(self._call, name) if callable(value) and not name.startswith("_") else value

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.given_rows == other)

    def __hash__(self) -> int:
        return hash(self.given_rows)

    def __copy__(self) -> object:
        return with_token_columns(
            copy(self.given_rows), self._preprocessor, self._add_columns, self._training, self._drops
        )

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        rows = deepcopy(self.given_rows, memo)
        return with_token_columns(rows, self._preprocessor, self._add_columns, self._training, self._drops)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """A preprocessor cannot be pickled, so another process gets a plain dataset."""
        return copy, (self._plain(),)

    def _plain(self) -> Any:
        return self.given_rows

    def __repr__(self) -> str:
        return repr(self.given_rows)

    @property
    def _kept(self) -> Any:
        return self.given_rows

    def _call(self, method: str, *args: object, **kwargs: object) -> object:
        """Call a method of the dataset, on its own columns. A selection of its rows shows their tokens too."""
        if method not in _SELECTIONS:
            return getattr(self.given_rows, method)(*args, **kwargs)
        return self._of_rows(getattr(self._kept, method)(*args, **kwargs))

    def _of_rows(self, rows: object) -> object:
        return with_token_columns(rows, self._preprocessor, self._add_columns, self._training, False)

    def _tokenize(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[tuple[int, TokenizedRow]]:
        """Yield the rows that the preprocessor keeps, each with its index."""
        if isinstance(rows, Sized):
            own, parsed = iter(rows), open_source(rows, "the dataset", "", ()).rows
        else:
            own, other = tee(rows)
            places = find_json(getattr(self.given_rows.features, "arrow_schema", None))
            parsed = (make_arrow_row(values, "a row", places) for values in other)
        stats, position = DatasetStats(""), 0
        for number, entry in enumerate(self._preprocessor.entries(parsed, stats, self._training)):
            index = number + stats.dropped.total() + stats.skipped
            yield index, self._add_columns(next(islice(own, index - position, None)), entry)
            position = index + 1


class TokenizedDataset(TokenizedStream):
    """Stands in for a `Dataset` or a list of rows. As in TRL, it lacks the rows that cannot be trained on."""

    def __len__(self) -> int:
        return len(self._kept)

    num_rows = property(__len__)

    def __getitem__(self, key: Any) -> object:
        if isinstance(key, str):
            return self._column(key)
        if isinstance(key, Integral) or getattr(key, "ndim", None) == 0:
            return self.__getitems__([int(key)])[0]
        rows = self.__getitems__(range(len(self))[key] if isinstance(key, slice) else key)
        if isinstance(self.given_rows, Sequence):
            return rows
        made = dict.fromkeys(name for row in rows for name in row.token_columns if not row.has_array(name))
        return {**self._kept[key], **{name: [row.get(name) for row in rows] for name in made}}

    def __getitems__(self, indices: Iterable[int]) -> list[TokenizedRow]:
        kept, indices = self._kept, list(map(int, indices))
        is_plain = not isinstance(kept, Sequence) and kept.format["type"] is None  # Then it needs no slow `select`.
        rows = map(kept.__getitem__, indices) if is_plain else _select(kept, indices)
        return [row for _, row in self._tokenize(rows)]

    def __add__(self, other: list[object]) -> list[object]:
        return [*self.given_rows, *other]

    def __radd__(self, other: list[object]) -> list[object]:
        return [*other, *self.given_rows]

    def __repr__(self) -> str:
        if isinstance(self.given_rows, Sequence):
            return super().__repr__()
        return f"Dataset({{\n    features: {self.column_names},\n    num_rows: {len(self)}\n}})"

    @cached_property
    def _kept(self) -> Any:
        rows = self.given_rows
        return _select(rows, [index for index, _ in self._tokenize(rows)]) if self._drops else rows

    def _column(self, name: str) -> object:
        columns = vars(self).setdefault("_columns", {})  # Scripts index a column in a loop.
        if name not in columns:
            if name not in self.__getitems__([0])[0].token_columns:
                with suppress(TypeError):  # A list has no columns.
                    return self._kept[name]
            columns[name] = [row[name] for row in self]
        return columns[name]

    def _call(self, method: str, *args: object, **kwargs: object) -> object:
        """A method gets the token columns only if it fails for lack of one, or removes the text that they come from."""
        if isinstance(self.given_rows, Sequence) or method.startswith("set_"):
            return getattr(self.given_rows, method)(*args, **kwargs)
        try:
            if method == "remove_columns":
                rest = self._of_rows(self._kept.remove_columns(*args, **kwargs))
                with suppress(InputError, StopIteration):
                    if isinstance(rest, TokenizedDataset) and next(iter(rest)):
                        return rest
            elif method not in _CONVERSIONS:
                return super()._call(method, *args, **kwargs)
        except (KeyError, ValueError) as error:
            if not any(name in str(error) for name in self.column_names):
                raise
        if method not in _SELECTIONS or method == "with_format":
            return getattr(self._plain(), method)(*args, **kwargs)
        selected = getattr(self._plain().add_column(_INDEX, range(len(self))), method)(*args, **kwargs)
        return self._of_rows(self._kept.select(list(selected.with_format(None)[_INDEX])))

    def _plain(self) -> Any:
        """Return a dataset of the given kind that really holds the token columns."""
        if isinstance(self.given_rows, Sequence):
            return list(self)
        dataset, tokens = self._kept, [row.token_columns for row in self]
        for name in dict.fromkeys(name for columns in tokens for name in columns):
            dataset = dataset.remove_columns(name) if name in dataset.column_names else dataset
            dataset = dataset.add_column(name, [columns.get(name) for columns in tokens])
        return dataset


def with_token_columns(
    rows: Any, preprocessor: Preprocessor[Any], add: AddColumns, training: bool, drops: bool
) -> object:
    """Return a stand-in for a `datasets` object or a list of rows. Anything else, such as a path, stays as it is."""
    rows = getattr(rows, "given_rows", rows)
    is_arrow = hasattr(rows, "features") and hasattr(rows, "with_format")
    if is_arrow and not isinstance(rows, Sized):
        return TokenizedStream(rows, preprocessor, add, training, drops)
    has_rows = is_arrow or isinstance(rows, list | tuple)
    is_readable = has_rows and len(rows) and isinstance(rows[0], Mapping)
    return TokenizedDataset(rows, preprocessor, add, training, drops) if is_readable else rows


def _select(rows: Any, indices: list[int]) -> Any:
    return [rows[index] for index in indices] if isinstance(rows, Sequence) else rows.select(indices)
