"""Writing files and folders atomically, so that a crash leaves the old state or the new one, never a mixture."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from burnish.utils.errors import RunError, first_line

PARTIAL_GLOB = ".*.burnish-partial"


def _temporary_path(path: Path, purpose: str) -> Path:
    temporary = path.with_name(f".{path.name}.{purpose}.burnish-partial")
    shutil.rmtree(temporary, ignore_errors=True)
    return temporary


def is_write_error(error: Exception) -> bool:
    """Return whether the system refused a write. tokenizers reports that as a plain Exception."""
    return isinstance(error, OSError | SafetensorError) or "os error" in str(error)


@contextmanager
def report_write_errors(what: str, advice: str = "") -> Iterator[None]:
    """Turn a failed write, as on a full disk, into a `RunError` that names `what` was being written."""
    try:
        yield
    except Exception as error:
        if not is_write_error(error):
            raise
        reason = getattr(error, "strerror", None) or first_line(error)
        raise RunError(f"Cannot write {what}: {reason}. {advice}".strip()) from error


@contextmanager
def staging_dir(path: Path) -> Iterator[Path]:
    """Yield an empty folder beside `path`, and remove it after the block unless it was committed."""
    folder = _temporary_path(path, "new")
    try:
        folder.mkdir(parents=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. After the block, that file is synced to disk and renamed to `path`."""
    with report_write_errors(str(path)), staging_dir(path) as folder:
        yield folder / path.name
        sync(folder / path.name)
        (folder / path.name).replace(path)


def write_text(path: Path, text: str) -> None:
    """Create or replace a UTF-8 file in one step. Half of a surrogate pair is written as its escape."""
    with replacing_file(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="backslashreplace")


def commit_dir(folder: Path, path: Path) -> None:
    """Sync a finished folder to disk and rename it to `path`, replacing what is there."""
    finish_files(folder)
    replaced = _temporary_path(path, "old")
    with suppress(FileNotFoundError):
        path.rename(replaced)
    folder.rename(path)
    sync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def finish_files(folder: Path) -> None:
    """Sync a staged folder. safetensors makes files that only their owner can read, and they get the usual mode."""
    for entry in (*folder.rglob("*"), folder):
        if entry.suffix == ".safetensors":
            with suppress(OSError):  # Not every file system has modes.
                entry.chmod(folder.stat().st_mode & 0o666)
        sync(entry)


def remove_dir(path: Path) -> None:
    """Remove a folder. It is renamed first, so that a crash never leaves half of it under its name."""
    shutil.rmtree(path.rename(_temporary_path(path, "old")), ignore_errors=True)


def sync(path: Path) -> None:
    """Flush a file or a folder's entries to disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
