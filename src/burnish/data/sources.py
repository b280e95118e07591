"""Whatever a user calls a dataset, as a stream of rows."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from glob import glob
from math import inf
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from burnish.config.settings import as_list
from burnish.data.decoding import ending
from burnish.data.readers import READERS, as_row, as_table_row, read_file
from burnish.data.rows import Row
from burnish.utils.errors import InputError, first_line
from burnish.utils.logging import get_logger, plural

logger = get_logger(__name__)
_SPLITS = {"train": "train training", "test": "test testing eval", "validation": "validation valid val dev"}
_SPLIT_WORDS = {word: split for split, words in _SPLITS.items() for word in words.split()}
_NOT_DATA = ("readme", "license", "licence", "requirements", "dataset_info", "dataset_infos")
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")


@dataclass(frozen=True)
class Split:
    """One split of a folder or of a Hub dataset."""

    name: str
    split: str = "train"
    config: str | None = None
    required: bool = False  # False: a source that has no splits stands for this one
    data_dir: str | None = None
    data_files: Any = None
    columns: Sequence[str] | None = None  # the only ones to keep
    streaming: bool = False


@dataclass(frozen=True)
class Mixture:
    datasets: Sequence[Any]
    shares: Sequence[float] | None = None  # of the rows in an epoch; without them, each row once
    repeats: bool = True  # smaller datasets, to meet the shares; else the larger ones are cut short


@dataclass(frozen=True)
class Source:
    name: str
    rows: Iterable[Row]
    count: int | None = None
    key: str | None = None  # changes whenever the rows do
    is_stream: bool = False
    is_in_memory: bool = False


def as_mixture(dataset: Any) -> Mixture:
    """A list of files or names, or a dict of them with their weights."""
    if isinstance(dataset, list | tuple) and dataset and all(isinstance(each, str | PathLike) for each in dataset):
        dataset = Mixture(dataset) if all(map(_is_location, dataset)) else dataset
    elif isinstance(dataset, Mapping) and dataset and all(isinstance(each, Real) for each in dataset.values()):
        dataset = Mixture(list(dataset), list(dataset.values()))
    mixture = dataset if isinstance(dataset, Mixture) else Mixture([dataset])
    if (shares := mixture.shares) and (len(shares) != len(mixture.datasets) or not all(0 < x < inf for x in shares)):
        raise InputError("Each dataset of a mixture needs one weight above 0.")
    return mixture


def _is_location(name: Any) -> bool:
    """And not a text in a list that was meant to be rows."""
    return os.path.exists(name) or ending(Path(name)) in READERS or bool(re.fullmatch(r"\S+/\S+", fspath(name)))  # noqa: PTH110


def describe(source: Any) -> str:
    """A dataset's name for a model card; a path is cut to its last part."""
    name = source.name if isinstance(source, Split) else source
    if isinstance(name, str | PathLike):
        return fspath(name) if _HUB_NAME.fullmatch(fspath(name)) and not Path(name).exists() else Path(name).name
    return str(getattr(getattr(source, "info", None), "dataset_name", None) or "rows given in Python")


def open_source(dataset: Any, role: str, split: str, names: Collection[str], keep_columns: bool = False) -> Source:
    """`role` is the argument that it was passed as, and `names` are the columns that a header may have."""
    if keep_columns:
        source = open_source(dataset, role, split, names)
        rows = source.rows
        if hasattr(dataset, "features") and source.count is not None:  # its images are decoded, and its format applies
            rows = (replace(row, source_columns=columns) for row, columns in zip(rows, dataset, strict=True))
        return replace(source, rows=rows, key=None, is_in_memory=True)
    if isinstance(dataset, str | PathLike):
        dataset = Split(fspath(dataset), split)
    if not isinstance(dataset, Split):
        return _given(dataset, role)
    source = _named(dataset, names)
    if (kept := dataset.columns) is None:
        return source
    rows = (replace(row, values={name: row.get(name) for name in kept}) for row in source.rows)
    return replace(source, rows=rows, key=source.key and f"{source.key}{kept}")


def _given(source: Any, role: str) -> Source:
    if isinstance(source, Mapping):
        raise InputError(f"{role} must be one split, but it has the keys {', '.join(map(repr, source))}. Pick one.")
    if not isinstance(source, Iterable):
        raise InputError(
            f"{role} must be a Dataset, a list of dicts, a file, a folder or a Hub name, not {type(source).__name__}."
        )
    data: Any = source
    count, key = len(data) if isinstance(data, Sized) else None, None
    is_table = hasattr(data, "features") and hasattr(data, "with_format")
    if is_table and count is not None and data.format["type"] != "custom":
        data, key = _undecoded(data.with_format(None)), data._fingerprint
        data = (
            dict(zip(part, values, strict=True))
            for part in data.iter(256)
            for values in zip(*part.values(), strict=True)
        )
    rows = ((as_table_row if is_table else as_row)(values, f"{role}, row {at}") for at, values in enumerate(data, 1))
    return Source(role, rows, count, key, is_stream=count is None, is_in_memory=count is not None and key is None)


def _undecoded(dataset: Any) -> Any:
    """With images as their bytes, which are far smaller."""
    from datasets import Image, List

    for name, feature in dataset.features.items():
        if isinstance(feature, Image):
            dataset = dataset.cast_column(name, Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), Image):
            dataset = dataset.cast_column(name, List(Image(decode=False)))
    return dataset


def _named(source: Split, names: Collection[str]) -> Source:
    path = Path(source.name).expanduser()
    if source.data_dir is not None or source.data_files is not None:
        if not (files := _local_files(source)):
            return _from_library(source, "load_dataset")
    elif not path.exists() and set(source.name) & set("*?["):
        files = _matching(path)
        if not files or source.required:
            raise _no_split(source, []) if files else InputError(f"No file matches {source.name}.")
    elif not path.exists():
        if ending(path) in READERS or not _HUB_NAME.fullmatch(source.name):
            raise InputError(f"Cannot read {source.name}: there is no such file or folder.")
        return _from_library(source, "load_dataset")
    elif source.config is not None:
        if path.is_file():
            raise InputError(f"dataset_config is for Hub datasets, but {source.name} is a file.")
        return _from_library(source, "load_dataset")
    elif (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return _from_library(source, "load_from_disk")
    else:
        files = _files_of_split(path, source)
    rows = (row for file in files for row in read_file(file, names))
    if source.streaming:
        return Source(source.name, rows, is_stream=True)
    facts = [
        (str(each), each.resolve(), (own := each.stat()).st_size, own.st_mtime_ns, own.st_ctime_ns) for each in files
    ]
    return Source(source.name, rows, key=repr(facts))


def _local_files(source: Split) -> list[Path]:
    """For `path: csv` with `data_files`, which `datasets` would read with types guessed from the cells."""
    patterns = source.data_files.get(source.split, []) if isinstance(source.data_files, Mapping) else source.data_files
    if source.name not in ("json", "csv", "parquet", "arrow", "text") or (
        source.required and patterns is source.data_files
    ):
        return []
    if patterns is None:
        return _files_of_split(Path(source.data_dir or ""), source)
    found = [_matching(Path(source.data_dir or "", each)) for each in as_list(patterns)]
    return [file for files in found for file in files] if all(found) else []


def _matching(pattern: Path) -> list[Path]:
    return [Path(each) for each in sorted(glob(str(pattern), recursive=True)) if Path(each).is_file()]  # noqa: PTH207


def _files_of_split(path: Path, source: Split) -> list[Path]:
    """A file belongs to the split that its name or its subfolder mentions."""
    if path.is_file():
        if source.required:
            raise _no_split(source, [])
        return [path]
    splits: dict[str | None, list[Path]] = {}
    for file in sorted(path.rglob("*")):
        inner = file.relative_to(path)
        if file.stem.lower() in _NOT_DATA:
            continue
        if ending(file) in READERS and file.is_file() and not any(part[0] == "." for part in inner.parts):
            splits.setdefault(_split_of(inner, source.split), []).append(file)
    if not splits:
        raise InputError(f"{path} holds no file whose name ends in one of {', '.join(READERS)}.")
    if not (files := splits.pop(source.split, None) or (not source.required and splits.pop(None, None))):
        raise _no_split(source, filter(None, splits))
    if others := sorted(str(each.relative_to(path)) for own in splits.values() for each in own):
        more = f" and {len(others) - 5} more" * (len(others) > 5)
        logger.info(f"{path}: {source.split!r} is {plural(len(files), 'file')}, without {', '.join(others[:5])}{more}.")
    return files


def _split_of(file: Path, wanted: str) -> str | None:
    if shard := re.fullmatch(r"(\w+)-\d{5}-of-\d{5}.*", file.name):  # the Hub's names, such as train_sft
        return shard[1] if shard[1] != "data" else _split_of(file.parent, wanted)
    text = file.as_posix().lower()
    if re.search(rf"(?<![a-z]){re.escape(wanted.lower())}(?![a-z])", text):
        return wanted
    return next((_SPLIT_WORDS[word] for word in re.split("[^a-z]+", text) if word in _SPLIT_WORDS), None)


def _from_library(source: Split, loader: str) -> Source:
    import datasets  # slow to import, and a run from a file does not need it

    try:
        if loader == "load_from_disk":
            found = datasets.load_from_disk(source.name)
        else:
            options = {name: getattr(source, name) for name in ("data_dir", "data_files", "streaming")}
            given = {name: value for name, value in options.items() if value}
            found = datasets.load_dataset(source.name, source.config, split=source.split, **given)
    except Exception as error:  # the Hub's client and each format have errors of their own
        where = "Cannot read the dataset" if Path(source.name).exists() else "There is no file, folder or Hub dataset"
        raise InputError(f"{where} {source.name}: {first_line(error)}") from error
    if isinstance(found, Mapping):
        if source.split not in found:
            raise _no_split(source, found)
        found = found[source.split]
    elif source.required and loader == "load_from_disk":
        raise _no_split(source, [])
    return _given(found, source.name)


def _no_split(source: Split, present: Iterable[str]) -> InputError:
    names = ", ".join(map(repr, present))
    advice = f"It has {names}." if names else "Give evaluation rows as eval_dataset_name."
    return InputError(f"{source.name} has no split {source.split!r}. {advice}")
