"""The checkpoint format: an exported model, the remaining tensors by name, and one JSON record."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.core import storage
from burnish.core.console import say
from burnish.core.errors import InputError
from burnish.core.process import is_first
from burnish.parallel.parts import Part
from burnish.parallel.world import everyone

FORMAT = 1
RECORD = "checkpoint.json"
WEIGHTS = "weight/"  # begins the names of tensors that the exported model may already hold
_SHARD_BYTES = 1 << 28  # the most that saving copies at once, unless one tensor is larger


class Damaged(InputError):
    """A checkpoint that is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the record, and check it and every file against their checksums."""

        def damaged(reason: str) -> Damaged:
            return Damaged(f"{path} is not a whole checkpoint: {reason}.")

        if not path.is_dir():
            raise InputError(f"Cannot resume from {path}: there is no such folder.")
        try:
            record = json.loads((path / RECORD).read_text(encoding="utf-8"))
            version, checksum = int(record["format"]), record.pop("sha256", None)
        except FileNotFoundError:
            raise damaged(f"it lacks {RECORD}") from None
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            raise damaged(f"{RECORD} cannot be read") from None
        if version > FORMAT:
            raise InputError(f"{path} has format {version}, but this burnish reads up to {FORMAT}. Upgrade it.")
        if checksum != _record_checksum(record):
            raise damaged(f"{RECORD} has changed")
        for name, expected in record["files"].items():
            if not (path / name).is_file() or not (path / name).absolute().is_relative_to(path.absolute()):
                raise damaged(f"it lacks {name}")
            if _file_checksum(path / name) != expected:
                raise damaged(f"{name} is cut short or has changed")
        return cls(path, record)

    def fill(self, tensors: dict[str, Part], whole: bool = True) -> None:
        """Copy what the first rank reads into tensors where they are. With `whole`, none may be left over."""
        places = self.record["tensors"]
        unmatched = tensors.keys() - places.keys() | (places.keys() - tensors.keys() if whole else set())
        if unmatched:
            raise InputError(f"{self.path} is of another model or adapter: only one has {max(unmatched)}.")
        for name, tensor in tensors.items():
            if (shape := places[name]["shape"]) != tensor.shape:
                raise InputError(f"{self.path} is of another model or adapter: {name} is {shape}, not {tensor.shape}.")
        for name, tensor in tensors.items():
            dtype = tensor.values.dtype
            if is_first():
                saved = _read(self.path / places[name]["file"], places[name]["key"]).to(dtype)
            tensor.fill(everyone().first(saved if is_first() else torch.empty(tensor.shape, dtype=dtype)))


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (each for each in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", each.name))
    return sorted((each for each in found if each.is_dir()), key=step_of)


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """The last whole one, or None if there are none at all."""
    paths = checkpoints_in(folder)
    for path in reversed(paths):
        try:
            return Checkpoint.open(path)
        except Damaged as error:
            say(str(error))
    if paths:
        raise InputError(f"No checkpoint in {folder} is whole, so the run cannot resume.")
    return None


def write_checkpoint(
    path: Path,
    export: Callable[[Path], None],
    tensors: dict[str, Part],
    whole: Callable[[str], Tensor],
    record: dict[str, Any],
) -> None:
    with storage.writing(str(path), "Earlier checkpoints are whole."), storage.staging(path) as folder:
        export(folder)
        places = dict(_exported(folder, tensors, whole))
        (folder / "training").mkdir()
        rest = {name: each for name, each in tensors.items() if name not in places}
        for number, names in enumerate(_shards(rest)):
            file = f"training/state-{number:05}.safetensors"
            save_file({name: whole(name).cpu().contiguous() for name in names}, folder / file)
            places |= {name: {"file": file, "key": name} for name in names}
        files = sorted(each for each in folder.rglob("*") if each.is_file())
        record = {
            "format": FORMAT,
            **record,
            "tensors": {name: places[name] | {"shape": each.shape} for name, each in tensors.items()},
            "files": {each.relative_to(folder).as_posix(): _file_checksum(each) for each in files},
        }
        text = json.dumps(record | {"sha256": _record_checksum(record)}, indent=1)
        (folder / RECORD).write_text(text + "\n", encoding="utf-8")
        storage.publish(folder, path)


def prune(newest: Path, limit: int | None, best: str | None) -> None:
    """Remove the oldest checkpoints beyond the limit, but never the newest or the best."""
    if limit is None:
        return
    earlier = [each for each in checkpoints_in(newest.parent) if step_of(each) < step_of(newest)]
    spare = [each for each in earlier if best is None or each.name != Path(best).name]
    for path in spare[: max(len(earlier) + 1 - limit, 0)]:
        storage.remove(path)


def _exported(
    folder: Path, tensors: dict[str, Part], whole: Callable[[str], Tensor]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The weights that the export holds unchanged, which need not be written twice."""
    # peft leaves the adapter's name out of its keys.
    by_key = {name.removeprefix(WEIGHTS).replace(".default.", "."): name for name in tensors}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, framework="pt") as opened:
            keys = [key for key in opened.keys() if key in by_key]  # noqa: SIM118
        for key in keys:
            saved, live = _read(file, key), whole(by_key[key])
            if saved.dtype == live.dtype and torch.equal(saved, live.cpu()):
                yield by_key[key], {"file": file.name, "key": key}


def _read(file: Path, key: str) -> Tensor:
    """Each read maps the file anew, so that pages do not pile up in the process."""
    with safe_open(file, framework="pt") as opened:
        return opened.get_tensor(key)


def _shards(tensors: dict[str, Part]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        if names and size + tensor.nbytes > _SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    if names:
        yield names


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record_checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
