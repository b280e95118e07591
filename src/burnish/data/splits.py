"""Finds one split of a dataset: its local files, or else what the `datasets` library loads."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from glob import glob
from mimetypes import guess_type
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.config.settings import as_list
from burnish.data.arrow import read_arrow
from burnish.data.json_files import read_json
from burnish.data.readers import format_suffix
from burnish.data.tables import read_csv, read_txt
from burnish.data.workbooks import read_xlsx
from burnish.utils import InputError, first_line, logger, plural

if TYPE_CHECKING:
    from datasets import Dataset

READERS = {".jsonl": read_json, ".ndjson": read_json, ".json": read_json, ".csv": read_csv, ".tsv": read_csv}
READERS |= {".xlsx": read_xlsx, ".txt": read_txt, ".parquet": read_arrow, ".arrow": read_arrow}
_SPLITS = {"train": "train training", "test": "test testing eval", "validation": "validation valid val dev"}
_SPLIT_BY_WORD = {word: split for split, words in _SPLITS.items() for word in words.split()}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|requirements)(\.(txt|md|rst))?|dataset_infos?\.json", re.IGNORECASE)
HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")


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


def find_files(split: Split) -> list[Path]:
    """Return the local files of a split, or none if the `datasets` library has to load it."""
    path = Path(split.name)
    if split.data_dir is not None or split.data_files is not None:
        return _find_data_files(split)
    if not path.exists() and set(split.name) & set("*?["):
        files = _glob(path)
        if not files or split.required:
            raise _missing_split(split, []) if files else InputError(f"No file matches {split.name}.")
        return files
    if not path.exists() and (format_suffix(path) in READERS or not HUB_NAME.fullmatch(split.name)):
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
        if format_suffix(path) in READERS and path.is_file():
            files.append(path)
        elif not (guess_type(path.name)[0] or "").startswith("image/"):  # Rows refer to images.
            unread.append(str(relative))
    if not files:
        raise InputError(f"{folder} holds no file whose name ends in one of {', '.join(READERS)}.")
    if unread:
        logger.warning(f"{folder}: left out {_first_few(unread)}. Only files in {', '.join(READERS)} are read.")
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
