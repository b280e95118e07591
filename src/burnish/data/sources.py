"""Whatever a user calls a dataset, as a list of rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from burnish.core.errors import InputError, first_line
from burnish.data.files import READERS, as_row, as_table_row, read_file
from burnish.data.rows import Row

_SPLIT_WORDS = {"train": "train", "test": "test", "eval": "test", "validation": "validation", "valid": "validation"}
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")


@dataclass(frozen=True)
class Split:
    """One split of a folder or of a Hub dataset."""

    name: str
    split: str = "train"
    config: str | None = None
    required: bool = False  # False: a source that has no splits stands for this one


def describe(source: Any) -> str:
    """A dataset's name for a model card; a path is cut to its last part."""
    name = source.name if isinstance(source, Split) else source
    if isinstance(name, str | PathLike):
        return Path(name).name if Path(name).exists() else fspath(name)
    return str(getattr(getattr(source, "info", None), "dataset_name", None) or "rows given in Python")


def read_rows(source: Any, role: str, split: str = "train") -> list[Row]:
    """`role` is the argument that the source was passed as."""
    if isinstance(source, str | PathLike):
        source = Split(fspath(source), split)
    rows = list(_named(source) if isinstance(source, Split) else _given(source, role))
    if not rows:
        raise InputError(f"{source.name if isinstance(source, Split) else role} has no rows.")
    return rows


def _given(source: Any, role: str) -> Iterator[Row]:
    if isinstance(source, Mapping):
        raise InputError(f"{role} must be one split, but it has the keys {', '.join(map(repr, source))}. Pick one.")
    if not isinstance(source, Iterable) or not hasattr(source, "__len__"):
        raise InputError(
            f"{role} must be a Dataset, a list of dicts, a file, a folder or a Hub name, not {type(source).__name__}."
        )
    is_table = hasattr(source, "features") and hasattr(source, "with_format")
    if is_table and source.format["type"] != "custom":  # type: ignore[attr-defined]
        source = source.with_format(None)  # type: ignore[attr-defined]
    for index, values in enumerate(source):
        yield (as_table_row if is_table else as_row)(values, f"{role}, row {index + 1}")


def _named(source: Split) -> Iterator[Row]:
    path = Path(source.name).expanduser()
    if not path.exists():
        if path.suffix.lower() in READERS or not _HUB_NAME.fullmatch(source.name):
            raise InputError(f"Cannot read {source.name}: there is no such file or folder.")
        return _from_library(source, "load_dataset")
    if source.config is not None:
        if path.is_file():
            raise InputError(f"dataset_config is for Hub datasets, but {source.name} is a file.")
        return _from_library(source, "load_dataset")
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return _from_library(source, "load_from_disk")
    return (row for file in _files_of_split(path, source) for row in read_file(file))


def _files_of_split(path: Path, source: Split) -> list[Path]:
    """A file belongs to the split that its name or its subfolder mentions."""
    if path.is_file():
        if source.required:
            raise _no_split(source, [])
        return [path]
    splits: dict[str | None, list[Path]] = {}
    for file in sorted(path.rglob("*")):
        inner = file.relative_to(path)
        if file.suffix.lower() in READERS and file.is_file() and not any(part[0] == "." for part in inner.parts):
            splits.setdefault(_split_of(inner, source.split), []).append(file)
    if not splits:
        raise InputError(f"{path} holds no file whose name ends in one of {', '.join(READERS)}.")
    if source.split in splits:
        return splits[source.split]
    if None in splits and not source.required:
        return splits[None]
    raise _no_split(source, filter(None, splits))


def _split_of(file: Path, wanted: str) -> str | None:
    if shard := re.fullmatch(r"(\w+)-\d{5}-of-\d{5}.*", file.name):  # the Hub's names, such as train_sft
        return shard[1] if shard[1] != "data" else _split_of(file.parent, wanted)
    text = file.as_posix().lower()
    if re.search(rf"(?<![a-z]){re.escape(wanted.lower())}(?![a-z])", text):
        return wanted
    return next((_SPLIT_WORDS[word] for word in re.split("[^a-z]+", text) if word in _SPLIT_WORDS), None)


def _from_library(source: Split, loader: str) -> Iterator[Row]:
    import datasets  # slow to import, and a run from a file does not need it

    try:
        if loader == "load_from_disk":
            found = datasets.load_from_disk(source.name)
        else:
            found = datasets.load_dataset(source.name, source.config, split=source.split)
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
