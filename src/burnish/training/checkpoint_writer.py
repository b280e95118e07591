"""Writing a checkpoint: every rank its own shards, in the background, under a name that counts once all are done."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor

from burnish.distributed import TensorShard, run_on_main, world_group
from burnish.distributed.sharding import shard_of
from burnish.distributed.world import all_ranks_see, background_group
from burnish.training.checkpoint import WEIGHT_PREFIX, Part, Shards, file_checksum, read_tensors, write_record
from burnish.utils import RunError, first_line, io, is_main_process, process_info
from burnish.utils.fingerprint import sample_values
from burnish.utils.grouping import group_by_size

_FILE_BYTES = 1 << 28  # the most that saving copies from a device at once, unless one tensor is larger
_BACKGROUND_BYTES = 1 << 25  # A smaller checkpoint is written in about the time that a step takes.
INTACT = "Earlier checkpoints are intact."


class CheckpointWriter:
    """One checkpoint on its way to disk. All ranks make one together, and `start` it.

    What may change at any time goes to the system's file cache at once, which costs what a copy would. The `steady`
    tensors, which only an update changes, are read in place by a thread. It then takes checksums, syncs and renames.
    """

    def __init__(self, path: Path, shards: Shards, steady: Collection[str]) -> None:
        self.path, self._shards, self._steady = path, shards, steady
        self._staging = ExitStack()
        self._parts: dict[str, list[Part]] = defaultdict(list)  # those that this rank has written
        self._files: list[str] = []
        self._has_read, self._error = Event(), ""
        self._thread: Thread | None = None

    @property
    def is_done(self) -> bool:
        return self._thread is None or not self._thread.is_alive()

    def start(self, export: Callable[[Path], object], record: dict[str, Any], then: Callable[[], None]) -> None:
        """`export` writes the model's own files. The main process calls `then` once the checkpoint is in place."""
        with ExitStack() as on_error:
            on_error.callback(self._staging.close)
            self._folder = run_on_main(self._make_folder)
            export(self._folder)
            exported = run_on_main(self._find_exported)
            own = self._own_shards([name for name in self._shards if name not in exported])
            on_error.pop_all()
        later = {name: shard for name, shard in own.items() if name in self._steady}
        self._write({name: shard for name, shard in own.items() if name not in later})
        size = sum(shard.nbytes for shard in self._shards.values())
        if size < _BACKGROUND_BYTES:
            self._finish(later, record, then)
            return
        on_device = sum(shard.values.nbytes for shard in later.values() if not shard.values.is_cpu)
        if on_device and on_device * process_info().local_size < psutil.virtual_memory().available // 2:
            later = {name: TensorShard(each.values.to("cpu", copy=True), each.like) for name, each in later.items()}
            self._has_read.set()  # A step on an accelerator is much shorter than the writing.
        self._thread = Thread(target=self._finish, args=(later, record, then), name="burnish-checkpoint", daemon=True)
        self._thread.start()

    def wait_until_read(self) -> None:
        """Return once the steady tensors may change."""
        self._has_read.wait()

    def wait(self) -> None:
        """Return once the checkpoint counts, or raise why it does not. That is the same on all ranks."""
        if self._thread is not None:
            self._thread.join()
        if self._error:
            raise RunError(self._error)

    def _make_folder(self) -> Path:
        with io.report_write_errors(str(self.path), INTACT):
            folder = self._staging.enter_context(io.staging_dir(self.path))
            (folder / "training").mkdir()
        return folder

    def _find_exported(self) -> set[str]:
        """Return the weights that the model's files hold unchanged, which need not be written twice."""
        # peft leaves the adapter's name out of its keys.
        names = {name.removeprefix(WEIGHT_PREFIX).replace(".default.", "."): name for name in self._shards}
        for file in sorted(self._folder.glob("*.safetensors")):
            for key, saved in read_tensors(file):
                if key in names and _is_unchanged(saved, self._shards[names[key]]):
                    self._parts[names[key]] = [{"file": file.name, "key": key}]
        return set(self._parts)

    def _own_shards(self, names: list[str]) -> Shards:
        """Return what this rank writes. Of ranks that hold the same values, it is the one with the least so far."""
        ranks, shards = world_group(), {name: self._shards[name] for name in names}
        if not all_ranks_see(self._folder):
            for group in group_by_size(shards, lambda name: shards[name].nbytes, _FILE_BYTES):
                whole = {
                    name: TensorShard(shards[name].full_tensor()) for name in group if shards[name].like is not None
                }
                self._write(whole if is_main_process() else {})
            return {name: shard for name, shard in shards.items() if shard.like is None and is_main_process()}
        held = ranks.all_gather_object([(shard.offsets, shard.values.nbytes) for shard in shards.values()])
        loads, own = [0] * ranks.size, {}
        for (name, shard), by_rank in zip(shards.items(), zip(*held, strict=True), strict=True):
            for offsets, size in dict.fromkeys(by_rank):
                holders = [rank for rank, part in enumerate(by_rank) if part == (offsets, size)]
                writer = min(holders, key=loads.__getitem__) if name in self._steady else holders[0]
                loads[writer] += size
                if writer == ranks.rank:
                    own[name] = shard
        return own

    def _write(self, shards: Shards) -> None:
        for group in group_by_size(shards, lambda name: shards[name].values.nbytes, _FILE_BYTES):
            file = f"training/state-{world_group().rank:05}-{len(self._files):05}.safetensors"
            with self._noting_errors():
                if not self._error:
                    save_file(
                        {name: shards[name].values.detach().cpu().contiguous() for name in group}, self._folder / file
                    )
            self._files.append(file)
            for name in group:
                place = {"offsets": shards[name].offsets, "shape": [*shards[name].values.shape]}
                self._parts[name].append({"file": file, "key": name} | (place if shards[name].like is not None else {}))

    def _finish(self, later: Shards, record: dict[str, Any], then: Callable[[], None]) -> None:
        ranks, checksums = background_group(), {}
        try:
            self._write(later)
        finally:
            self._has_read.set()
        with self._noting_errors():
            checksums = self._seal(self._files) if not self._error else {}
        with self._noting_errors():
            errors, files, parts = zip(*ranks.all_gather_object((self._error, checksums, self._parts)), strict=True)
            self._error = max(errors)
            with self._noting_errors():
                if is_main_process() and not self._error:
                    self._commit(record, {name: digest for of_rank in files for name, digest in of_rank.items()}, parts)
                    then()
            self._staging.close()
            self._error = ranks.all_gather_object(self._error)[0]
        self._staging.close()

    def _commit(
        self, record: dict[str, Any], checksums: dict[str, str], parts: tuple[dict[str, list[Part]], ...]
    ) -> None:
        present = {path.relative_to(self._folder).as_posix() for path in self._folder.rglob("*") if path.is_file()}
        checksums |= self._seal(present - checksums.keys())
        tensors = {}
        for name, shard in self._shards.items():
            found = [part for of_rank in parts for part in of_rank.get(name, ())]
            is_whole = len(found) == 1 and "offsets" not in found[0]
            tensors[name] = {"shape": shard.shape} | (found[0] if is_whole else {"parts": found})
        write_record(self._folder, record | {"tensors": tensors, "files": dict(sorted(checksums.items()))})
        io.commit_dir(self._folder, self.path)

    def _seal(self, files: Collection[str]) -> dict[str, str]:
        """Sync files, and return their checksums."""
        for name in files:
            io.sync(self._folder / name)
        return {name: file_checksum(self._folder / name) for name in files}

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """A rank that fails still has to tell the others."""
        try:
            with io.report_write_errors(str(self.path), INTACT):
                yield
        except Exception as error:
            problem = f"Cannot write {self.path}: {first_line(error).rstrip('.')}. {INTACT}"
            self._error = self._error or (str(error) if isinstance(error, RunError) else problem)


def _is_unchanged(saved: Tensor, live: TensorShard) -> bool:
    """Saving may round, transpose or rescale a weight, and a sample shows each of those."""
    if (saved.dtype, [*saved.shape]) != (live.values.dtype, live.shape) or not live.values.numel():
        return False
    return torch.equal(sample_values(shard_of(saved, live.like)), sample_values(live.values))
