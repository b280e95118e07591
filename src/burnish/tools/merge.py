"""`burnish.merge`, which folds a saved adapter into its base."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from burnish.config.inference import MergeConfig
from burnish.config.settings import user_path
from burnish.data.tokenization import tokenizer_of
from burnish.models.export import MergeError
from burnish.models.merging import check_can_merge, save_merged
from burnish.models.stored import StoredModel
from burnish.models.tokenizer import align_model, probe_ids
from burnish.utils import BurnishError, InputError, first_line, io


def merge(adapter: str | PathLike[str], output_dir: str | PathLike[str], **settings: Any) -> Path:
    """Write the full model that an adapter or its checkpoint stands for, a layer at a time. Return its folder.

    `settings` are the flags of `burnish merge`, such as `dtype`.
    """
    args, folder = MergeConfig(**settings), Path(user_path(output_dir, "output_dir"))
    _check_empty(folder)
    stored = StoredModel.open(adapter, args.load_options, args.base_model_name_or_path)
    if stored.adapter is None:
        raise InputError(f"{stored.name} is a full model, so there is no adapter to merge.")
    processor, model = stored.processing_class(), stored.load_on_disk()
    check_can_merge(model, "burnish merge")
    tokenizer = tokenizer_of(processor)
    align_model(model.get_base_model(), tokenizer, resizes=False, sets_eos=False)
    try:
        with io.report_write_errors(str(folder)), _writing(folder) as staged:
            save_merged(model, staged, processor, stored.dtype, args.dtype, probe_ids(model, tokenizer))
    except BurnishError:
        raise
    except Exception as error:  # peft refuses in many ways.
        raise MergeError(f"The adapter cannot be merged: {first_line(error).rstrip('.')}.") from error
    return folder


@contextmanager
def _writing(folder: Path) -> Iterator[Path]:
    """A folder that exists is filled and not replaced, since it may be a mount or the working directory."""
    exists = folder.exists()
    with io.staging_dir(folder / "model" if exists else folder.resolve()) as staged:
        yield staged
        _check_empty(folder)
        if not exists:
            io.commit_dir(staged, folder.resolve())
            return
        io.finish_files(staged)
        for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):  # That makes it a model.
            path.rename(folder / path.name)
        io.sync(folder)


def _check_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and all(path.match(io.PARTIAL_GLOB) for path in folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder, and merging overwrites nothing. Choose another output_dir.")
