"""The checkpoint format: an exported model, the remaining tensors by name, and one JSON record."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.distributed import TensorShard, world_group
from burnish.utils import InputError, RunError, io, is_main_process, logger
from burnish.utils.grouping import group_by_size

FORMAT = 1
RECORD = "checkpoint.json"
WEIGHT_PREFIX = "weight/"  # begins the names of tensors that the exported model may already hold
_TOKEN_ROWS = ".trainable_tokens_delta."  # peft's name for the single rows of the embeddings that it trains
_STATE_OF_SETTING = re.compile(r"method/(use_adaptive_entropy|sync_ref_model)")  # Only runs that set it have these.
_FILE_BYTES = 1 << 28  # the most that saving copies at once, unless one tensor is larger
Shards = dict[str, TensorShard]
Gather = Callable[[str], Tensor]  # returns the full tensor of a shard, by its name


class DamagedCheckpointError(InputError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk whose files have been verified."""

    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the record, and check it and every file against their checksums."""

        def damaged(reason: str) -> DamagedCheckpointError:
            return DamagedCheckpointError(f"{path} is not a complete checkpoint: {reason}.")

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

    def lacking_token_rows(self, shards: Shards) -> set[str]:
        """Return the tensors for single rows of the embeddings that the saved run did not train."""
        return {name for name in shards.keys() - self.record["tensors"].keys() if _TOKEN_ROWS in name}

    def load_into(self, shards: Shards, strict: bool, resizable: Collection[str] = ()) -> None:
        """Fill tensors in place with what the main process reads.

        With `strict`, the checkpoint may hold no others. A `resizable` tensor takes the rows that both sides have.
        """
        entries = self.record["tensors"]
        unmatched = shards.keys() ^ entries.keys() if strict else shards.keys() - entries.keys()
        if setting := next((match for match in map(_STATE_OF_SETTING.match, unmatched) if match), None):
            advice = "Undo the change, or start a new run with the checkpoint as its model."
            raise InputError(f"Cannot resume from {self.path}, because {setting[1]} has changed. {advice}")
        if unmatched:
            raise InputError(f"{self.path} is of another model or adapter: only one has {max(unmatched)}.")
        for name, shard in shards.items():
            shape, first_dim = entries[name]["shape"], int(name in resizable)
            if shape[first_dim:] != shard.shape[first_dim:]:
                raise InputError(f"{self.path} is of another model or adapter: {name} is {shape}, not {shard.shape}.")
        for name, shard in shards.items():
            entry, dtype = entries[name], shard.values.dtype
            if is_main_process():
                saved = _read_tensor(self.path / entry["file"], entry["key"]).to(dtype)
            else:
                saved = torch.empty(entry["shape"], dtype=dtype)
            world_group().broadcast(saved)
            if entry["shape"] == shard.shape:
                shard.fill(saved)
            else:
                shard.values[: len(saved)] = saved[: len(shard.values)]


def list_checkpoints(folder: Path) -> list[Path]:
    """Return a run's checkpoint folders, oldest first."""
    paths = (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name))
    return sorted(filter(Path.is_dir, paths), key=checkpoint_step)


def checkpoint_step(path: Path) -> int:
    """Return the step in a checkpoint's name."""
    return int(path.name.removeprefix("checkpoint-"))


def open_last_checkpoint(folder: Path) -> Checkpoint | None:
    """Open the newest undamaged checkpoint. Return None if there are no checkpoints at all."""
    paths = list_checkpoints(folder)
    for path in reversed(paths):
        try:
            return Checkpoint.open(path)
        except DamagedCheckpointError as error:
            logger.warning(str(error))
    if paths:
        raise InputError(f"No checkpoint in {folder} is complete, so the run cannot resume.")
    return None


def write_checkpoint(
    path: Path, export: Callable[[Path], None], shards: Shards, full_tensor: Gather, record: dict[str, Any]
) -> None:
    """Write a checkpoint under a temporary name, and rename it once it is complete."""
    with io.report_write_errors(str(path), "Earlier checkpoints are intact."), io.staging_dir(path) as folder:
        export(folder)
        locations = dict(_find_exported(folder, shards, full_tensor))
        (folder / "training").mkdir()
        remaining = {name: shard for name, shard in shards.items() if name not in locations}
        for number, names in enumerate(_group_into_files(remaining)):
            file = f"training/state-{number:05}.safetensors"
            tensors = {name: full_tensor(name).cpu().contiguous() for name in names}
            for name in names:  # Such a checkpoint could push the last good one past `save_total_limit`.
                if name.startswith(WEIGHT_PREFIX) and not tensors[name].isfinite().all():
                    problem = f"{name.removeprefix(WEIGHT_PREFIX)} is not finite, so {path} is not written"
                    raise RunError(f"{problem}. Earlier checkpoints are intact. Try a lower learning_rate.")
            save_file(tensors, folder / file)
            del tensors
            locations |= {name: {"file": file, "key": name} for name in names}
        files = sorted(filter(Path.is_file, folder.rglob("*")))
        record = {
            "format": FORMAT,
            **record,
            "tensors": {name: {**locations[name], "shape": shard.shape} for name, shard in shards.items()},
            "files": {file.relative_to(folder).as_posix(): _file_checksum(file) for file in files},
        }
        text = json.dumps(record | {"sha256": _record_checksum(record)}, indent=1)
        (folder / RECORD).write_text(text + "\n", encoding="utf-8")
        io.commit_dir(folder, path)


def prune_checkpoints(newest: Path, limit: int | None, best: str | None) -> None:
    """Remove the oldest checkpoints beyond the limit, but never the newest or the best."""
    if limit is None:
        return
    earlier = [path for path in list_checkpoints(newest.parent) if checkpoint_step(path) < checkpoint_step(newest)]
    removable = [path for path in earlier if best is None or path.name != Path(best).name]
    for path in removable[: max(len(earlier) + 1 - limit, 0)]:
        io.remove_dir(path)


def read_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield a file's tensors with their keys, one at a time."""
    with safe_open(file, framework="pt") as opened:
        keys = opened.keys()
    return ((key, _read_tensor(file, key)) for key in keys)


def _find_exported(folder: Path, shards: Shards, full_tensor: Gather) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the weights that the exported model holds unchanged, which need not be written twice."""
    # peft leaves the adapter's name out of its keys.
    names = {name.removeprefix(WEIGHT_PREFIX).replace(".default.", "."): name for name in shards}
    for file in sorted(folder.glob("*.safetensors")):
        for key, saved in read_tensors(file):
            if key not in names:
                continue
            live = full_tensor(names[key])
            if saved.dtype == live.dtype and torch.equal(saved, live.cpu()) and saved.isfinite().all():
                yield names[key], {"file": file.name, "key": key}


def _read_tensor(file: Path, key: str) -> Tensor:
    """Every read maps the file anew, so that its pages do not pile up in the process."""
    with safe_open(file, framework="pt") as opened:
        return opened.get_tensor(key)


def _group_into_files(shards: Shards) -> Iterator[list[str]]:
    return group_by_size(shards, lambda name: math.prod(shards[name].shape) * shards[name].values.itemsize, _FILE_BYTES)


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record_checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
