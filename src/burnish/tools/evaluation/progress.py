"""The finished parts of an evaluation, from which an interrupted one goes on."""

import inspect
import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from types import CellType
from typing import Any

from filelock import FileLock, Timeout
from torch import nn

from burnish.models.stored import StoredModel
from burnish.tools.evaluation.scoring import MAX_ANSWERS_AT_ONCE, Record
from burnish.utils import InputError, io
from burnish.utils.fingerprint import fingerprint

_FOLDER = ".burnish-eval-progress"
_FIRST_ANSWERS = 8
_MAX_DEPTH = 4  # Deeper in an object lie mostly a library's own state, and cycles.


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
    io.write_text(path, text)
    return json.loads(text)


def model_identity(stored: StoredModel) -> list[object]:
    """Return what changes when a model is trained again under the same name."""
    return [getattr(stored.config, "_commit_hash", None), *map(_folder_identity, stored.names)]


def code_identity(value: Any) -> list[object]:
    """Return what changes when a reward, a tool or an environment is edited: its source, and the values it holds."""
    return _folder_identity(value) if isinstance(value, str | PathLike) else [_identity(value, _MAX_DEPTH)]


def _identity(value: Any, depth: int) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, PathLike | re.Pattern | bytes):
        return str(value)
    if not depth or inspect.ismodule(value) or isinstance(value, nn.Module):
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): _identity(part, depth - 1) for key, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        parts = [_identity(part, depth - 1) for part in value]
        return parts if isinstance(value, list | tuple) else sorted(parts, key=str)
    if isinstance(value, partial):
        return _identity([value.func, value.args, value.keywords], depth)
    if inspect.ismethod(value):
        return _identity([value.__func__, value.__self__], depth)
    held = [] if inspect.isclass(value) else [getattr(value, "__dict__", None)]
    if inspect.isfunction(value):
        held += [value.__defaults__, value.__kwdefaults__, *(_contents(cell) for cell in value.__closure__ or ())]
    code = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    return [getattr(code, "__qualname__", ""), _source(code), *(_identity(part, depth - 1) for part in held)]


def _contents(cell: CellType) -> object:
    with suppress(ValueError):  # Its variable has no value yet.
        return cell.cell_contents
    return None


def _source(code: Any) -> str:
    for whole in (inspect.getmodule(code), code):  # A notebook has no file, but the source of each function.
        with suppress(OSError, TypeError):
            return fingerprint(inspect.getsource(whole))  # type: ignore[arg-type]
    return ""


def _folder_identity(name: str | PathLike[str]) -> list[object]:
    files = (path for pattern in ("*.safetensors", "*.bin", "*config.json") for path in Path(name).glob(pattern))
    return [str(name), *((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(files))]
