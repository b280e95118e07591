"""Which of a folder's files are a saved model or SAE, and how a new one takes their place."""

import filecmp
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from burnish.utils import logger
from burnish.utils.swap import list_files, replace_files

MERGED = "merged"  # the subfolder that `merge_adapter` writes
RESCUED, _SUPERSEDED = "rescued", "superseded"
FULL_MODEL_FILES = ("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.*")
_SAE = ("sae_weights.safetensors", "cfg.json")
# What is saved beside weights. `from_pretrained` would read an old one as part of the new model.
_TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json",
    "additional_chat_templates/*.jinja", "*processor_config.json",
)  # fmt: skip
_SETTINGS = ("config.json", "generation_config.json", *_TOKENIZER)


def model_files(folder: Path) -> set[Path]:
    """Return the files of the model or adapter that a folder holds, if it holds one."""
    if not (weights := _find(folder, (*FULL_MODEL_FILES, *ADAPTER_FILES))):
        return set()
    config = folder / "config.json"
    is_foreign = config.is_file() and b'"model_type"' not in config.read_bytes()  # such as a script's settings
    return weights | (_find(folder, _SETTINGS) - ({config} if is_foreign else set()))


def sae_files(folder: Path) -> set[Path]:
    """Return the files of the SAEs in a folder and in its subfolders, leaving out checkpoints."""
    skipped = (".", "checkpoint-", RESCUED, _SUPERSEDED)
    homes = [folder, *(path.parent for path in folder.glob(f"*/{_SAE[0]}") if not path.parent.name.startswith(skipped))]
    return {path for home in homes if (home / _SAE[0]).is_file() for path in _find(home, _SAE)}


def result_files(folder: Path) -> set[Path]:
    """Return the files of all that `save_model` may have written to a folder."""
    return model_files(folder) | model_files(folder / MERGED) | sae_files(folder)


def own_files(folder: Path) -> set[Path]:
    """Return the files that are named like a model's, but belong to no saved model, SAE or tokenizer."""
    config = folder / "tokenizer_config.json"
    has_tokenizer = config.is_file() and b'"tokenizer_class"' in config.read_bytes()
    claimed = result_files(folder) | _find(folder, _TOKENIZER if has_tokenizer else ())
    return _find(folder, (*_SETTINGS, *_SAE)) - claimed


def differs(path: Path, other: Path) -> bool:
    """Return whether both files exist and have different contents."""
    return path.is_file() and other.is_file() and not filecmp.cmp(path, other, shallow=False)


def replace_result(folder: Path, staged: Path, overwrites: bool, spared: Collection[Path]) -> None:
    """Swap the result in `staged` for the folder's earlier one, whose `spared` files stay unless they are replaced.

    Unless the run `overwrites`, files that have no successor are kept in a subfolder, as a user's own always are.
    """
    new, earlier = {folder / name for name in list_files(staged)}, result_files(folder)
    outdated = earlier if overwrites else set()
    if model_files(staged):
        outdated = outdated | model_files(folder)
        if _find(folder, ADAPTER_FILES) or model_files(staged / MERGED):
            outdated |= model_files(folder / MERGED)
    outdated = outdated - new - set(spared)
    successors = set()  # The number of shards may have changed.
    for place in (".", MERGED):
        for kind in (FULL_MODEL_FILES, ADAPTER_FILES):
            if _find(staged / place, kind):
                successors |= _find(folder / place, kind)
    own = {path for path in new - earlier if differs(path, staged / path.relative_to(folder))} - {folder / "README.md"}
    _keep_copies(folder, own if overwrites else own | outdated - successors)
    replace_files(folder, staged, [path.relative_to(folder) for path in outdated | successors])


def new_subfolder(folder: Path, name: str) -> Path:
    """Make and return the first of `name-1`, `name-2` and so on that does not exist."""
    for number in count(1):
        path = folder / f"{name}-{number}"
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def _keep_copies(folder: Path, paths: Collection[Path]) -> None:
    if not paths:
        return
    kept, names = new_subfolder(folder, _SUPERSEDED), sorted(path.relative_to(folder) for path in paths)
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (kept / name).hardlink_to((folder / name).resolve())
        except OSError:  # Not every file system has links.
            shutil.copyfile(folder / name, kept / name)
    logger.warning(f"These files are not part of the new model, so they move to {kept}: {', '.join(map(str, names))}.")


def _find(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return set(filter(Path.is_file, chain.from_iterable(map(folder.glob, patterns))))
