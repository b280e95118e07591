"""Writing folders so that a crash leaves the old state or the new, never a mixture."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from burnish.utils.errors import RunError, first_line

PARTIAL_GLOB = ".*.burnish-partial"


def _aside(path: Path, purpose: str) -> Path:
    aside = path.with_name(f".{path.name}.{purpose}.burnish-partial")
    shutil.rmtree(aside, ignore_errors=True)
    return aside


@contextmanager
def report_write_errors(what: str, consolation: str = "") -> Iterator[None]:
    """Turn a failed write, as on a full disk, into a message."""
    try:
        yield
    except Exception as error:
        # tokenizers reports the system's errors as plain Exceptions.
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        reason = getattr(error, "strerror", None) or first_line(error)
        raise RunError(f"Cannot write {what}: {reason}. {consolation}".strip()) from error


@contextmanager
def staging_dir(path: Path) -> Iterator[Path]:
    """An empty folder beside `path`, which is gone after the block."""
    folder = _aside(path, "new")
    try:
        folder.mkdir(parents=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def commit_dir(folder: Path, path: Path) -> None:
    """Sync a finished folder and give it its name."""
    for each in (*folder.rglob("*"), folder):
        sync(each)
    replaced = _aside(path, "old")
    with suppress(FileNotFoundError):
        path.rename(replaced)
    folder.rename(path)
    sync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def remove_dir(path: Path) -> None:
    """Renamed first, so that half of a folder never stands under its name."""
    shutil.rmtree(path.rename(_aside(path, "old")), ignore_errors=True)


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
