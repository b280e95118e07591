"""The folder in which runs keep what later runs can reuse."""

import os
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path | None:
    """Return the folder, or None if it cannot be written."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "burnish")
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("BURNISH_CACHE") or default).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return None
