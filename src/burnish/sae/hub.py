"""Finding an SAE's folder, here or on the Hub. Of a repository, only the files of that one SAE are downloaded."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from os import PathLike
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from burnish.config.settings import user_path
from burnish.sae.files import LAYOUTS
from burnish.utils import InputError, first_line


def find_folder(
    name: str | PathLike[str], sae_id: str = "", revision: str | None = None, token: str | None = None
) -> Path:
    """Return the local folder of an SAE, after downloading it if it is on the Hub.

    `name` is a folder or `owner/repository`, and may go on with a path. `sae_id` is a further path in it.
    """
    start = user_path(name, "The SAE's folder")
    path = Path(start, sae_id)
    if path.name in LAYOUTS:
        path = path.parent
    if Path(start).exists() or start.startswith(".") or path.is_absolute():
        return path
    if len(Path(start).parts) < 2:
        raise InputError(f"There is no folder {start}. An SAE on the Hub is named as owner/repository, with its path.")
    repository, folder = "/".join(path.parts[:2]), PurePosixPath(*path.parts[2:])
    download = partial(huggingface_hub.hf_hub_download, repository, revision=revision, token=token)
    try:
        if (first := _first_file(download, folder, LAYOUTS)) is not None:
            _first_file(download, folder, LAYOUTS[first.name])
            return first.parent
        files = map(PurePosixPath, huggingface_hub.list_repo_files(repository, revision=revision, token=token))
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        problem = f"There is no folder {path}, and {repository} cannot be read from the Hub"
        raise InputError(f"{problem}: {first_line(error)}") from error
    known = sorted({str(file.parent) for file in files if file.name in LAYOUTS})
    nearest = get_close_matches(str(folder), known, cutoff=0)
    hint = f" It has {len(known):,}, such as {', '.join(nearest)}." if known else ""
    raise InputError(f"{repository} has no SAE at {str(folder)!r}.{hint}")


def _first_file(download: Callable[[str], object], folder: PurePosixPath, names: Iterable[str]) -> Path | None:
    for name in names:
        with suppress(EntryNotFoundError):
            return Path(str(download(str(folder / name))))
    return None
