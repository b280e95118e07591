"""Replacing several files of a folder in one step, while its other files stay where they are.

A rename replaces only one name. So every name first becomes a symbolic link through `current`, which points at the old
files. One rename then points `current` at the new files, and the links are turned back into files.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from burnish.utils.io import finish_files, sync

_SWAP = ".burnish-swap"


def list_files(folder: Path) -> list[Path]:
    """Return the files in a folder and its subfolders, relative to it."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def replace_files(folder: Path, staged: Path, outdated: Collection[Path]) -> None:
    """Move the files of `staged` into `folder`, and remove the `outdated` ones, which are relative to it."""
    finish_swap(folder)
    swap, new_names = folder / _SWAP, list_files(staged)
    names = sorted({*new_names, *outdated})
    finish_files(staged)
    try:
        swap.mkdir()
        staged.rename(swap / "new")
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (swap / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        old_names = [name for name in names if (folder / name).is_file()]
        try:
            (swap / "current").symlink_to("old", target_is_directory=True)
            for name in old_names:
                (swap / "old" / name).hardlink_to((folder / name).resolve())
        except OSError:  # Windows, FAT and mounted buckets have no links.
            # All old files go before a new one comes, so the folder may lack files but never mixes them.
            (swap / "outdated").write_text("\n".join(map(str, old_names)), encoding="utf-8")
            (swap / "new").rename(swap / "ready")
            return
        for name in names:
            _link(folder / name, "current" / name, swap)
        for parent in {swap, *((place / name).parent for place in (folder, swap / "old") for name in names)}:
            sync(parent)
        _link(swap / "current", Path("new"), swap)
        sync(swap)
    finally:
        finish_swap(folder)


def finish_swap(folder: Path) -> None:
    """Turn what an interrupted swap left into plain files, of the side that it had reached."""
    swap = folder / _SWAP
    if not swap.exists():
        return
    if (swap / "ready").exists() and (swap / "outdated").exists():
        for line in (swap / "outdated").read_text(encoding="utf-8").splitlines():
            (folder / line).unlink(missing_ok=True)
        (swap / "outdated").unlink()
    for name in list_files(swap / "ready"):
        (swap / "ready" / name).replace(folder / name)
    names = {*list_files(swap / "old"), *list_files(swap / "new")}
    links = [name for name in names if (folder / name).is_symlink() and _SWAP in (folder / name).readlink().parts]
    for name in sorted(links, key=lambda name: (folder / name).exists()):  # Those without a file go first.
        if (folder / name).exists():
            (swap / "current" / name).replace(folder / name)
        else:
            (folder / name).unlink()
    for subfolder in {(folder / name).parent for name in names} - {folder}:
        with suppress(OSError):  # It goes only if it is empty.
            subfolder.rmdir()
    sync(folder)
    shutil.rmtree(swap)


def _link(path: Path, target: Path, swap: Path) -> None:
    """Make `path` a link to `target`, which is inside `swap`. It is relative, so that the folder can be moved."""
    (swap / "link").symlink_to(os.path.relpath(swap.resolve() / target, path.parent.resolve()))
    (swap / "link").replace(path)
