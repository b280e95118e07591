"""Turns the flags that name a dataset into the splits that trainers and tools take."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from burnish.config.script import DatasetArguments
from burnish.config.settings import PathStr, Settings, option
from burnish.utils import InputError

if TYPE_CHECKING:
    from burnish.data.splits import Split


@dataclass(kw_only=True)
class SplitArguments(Settings):
    """The flags of a command that reads one split of one dataset."""

    dataset_name: PathStr | None = option(None, "The file, folder or Hub dataset to read. Required.")
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_split: str = option("train", "The split to read.")

    def to_split(self) -> "Split":
        """Return the split that the flags name."""
        from burnish.data.splits import Split

        assert self.dataset_name is not None
        return Split(self.dataset_name, self.dataset_split, self.dataset_config)


def dataset_kwargs(script: DatasetArguments, needs_test_split: bool) -> dict[str, object]:
    """Return the trainer's `train_dataset` and `eval_dataset` arguments. No data is read yet."""
    from burnish.data.sources import Mixture
    from burnish.data.splits import Split

    names, entries = script.dataset_name or [], script.datasets
    if names and entries:
        raise InputError("dataset_name and datasets both name the data. Give only one.")
    train_split, test_split = script.dataset_train_split, script.dataset_test_split
    splits = [Split(name, train_split, script.dataset_config) for name in names]
    for entry in entries:
        split = Split(entry.path, entry.split, entry.name)
        splits.append(replace(split, data_dir=entry.data_dir, data_files=entry.data_files, columns=entry.columns))
    streaming = script.dataset_streaming or script.streaming
    splits = [replace(split, required=split.split != "train", streaming=streaming) for split in splits]
    fractions = [entry.fraction for entry in entries if entry.fraction]
    weights = script.dataset_weights or fractions or [entry.weight for entry in entries if entry.weight] or None
    kwargs: dict[str, object] = {"train_dataset": Mixture(splits, weights, not fractions)} if splits else {}
    if script.eval_dataset_name is not None:
        kwargs["eval_dataset"] = Split(script.eval_dataset_name, test_split, script.eval_dataset_config)
    elif splits and (needs_test_split or test_split != "test"):
        kwargs["eval_dataset"] = Mixture([replace(split, split=test_split, required=True) for split in splits])
    return kwargs
