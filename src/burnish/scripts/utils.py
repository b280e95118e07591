"""What `trl.scripts.utils` holds: the parser, the arguments that name the data, and loading a mixture."""

import logging
from typing import TYPE_CHECKING

from burnish.config.script import DatasetConfig, DatasetMixtureConfig, ScriptArguments
from burnish.data.splits import Split, load_with_datasets
from burnish.scripts.parser import TrlParser
from burnish.utils import InputError, first_line, suggest

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

__all__ = ["DatasetConfig", "DatasetMixtureConfig", "ScriptArguments", "TrlParser", "get_dataset", "init_zero_verbose"]


def get_dataset(mixture_config: DatasetMixtureConfig) -> "DatasetDict":
    """Load the datasets and join them as the split `train`, of which `test_split_size` holds out the split `test`."""
    from datasets import DatasetDict, concatenate_datasets

    entries, streams, test_size = mixture_config.datasets, mixture_config.streaming, mixture_config.test_split_size
    if not entries:
        raise InputError("No datasets were loaded, because the mixture lists none. Name them under `datasets`.")
    fractions = [entry.fraction for entry in entries if entry.fraction]
    shares = fractions or [entry.weight for entry in entries if entry.weight]
    if shares and len(shares) != len(entries):
        raise InputError("Give every dataset of a mixture a fraction, or every one a weight, or none of them either.")
    if streams and (shares or test_size):
        name = "fraction" if fractions else "weight" if shares else "test_split_size"
        raise InputError(f"{name} needs the number of rows, so it is not supported with streaming datasets.")
    parts = [_load(entry, streams) for entry in entries]
    if shares:  # Fractions cut the large datasets short, and weights repeat the small ones.
        for entry, part in zip(entries, parts, strict=True):
            if not len(part):
                raise InputError(f"The dataset {entry.path} has no rows, so it cannot have a share of the mixture.")
        scale = (min if fractions else max)(len(part) / share for part, share in zip(parts, shares, strict=True))
        sizes = (round(scale * share) for share in shares)
        parts = [part.select([row % len(part) for row in range(size)]) for part, size in zip(parts, sizes, strict=True)]
    try:
        joined = concatenate_datasets(parts)
        # With a fixed seed, every process and a resumed run hold out the same rows.
        return joined.train_test_split(test_size, seed=0) if test_size else DatasetDict(train=joined)
    except ValueError as error:
        raise InputError(f"Cannot mix the datasets: {first_line(error)}") from error


def _load(entry: DatasetConfig, streaming: bool) -> "Dataset":
    split = Split(entry.path, entry.split, entry.name, False, entry.data_dir, entry.data_files, streaming=streaming)
    dataset = load_with_datasets(split)
    known = dataset.column_names  # A stream may not know them.
    for name in entry.columns or ():
        if known is not None and name not in known:
            raise InputError(f"{entry.path} has no column {name!r}.{suggest(name, known)}")
    return dataset if entry.columns is None else dataset.select_columns(entry.columns)


def init_zero_verbose() -> None:
    """Show only errors from other libraries' loggers, and treat Python's warnings as log records."""
    from rich.logging import RichHandler

    logging.basicConfig(level=logging.ERROR, format="%(message)s", handlers=[RichHandler()])
    logging.captureWarnings(True)
