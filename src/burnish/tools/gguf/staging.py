"""Keeps unfinished files in a hidden folder, and gives the finished ones their names without overwriting anything."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from burnish.utils import InputError, io

_PREFIX, _SUFFIX = ".export-", ".burnish-partial"
# It removes a folder when its stdin closes, which the system also does when the export is killed.
_CLEANER = "import os, shutil, sys; os.read(0, 1); shutil.rmtree(sys.argv[1], ignore_errors=True)"


def check_output(path: Path) -> None:
    """Refuse a path at which no new file can be written, or that a Modelfile cannot name."""
    if os.path.lexists(path):
        advice = f"Name a file in it, such as {path / 'model.gguf'}." if path.is_dir() else "Choose another output."
        raise InputError(f"{path} already exists, and an export overwrites nothing. {advice}")
    if not (parent := next(parent for parent in path.absolute().parents if os.path.lexists(parent))).is_dir():
        raise InputError(f"{parent} is not a folder, so it cannot hold {path.name}. Choose another output.")
    if not path.name.isprintable() or '"' in path.name:
        raise InputError(f"A Modelfile cannot name {path.name!r}. Leave out its quotes and control characters.")


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a folder that is removed however the export ends. After a power cut, the next export removes it."""
    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_PREFIX}*{_SUFFIX}/lock"):
        with suppress(OSError), FileLock(lock, timeout=0):  # An export that is still running holds its lock.
            shutil.rmtree(lock.parent, ignore_errors=True)
    with TemporaryDirectory(_SUFFIX, _PREFIX, parent.resolve(), ignore_cleanup_errors=True) as folder:
        command, quiet = [sys.executable, "-I", "-S", "-c", _CLEANER, folder], subprocess.DEVNULL
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, start_new_session=True),
            FileLock(Path(folder, "lock")),
        ):
            yield Path(folder)


def publish(file: Path, path: Path, modelfile: Path) -> Path:
    """Move a file to `path`, and its Modelfile beside it under the first name that is free. Return that one."""
    io.sync(file)
    io.sync(modelfile)
    while not _move(file, path):
        check_output(path)
    stem = path.stem[:50]  # A name has at most 255 bytes.
    names = chain(["Modelfile", f"{stem}.Modelfile"], (f"{stem}.{number}.Modelfile" for number in count(2)))
    try:
        target = next(target for target in map(path.with_name, names) if _move(modelfile, target))
        io.sync(path.parent)
    except BaseException:
        path.unlink()
        raise
    return target


def _move(source: Path, target: Path) -> bool:
    """Return whether the name was free. Unlike a rename, a hard link never replaces a file."""
    try:
        os.link(source, target)
    except OSError:
        if os.path.lexists(target):
            return False
        source.rename(target)  # Some file systems have no hard links.
    return True
