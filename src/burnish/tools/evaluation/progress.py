"""The finished parts of an evaluation, from which an interrupted one goes on."""

import inspect
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from burnish.models.stored import StoredModel
from burnish.tools.evaluation.scoring import MAX_ANSWERS_AT_ONCE, Record
from burnish.utils import InputError, io

_FOLDER = ".burnish-eval-progress"
_FIRST_ANSWERS = 8


def split_rows(numbers: Sequence[int], answers_per_row: int) -> Iterator[Sequence[int]]:
    """Yield the rows in parts. The first are small, so that a faulty reward shows early. Later ones are faster."""
    start, answers = 0, _FIRST_ANSWERS
    while start < len(numbers):
        size = max(answers // max(answers_per_row, 1), 1)
        yield numbers[start : start + size]
        start, answers = start + size, min(2 * answers, MAX_ANSWERS_AT_ONCE)


@contextmanager
def keeping_progress(output_dir: Path) -> Iterator[Path]:
    """Yield the folder of the parts, which no other evaluation may use meanwhile. It goes if the block finishes."""
    folder = output_dir / _FOLDER
    with io.report_write_errors(str(output_dir)):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock", timeout=0).acquire()
    except Timeout:
        raise InputError(
            f"Another evaluation is writing to {output_dir}. Wait for it, or use another folder."
        ) from None
    with lock:
        yield folder
    shutil.rmtree(folder, ignore_errors=True)


def read_part(path: Path) -> list[Record] | None:
    """Return None for a part that is missing or cut short, which is then computed again."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def write_part(path: Path, records: list[Record]) -> list[Record]:
    """Return the records as a later reading gives them."""
    text = json.dumps(records, default=str)
    with io.report_write_errors(str(path)):
        path.write_text(text, encoding="utf-8")
    return json.loads(text)


def model_identity(stored: StoredModel) -> list[object]:
    """Return what changes when a model is trained again under the same name."""
    return [getattr(stored.config, "_commit_hash", None), *map(_folder_identity, stored.names)]


def code_identity(value: Any) -> list[object]:
    """Return what changes when a reward, a tool or an environment is edited: its file, and its plain arguments."""
    if isinstance(value, str | PathLike):
        return _folder_identity(value)
    if isinstance(value, partial):
        return [code_identity(value.func), value.args, value.keywords]
    code, source = value if inspect.isroutine(value) or inspect.isclass(value) else type(value), ""
    with suppress(OSError, TypeError):  # Not all code has a file.
        source = inspect.getsource(inspect.getmodule(code) or code)
    texts = {name: text for name, text in getattr(value, "__dict__", {}).items() if isinstance(text, str)}
    return [getattr(code, "__qualname__", ""), source, texts]


def _folder_identity(name: str | PathLike[str]) -> list[object]:
    files = (path for pattern in ("*.safetensors", "*.bin", "*config.json") for path in Path(name).glob(pattern))
    return [str(name), *((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(files))]
