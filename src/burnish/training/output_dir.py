"""A run's `output_dir`: one writer at a time, and no other run's results overwritten unasked."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from burnish.config.training import TrainingConfig
from burnish.training.checkpoint import Checkpoint, list_checkpoints, newest_checkpoint, step_of
from burnish.utils import io
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger

logger = get_logger(__name__)
FORMAT = 1
# The files of a full model, of an adapter and of SAEs. An old one would be loaded in place of the new, or beside it.
_KINDS = (
    ("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*"),
    ("adapter_model.*", "adapter_config.json"),
    ("sae_weights.safetensors", "cfg.json"),
)
_IN_SUBFOLDERS = ("*/sae_weights.safetensors", "*/cfg.json")


class OutputDir:
    def __init__(self, args: TrainingConfig) -> None:
        self._args = args
        self._is_ours = False  # whether this trainer has trained in it

    @property
    def path(self) -> Path:
        return Path(self._args.output_dir)

    def check(self, resume: bool | str | None = None) -> None:
        """Refuse a folder that holds another run's results, unless this run goes on from its checkpoints."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir cannot be {self.path}: it is a file.")
        checkpoints = list_checkpoints(self.path)
        if self._args.overwrite_output_dir or (checkpoints and self._continues(resume)):
            return
        if checkpoints or (self._holds_model() and not self._is_ours):
            advice = "Set resume_from_checkpoint to go on with it, " if checkpoints else "Set "
            raise InputError(
                f"{self.path} holds the {'checkpoints' if checkpoints else 'model'} of an earlier run. "
                f"{advice}overwrite_output_dir to replace it, or choose another output_dir."
            )

    @contextmanager
    def claimed(self, resume: bool | str | None) -> Iterator[Checkpoint | None]:
        """Lock the folder for a run, and give the checkpoint from which that is to start."""
        self.check(resume)
        with self._locked():
            checkpoint = Checkpoint.open(Path(resume)) if isinstance(resume, str) else None
            if resume is True and (checkpoint := newest_checkpoint(self.path)) is None:
                logger.info(f"{self.path} holds no checkpoint, so the run starts from the beginning.")
            yield checkpoint

    def begin(self, resume: bool | str | None, step: int, description: dict[str, Any]) -> None:
        """The first change to the folder, once nothing can refuse the run any more."""
        replaced = [] if self._continues(resume) else list_checkpoints(self.path)
        if description["model"] and Path(description["model"]).resolve() in map(Path.resolve, replaced):
            raise InputError(
                f"Overwriting {self.path} would remove the model {description['model']}. Choose another output_dir."
            )
        with io.report_write_errors(str(self.path)):
            for leftover in self.path.glob(io.PARTIAL_GLOB):
                shutil.rmtree(leftover)
            if self._continues(resume):
                self._set_aside(step)
            for path in replaced:
                io.remove_dir(path)
            for path in self._outdated(step):
                path.unlink()
            text = json.dumps({"format": FORMAT, **description}, indent=2)
            (self.path / "run.json").write_text(text + "\n", encoding="utf-8")
        self._is_ours = True

    def is_restarted(self, launch: dict[str, Any] | None) -> bool:
        """Whether an earlier attempt of this very launch of torchrun began the run in this folder."""
        try:
            earlier = json.loads((self.path / "run.json").read_bytes())["launch"]
            is_same = launch is not None and not set(launch["agents"]).isdisjoint(earlier["agents"])
            return is_same and launch is not None and launch["worker"] != earlier["worker"]
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def check_model(self) -> None:
        """Refuse to save over another run's model."""
        if not self._is_ours and self._holds_model():
            self.check()

    def _continues(self, resume: bool | str | None) -> bool:
        return resume is True or (isinstance(resume, str) and Path(resume).resolve().parent == self.path.resolve())

    def _holds_model(self) -> bool:
        return bool(_results_in(self.path))

    def _outdated(self, step: int) -> list[Path]:
        """What an earlier run left for `burnish report` of the steps that are now to come."""
        if not (self.path / "run.json").exists():
            return []
        samples = ((each, each.stem.removeprefix("step-")) for each in self.path.glob("completions/step-*.jsonl"))
        later = [each for each, number in samples if number.isdecimal() and int(number) > step]
        return later + [each for each in self.path.glob("latents/*.json") if _is_profile(each)]

    def _set_aside(self, step: int) -> None:
        """A run that goes on from an earlier checkpoint must not be resumed from the ones that it left behind."""
        for path in (each for each in list_checkpoints(self.path) if step_of(each) > step):
            names = (path.with_name(f"{path.name}-superseded-{number}") for number in count(1))
            logger.info(f"{path} is kept as {path.rename(next(each for each in names if not each.exists())).name}.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system holds the lock, so it ends with the process, however that ends."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Choose another output_dir.") from None
        except OSError as error:
            raise InputError(f"output_dir cannot be {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()


def save_into(folder: Path, export: Callable[[Path], None], replaces_all: bool) -> None:
    """Write a result among a folder's other files. An earlier one stays until this one is whole.

    Then the files of its own kind that it did not replace go; with `replaces_all`, those of any kind.
    """
    with io.report_write_errors(f"the model to {folder}"), io.staging_dir(folder / "model") as staged:
        export(staged)
        own = [pattern for kind in _KINDS if any(any(staged.glob(each)) for each in kind) for pattern in kind]
        new = sorted(each.relative_to(staged) for each in staged.rglob("*") if each.is_file())
        for name in new:
            io.sync(staged / name)
        for name in new:
            (folder / name).parent.mkdir(exist_ok=True)
            (staged / name).replace(folder / name)
        for old in _results_in(folder) if replaces_all else [each for pattern in own for each in folder.glob(pattern)]:
            if old.relative_to(folder) not in new:
                old.unlink()


def _is_profile(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"firings":[' in file.read(100)


def _results_in(folder: Path) -> list[Path]:
    found = (each for kind in (*_KINDS, _IN_SUBFOLDERS) for pattern in kind for each in folder.glob(pattern))
    results = [each for each in found if each.parent == folder or not each.parent.name.startswith((".", "checkpoint-"))]
    return [each for each in results if each.name != "cfg.json" or each.with_name("sae_weights.safetensors").exists()]
