"""Opens whatever a user passes as a dataset (a file, folder, glob, Hub name, Dataset or list) as a stream of rows."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.config.settings import user_path
from burnish.data.arrow import find_json, make_arrow_row
from burnish.data.readers import READ_ERRORS, DataFile, format_suffix, make_row
from burnish.data.rows import Row, RowReport
from burnish.data.splits import (
    HUB_NAME,
    READERS,
    Split,
    find_files,
    load_with_datasets,
)
from burnish.utils import InputError, first_line

if TYPE_CHECKING:
    from datasets import Dataset


@dataclass(frozen=True)
class Mixture:
    """Several datasets that are trained on together."""

    datasets: Sequence[object]
    shares: Sequence[float] | None = None  # of the rows in an epoch; without them, every row appears once
    repeats: bool = True  # whether small datasets repeat to meet the shares; otherwise large ones are cut short


@dataclass(frozen=True)
class Source:
    """An opened dataset: its rows, and what is known about them before they are read."""

    name: str
    rows: Iterable[Row]
    count: int | None = None
    cache_key: str | None = None  # changes whenever the rows do
    is_stream: bool = False
    is_in_memory: bool = False
    is_local: bool = False  # whether the rows are in files here, and so end


def as_mixture(dataset: object) -> Mixture:
    """Return a list of files or Hub names, a dict of them with weights, or any single dataset as a mixture."""
    dataset = getattr(dataset, "given_rows", dataset)  # It may be another trainer's, which shows its own tokens.
    if isinstance(dataset, list | tuple) and dataset and all(map(_is_location, dataset)):
        dataset = Mixture(dataset)
    elif isinstance(dataset, Mapping) and dataset and all(isinstance(weight, Real) for weight in dataset.values()):
        dataset = Mixture(list(dataset), list(dataset.values()))
    mixture = dataset if isinstance(dataset, Mixture) else Mixture([dataset])
    shares = mixture.shares
    if shares and (len(shares) != len(mixture.datasets) or not all(0 < share < inf for share in shares)):
        raise InputError("Each dataset of a mixture needs one weight above 0.")
    return mixture


def _is_location(name: object) -> bool:
    """Return whether a list item names a dataset, rather than being a row or a text that was meant as one."""
    if not isinstance(name, str | PathLike):
        return False
    return os.path.exists(name) or format_suffix(Path(name)) in READERS or bool(re.fullmatch(r"\S+/\S+", str(name)))  # noqa: PTH110


def describe(dataset: object) -> str:
    """Return a dataset's name for a model card. A path is cut to its last part."""
    name = dataset.name if isinstance(dataset, Split) else dataset
    if isinstance(name, str | PathLike):
        is_local = os.path.exists(name)  # noqa: PTH110 (unlike Path's, it never raises)
        return fspath(name) if HUB_NAME.fullmatch(fspath(name)) and not is_local else Path(name).name
    return str(getattr(getattr(dataset, "info", None), "dataset_name", None) or "rows given in Python")


def open_source(dataset: object, role: str, split: str, names: Collection[str], encoding: str | None = None) -> Source:
    """Open a dataset. `role` is its name in messages. The column `names`, in lower case, tell a table's header."""
    if isinstance(dataset, str | PathLike):
        dataset = Split(fspath(dataset), split)
    if not isinstance(dataset, Split):
        return _open_iterable(dataset, role)
    if not dataset.name:  # As a path, it would mean every file below the working directory.
        raise InputError(f"The name of {role} is empty.")
    dataset = replace(dataset, name=user_path(dataset.name, role))
    try:
        files = find_files(dataset)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or dataset.name}: {error.strerror}.") from None
    if files:
        rows: Iterable[Row] = (row for file in files for row in _read_file(DataFile(file, names, encoding)))
        stats = zip(files, map(Path.stat, files), strict=True)
        key = repr([(file, file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats])
        source = Source(dataset.name, rows, None, None if dataset.streaming else key, dataset.streaming, is_local=True)
    else:
        source = _open_iterable(load_with_datasets(dataset), dataset.name)
    if dataset.columns is None:
        return source
    rows = (replace(row, values={name: row.get(name) for name in dataset.columns}) for row in source.rows)
    return replace(source, rows=rows, cache_key=source.cache_key and f"{source.cache_key}{dataset.columns}")


def _read_file(file: DataFile) -> Iterator[Row]:
    path, folder = file.path, str(file.path.parent)
    if format_suffix(path) not in READERS:
        raise InputError(f"Cannot read {path}: its name must end in one of {', '.join(READERS)}.")
    try:
        for row in READERS[format_suffix(path)](file):
            yield Row(row.values, row.place, row.fault, folder, report=RowReport(is_corrected=file.is_corrected))
    except READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from None


def _open_iterable(dataset: Any, role: str) -> Source:
    if isinstance(dataset, Mapping):
        raise InputError(f"{role} must be one split, but it has the keys {', '.join(map(repr, dataset))}. Pick one.")
    if not hasattr(dataset, "__iter__"):
        expected = "a Dataset, a list of dicts, a file, a folder or a Hub name"
        raise InputError(f"{role} must be {expected}, not {type(dataset).__name__}.")
    count = len(dataset) if isinstance(dataset, Sized) else None
    is_arrow = hasattr(dataset, "features") and hasattr(dataset, "with_format")
    key = dataset._fingerprint if is_arrow and count is not None and dataset.format["type"] != "custom" else None
    records = enumerate(dataset if key is None else _iterate_undecoded(dataset), start=1)
    schema = getattr(dataset.features, "arrow_schema", None) if is_arrow else None
    make = partial(make_arrow_row, json_places=find_json(schema)) if is_arrow else make_row
    rows = (make(values, f"{role}, row {number}") for number, values in records)
    return Source(role, rows, count, key, is_stream=count is None, is_in_memory=count is not None and key is None)


def _iterate_undecoded(dataset: "Dataset") -> Iterator[dict[str, object]]:
    """Yield a Dataset's rows as Python values, with images left as their bytes, which are far smaller."""
    from datasets import Image, List

    dataset = dataset.with_format(None)
    for name, feature in dataset.features.items():
        if isinstance(feature, Image):
            dataset = dataset.cast_column(name, Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), Image):
            dataset = dataset.cast_column(name, List(Image(decode=False)))
    for batch in dataset.iter(256):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
