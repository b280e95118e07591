"""The checkpoint format: an exported model, the remaining tensors in shards, and one JSON record."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor

from burnish.config.training import TrainingConfig
from burnish.distributed import TensorShard, world_group
from burnish.utils import InputError, io, is_main_process, logger
from burnish.utils.text import check_format

FORMAT = 2
RECORD = "checkpoint.json"
WEIGHT_PREFIX = "weight/"  # begins the names of tensors that the exported model may already hold
_TOKEN_ROWS = ".trainable_tokens_delta."  # peft's name for the single rows of the embeddings that it trains
_STATE_OF_SETTING = re.compile(r"method/(use_adaptive_entropy|sync_ref_model)")  # Only runs that set it have these.
Shards = dict[str, TensorShard]
Part = dict[str, Any]  # a "file" and a "key", and the "offsets" and "shape" of a shard
_CHECKING_THREADS = 8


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
        check_format(version, FORMAT, path)
        if checksum != _record_checksum(record):
            raise damaged(f"{RECORD} has changed")
        for name in record["files"]:
            if not (path / name).is_file() or not (path / name).absolute().is_relative_to(path.absolute()):
                raise damaged(f"it lacks {name}")
        with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            checksums = pool.map(file_checksum, map(path.joinpath, record["files"]))
            for (name, expected), checksum in zip(record["files"].items(), checksums, strict=True):
                if checksum != expected:
                    raise damaged(f"{name} is cut short or has changed")
        return cls(path, record)

    def lacking_token_rows(self, shards: Shards) -> set[str]:
        """Return the tensors for single rows of the embeddings that the saved run did not train."""
        return {name for name in shards.keys() - self.record["tensors"].keys() if _TOKEN_ROWS in name}

    def load_into(self, shards: Shards, strict: bool, resizable: Collection[str] = ()) -> None:
        """Fill tensors in place. Each rank reads its own shards, or the main process reads for those that cannot.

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
            shape = entries[name]["shape"]
            first_dim = 1 if name in resizable else 0
            if shape[first_dim:] != shard.shape[first_dim:]:
                raise InputError(f"{self.path} is of another model or adapter: {name} is {shape}, not {shard.shape}.")
        reads_own = all(world_group().all_gather_object(self._is_here()))
        for name, shard in shards.items():
            entry, values = entries[name], shard.values.detach()
            if not reads_own:
                whole = torch.empty(entry["shape"], dtype=values.dtype)
                if is_main_process():
                    self._read_into(whole, entry, (0,) * whole.ndim)
                _copy_overlap(values, shard.offsets, world_group().broadcast(whole), (0,) * whole.ndim)
            else:
                self._read_into(values, entry, shard.offsets)

    def _is_here(self) -> bool:
        """Return whether this rank finds the checkpoint that the main process has opened."""
        try:
            record = json.loads((self.path / RECORD).read_bytes())
        except (OSError, ValueError):
            return False
        return record.get("files") == self.record["files"] and all(
            (self.path / name).is_file() for name in record["files"]
        )

    def _read_into(self, target: Tensor, entry: dict[str, Any], offsets: Sequence[int]) -> None:
        for part in entry.get("parts", [entry]):  # The entry of a whole tensor is its only part.
            start = part.get("offsets", [0] * target.ndim)
            if _overlap(offsets, target.shape, start, part.get("shape", entry["shape"])) is not None:
                _copy_overlap(target, offsets, _read_tensor(self.path / part["file"], part["key"]), start)


def _overlap(
    starts: Sequence[int], sizes: Sequence[int], other_starts: Sequence[int], other_sizes: Sequence[int]
) -> tuple[slice, ...] | None:
    """Return the part of one block of a tensor that another block has too, as an index into the first."""
    axes = zip(starts, sizes, other_starts, other_sizes, strict=True)
    index = tuple(slice(max(other - own, 0), min(other + length - own, size)) for own, size, other, length in axes)
    return index if all(part.start < part.stop for part in index) else None


def _copy_overlap(target: Tensor, offsets: Sequence[int], source: Tensor, source_offsets: Sequence[int]) -> None:
    if (index := _overlap(offsets, target.shape, source_offsets, source.shape)) is not None:
        part = source[_overlap(source_offsets, source.shape, offsets, target.shape)]
        (target if part.shape == target.shape else target[index]).copy_(part)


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


def may_resume_without_stream(args: TrainingConfig) -> bool:
    """Return whether the run would go on from a checkpoint that has no place in a stream, as in format 1."""
    resume = args.resume_from_checkpoint
    named = [Path(resume)] if resume and not isinstance(resume, bool) else []
    with suppress(OSError, ValueError, TypeError, LookupError):  # Resuming reports a damaged one.
        record = json.loads(((named or list_checkpoints(Path(args.output_dir)))[-1] / RECORD).read_bytes())
        return "stream" not in record and bool(resume or not args.overwrite_output_dir)
    return False


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Write `checkpoint.json`, with the format and its own checksum."""
    record = {"format": FORMAT, **record}
    text = json.dumps(record | {"sha256": _record_checksum(record)}, indent=1)
    (folder / RECORD).write_text(text + "\n", encoding="utf-8")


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


def _read_tensor(file: Path, key: str) -> Tensor:
    """Every read maps the file anew, so that its pages do not pile up in the process."""
    with safe_open(file, framework="pt") as opened:
        return opened.get_tensor(key)


def file_checksum(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record_checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
