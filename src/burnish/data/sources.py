"""Opens whatever a user passes as a dataset (a file, folder, glob, Hub name, Dataset or list) as a stream of rows."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from glob import glob
from math import inf
from mimetypes import guess_type
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.config.settings import as_list, user_path
from burnish.data.arrow import find_json, make_arrow_row, read_arrow
from burnish.data.json_files import read_json
from burnish.data.readers import READ_ERRORS, DataFile, format_suffix, make_row
from burnish.data.rows import Row, RowReport
from burnish.data.tables import read_csv, read_txt
from burnish.data.workbooks import read_xlsx
from burnish.utils import InputError, first_line, logger, plural

if TYPE_CHECKING:
    from datasets import Dataset

_READERS = {".jsonl": read_json, ".ndjson": read_json, ".json": read_json, ".csv": read_csv, ".tsv": read_csv}
_READERS |= {".xlsx": read_xlsx, ".txt": read_txt, ".parquet": read_arrow, ".arrow": read_arrow}
_SPLITS = {"train": "train training", "test": "test testing eval", "validation": "validation valid val dev"}
_SPLIT_BY_WORD = {word: split for split, words in _SPLITS.items() for word in words.split()}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|requirements)(\.(txt|md|rst))?|dataset_infos?\.json", re.IGNORECASE)
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")


@dataclass(frozen=True)
class Split:
    """One split of a file, a folder or a Hub dataset. Most fields are those of `datasets.load_dataset`."""

    name: str
    split: str = "train"
    config: str | None = None
    required: bool = False  # if false, a source that has no splits stands for this one
    data_dir: str | None = None
    data_files: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None
    columns: Sequence[str] | None = None  # the only ones to keep
    streaming: bool = False


@dataclass(frozen=True)
class Mixture:
    datasets: Sequence[object]
    shares: Sequence[float] | None = None  # of the rows in an epoch; without them, every row appears once
    repeats: bool = True  # whether small datasets repeat to meet the shares; otherwise large ones are cut short


@dataclass(frozen=True)
class Source:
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
    return os.path.exists(name) or format_suffix(Path(name)) in _READERS or bool(re.fullmatch(r"\S+/\S+", str(name)))  # noqa: PTH110


def describe(dataset: object) -> str:
    """Return a dataset's name for a model card. A path is cut to its last part."""
    name = dataset.name if isinstance(dataset, Split) else dataset
    if isinstance(name, str | PathLike):
        is_local = os.path.exists(name)  # noqa: PTH110 (unlike Path's, it never raises)
        return fspath(name) if _HUB_NAME.fullmatch(fspath(name)) and not is_local else Path(name).name
    return str(getattr(getattr(dataset, "info", None), "dataset_name", None) or "rows given in Python")


def open_source(dataset: object, role: str, split: str, names: Collection[str], encoding: str | None = None) -> Source:
    """Open a dataset. `role` names it in messages, and the lower-case column `names` identify a table's header."""
    if isinstance(dataset, str | PathLike):
        dataset = Split(fspath(dataset), split)
    if not isinstance(dataset, Split):
        return _open_iterable(dataset, role)
    if not dataset.name:  # As a path, it would mean every file below the working directory.
        raise InputError(f"The name of {role} is empty.")
    dataset = replace(dataset, name=user_path(dataset.name, role))
    try:
        files = _find_files(dataset)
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
    if format_suffix(path) not in _READERS:
        raise InputError(f"Cannot read {path}: its name must end in one of {', '.join(_READERS)}.")
    try:
        for row in _READERS[format_suffix(path)](file):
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


def _find_files(split: Split) -> list[Path]:
    """Return the local files of a split, or none if the `datasets` library has to load it."""
    path = Path(split.name)
    if split.data_dir is not None or split.data_files is not None:
        return _find_data_files(split)
    if not path.exists() and set(split.name) & set("*?["):
        files = _glob(path)
        if not files or split.required:
            raise _missing_split(split, []) if files else InputError(f"No file matches {split.name}.")
        return files
    if not path.exists() and (format_suffix(path) in _READERS or not _HUB_NAME.fullmatch(split.name)):
        raise InputError(f"Cannot read {split.name}: there is no such file or folder.")
    if split.config is not None and path.is_file():
        raise InputError(f"dataset_config is for Hub datasets, but {split.name} is a file.")
    return [] if not path.exists() or split.config is not None or _is_saved(split) else _find_split_files(path, split)


def _is_saved(split: Split) -> bool:
    """Return whether a split is to be read from a folder that `save_to_disk` wrote."""
    has_marker = any(Path(split.name, name).exists() for name in ("dataset_dict.json", "state.json"))
    return has_marker and split.config is None and split.data_dir is None and split.data_files is None


def _find_data_files(split: Split) -> list[Path]:
    """Return the files of `path: csv` with `data_files`, which `datasets` would read with guessed cell types."""
    patterns = split.data_files.get(split.split, []) if isinstance(split.data_files, Mapping) else split.data_files
    is_builder = split.name in ("json", "csv", "parquet", "arrow", "text")
    if not is_builder or (split.required and patterns is split.data_files):
        return []
    if patterns is None:
        return _find_split_files(Path(split.data_dir or ""), split)
    matches = [_glob(Path(split.data_dir or "", pattern)) for pattern in as_list(patterns)]
    return [file for files in matches for file in files] if all(matches) else []


def _glob(pattern: Path) -> list[Path]:
    paths = map(Path, sorted(glob(str(pattern.expanduser()), recursive=True)))  # noqa: PTH207
    return [path for path in paths if path.is_file() and not path.name.startswith("~$")]


def _find_split_files(path: Path, split: Split) -> list[Path]:
    """Return the files whose name or subfolder mentions the split, or else those that mention no split."""
    if path.is_file():
        if split.required:
            raise _missing_split(split, [])
        return [path]
    by_split: dict[str | None, list[Path]] = {}
    for file in _list_data_files(path):
        by_split.setdefault(_infer_split(file.relative_to(path), split.split), []).append(file)
    if not (files := by_split.pop(split.split, None) or (not split.required and by_split.pop(None, None))):
        raise _missing_split(split, filter(None, by_split))
    if others := sorted(str(file.relative_to(path)) for group in by_split.values() for file in group):
        logger.info(f"{path}: {split.split!r} is {plural(len(files), 'file')}, without {_first_few(others)}.")
    return files


def _list_data_files(folder: Path) -> list[Path]:
    """Return the files that can be read, and warn of the others that may hold rows."""
    files, unread = [], []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        is_hidden = any(part.startswith((".", "~$")) for part in relative.parts)  # Excel locks a file with ~$name.
        if is_hidden or _NOT_DATA.fullmatch(path.name) or (path.is_dir() and not path.is_symlink()):
            continue
        if format_suffix(path) in _READERS and path.is_file():
            files.append(path)
        elif not (guess_type(path.name)[0] or "").startswith("image/"):  # Rows refer to images.
            unread.append(str(relative))
    if not files:
        raise InputError(f"{folder} holds no file whose name ends in one of {', '.join(_READERS)}.")
    if unread:
        logger.warning(f"{folder}: left out {_first_few(unread)}. Only files in {', '.join(_READERS)} are read.")
    return files


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _infer_split(file: Path, wanted: str) -> str | None:
    if shard := re.fullmatch(r"(\w+)-\d{5}-of-\d{5}.*", file.name):  # the Hub's names, such as train_sft
        return shard[1] if shard[1] != "data" else _infer_split(file.parent, wanted)
    text = file.as_posix().lower()
    if re.search(rf"(?<![a-z]){re.escape(wanted.lower())}(?![a-z])", text):
        return wanted
    return next((_SPLIT_BY_WORD[word] for word in re.split("[^a-z]+", text) if word in _SPLIT_BY_WORD), None)


def load_with_datasets(split: Split) -> "Dataset":
    """Load a split through the `datasets` library, which streams it if the split says so."""
    import datasets  # it is slow to import, and a run from a file does not need it

    options = {name: getattr(split, name) for name in ("data_dir", "data_files", "streaming") if getattr(split, name)}
    try:
        if _is_saved(split):
            dataset = datasets.load_from_disk(split.name)
        else:
            dataset = datasets.load_dataset(split.name, split.config, split=split.split, **options)
    except Exception as error:  # the Hub's client and every format raise their own types
        problem = "Cannot read the dataset" if Path(split.name).exists() else "There is no file, folder or Hub dataset"
        raise InputError(f"{problem} {split.name}: {first_line(error)}") from error
    if isinstance(dataset, Mapping):
        if split.split not in dataset:
            raise _missing_split(split, dataset)
        return dataset[split.split]
    if split.required and _is_saved(split):
        raise _missing_split(split, [])
    return dataset


def _missing_split(split: Split, available: Iterable[str]) -> InputError:
    names = ", ".join(map(repr, available))
    advice = f"It has {names}." if names else "It is one set of rows, so leave out the split."
    return InputError(f"{split.name} has no split {split.split!r}. {advice}")
