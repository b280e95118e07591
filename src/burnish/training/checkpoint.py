"""The checkpoint format: an exported model, the remaining tensors by name, and one JSON record."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.distributed.sharding import TensorShard
from burnish.distributed.world import world_group
from burnish.utils import io
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger
from burnish.utils.process import is_main_process

logger = get_logger(__name__)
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

    def fill(self, tensors: dict[str, TensorShard], whole: bool = True) -> None:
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
            if is_main_process():
                saved = _read(self.path / places[name]["file"], places[name]["key"]).to(dtype)
            tensor.fill(world_group().broadcast(saved if is_main_process() else torch.empty(tensor.shape, dtype=dtype)))


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (each for each in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", each.name))
    return sorted((each for each in found if each.is_dir()), key=step_of)


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """The last whole one, or None if there are none at all."""
    paths = list_checkpoints(folder)
    for path in reversed(paths):
        try:
            return Checkpoint.open(path)
        except Damaged as error:
            logger.info(str(error))
    if paths:
        raise InputError(f"No checkpoint in {folder} is whole, so the run cannot resume.")
    return None


def write_checkpoint(
    path: Path,
    export: Callable[[Path], None],
    tensors: dict[str, TensorShard],
    whole: Callable[[str], Tensor],
    record: dict[str, Any],
) -> None:
    with io.report_write_errors(str(path), "Earlier checkpoints are whole."), io.staging_dir(path) as folder:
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
        io.commit_dir(folder, path)


def prune(newest: Path, limit: int | None, best: str | None) -> None:
    """Remove the oldest checkpoints beyond the limit, but never the newest or the best."""
    if limit is None:
        return
    earlier = [each for each in list_checkpoints(newest.parent) if step_of(each) < step_of(newest)]
    spare = [each for each in earlier if best is None or each.name != Path(best).name]
    for path in spare[: max(len(earlier) + 1 - limit, 0)]:
        io.remove_dir(path)


def _exported(
    folder: Path, tensors: dict[str, TensorShard], whole: Callable[[str], Tensor]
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


def _shards(tensors: dict[str, TensorShard]) -> Iterator[list[str]]:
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


def compare_runs(
    path: Path, saved: dict[str, Any], now: dict[str, Any], resume_safe_fields: Collection[str]
) -> dict[str, str]:
    """Refuse what the saved position would not fit; for each other change, return a sentence by its name."""
    settings = [each for each in _differences(saved["settings"], now["settings"]) if each[0] not in resume_safe_fields]
    if conflicts := list(_differences(saved["identity"], now["identity"])):
        lines = "".join(f"\n  {name}: was {old}, is {new}" for name, old, new in conflicts + settings)
        is_by_processes = saved["layout"].get("processes") != now["layout"]["processes"] and "batch size" in lines
        hint = " batch_size holds for any number of processes." if is_by_processes else ""
        raise InputError(
            f"Cannot resume from {path}, because the run is not the same:{lines}\n"
            f"Undo the change, or start a new run with the checkpoint as its model.{hint}"
        )
    changes = {name: f"{name} was {old!r}; from here on it is {new!r}." for name, old, new in settings}
    if moves := list(_differences(saved["layout"], now["layout"])):
        listed = ", ".join(f"{name} {old} to {new}" for name, old, new in moves)
        changes["layout"] = f"The run goes on as it would have, but not bit for bit: {listed}."
    return changes


def _differences(saved: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """A name that only one side has comes from another release, and is no difference."""
    return ((name, saved[name], value) for name, value in now.items() if saved.get(name, value) != value)
