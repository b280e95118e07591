"""A run's `output_dir`: one writer at a time, and no other run's results overwritten unasked."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout

from burnish.config.training import TrainingConfig
from burnish.distributed.world import launch_identity, run_on_main
from burnish.training.checkpoint import Checkpoint, checkpoint_step, list_checkpoints, open_last_checkpoint
from burnish.utils import InputError, io, is_main_process, logger

FORMAT = 1
MERGED = "merged"  # the subfolder that `merge_adapter` writes
Resume = bool | str | None
# The files of a full model, of an adapter and of SAEs. An old one would be loaded in place of the new, or beside it.
_FULL_MODEL = ("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*")
_ADAPTER, _SAE = ("adapter_model.*", "adapter_config.json"), ("sae_weights.safetensors", "cfg.json")
_RESULT_KINDS = (_FULL_MODEL, tuple(f"{MERGED}/{pattern}" for pattern in _FULL_MODEL), _ADAPTER, _SAE)
_SAES_IN_SUBFOLDERS = ("*/sae_weights.safetensors", "*/cfg.json")


class OutputDir:
    """Guards the folder of a run that trains the model `model_name`."""

    def __init__(self, args: TrainingConfig, model_name: str = "") -> None:
        self._args, self._model_name = args, model_name
        self._has_trained = False
        self._earlier_merge = self._merge_stamp()

    @property
    def path(self) -> Path:
        return Path(self._args.output_dir)

    def check(self, resume: Resume = None) -> None:
        """Refuse a folder that holds another run's results, unless this run resumes from its checkpoints."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir cannot be {self.path}: it is a file.")
        checkpoints = list_checkpoints(self.path)
        if self._args.overwrite_output_dir or (checkpoints and self._resumes_here(resume)):
            return
        if checkpoints or self.holds_other_model():
            advice = "Set resume_from_checkpoint to resume it, " if checkpoints else "Set "
            problem = f"{self.path} holds the {'checkpoints' if checkpoints else 'model'} of an earlier run"
            raise InputError(f"{problem}. {advice}overwrite_output_dir to replace it, or choose another output_dir.")

    def is_torchrun_restart(self) -> bool:
        """Return whether an earlier attempt of this same torchrun launch left checkpoints here. All ranks call it."""
        launch, is_restart = launch_identity(), False
        if launch is not None and is_main_process() and list_checkpoints(self.path):
            with suppress(OSError, ValueError, KeyError, TypeError):
                earlier = json.loads((self.path / "run.json").read_bytes())["launch"]
                is_restart = bool({*launch["agents"]} & {*earlier["agents"]}) and launch["worker"] != earlier["worker"]
        return launch is not None and run_on_main(lambda: is_restart)

    @contextmanager
    def lock(self, resume: Resume) -> Iterator[Checkpoint | None]:
        """Lock the folder for a run, and yield the checkpoint from which it starts. The lock ends with the process."""
        self.check(resume)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Choose another output_dir.") from None
        except OSError as error:
            raise InputError(f"output_dir cannot be {self.path}: {error.strerror}.") from None
        try:
            checkpoint = Checkpoint.open(Path(resume)) if isinstance(resume, str) else None
            if resume is True and (checkpoint := open_last_checkpoint(self.path)) is None:
                logger.warning(f"{self.path} holds no checkpoint, so the run starts from the beginning.")
            yield checkpoint
        finally:
            lock.release()

    def begin_run(self, resume: Resume, step: int, method: str) -> None:
        """Clear what the run replaces, and write `run.json`. All ranks call it, once nothing can refuse the run."""
        record = {"format": FORMAT, "method": method, "model": self._model_name, "settings": self._args.to_dict()}
        if (launch := launch_identity()) is not None:
            record["launch"] = launch
        run_on_main(lambda: self._begin_run(resume, step, json.dumps(record, indent=2)))
        self._has_trained = True

    def save_result(self, folder: Path, export: Callable[[Path], None]) -> None:
        """Write a model among a folder's other files. An earlier one stays until the new one is complete.

        Then its leftover files go: those of the same kind, or of any kind under `overwrite_output_dir`.
        """
        is_run_folder = folder.resolve() == self.path.resolve()
        overwrites = self._args.overwrite_output_dir and is_run_folder and not self._is_source_model(folder)
        with io.report_write_errors(f"the model to {folder}"), io.staging_dir(folder / "model") as staged:
            export(staged)
            kinds = [kind for kind in _RESULT_KINDS if any(any(staged.glob(pattern)) for pattern in kind)]
            new_files = sorted(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
            for name in new_files:
                io.sync(staged / name)
            for name in new_files:
                (folder / name).parent.mkdir(exist_ok=True)
                (staged / name).replace(folder / name)
            outdated = {path for kind in kinds for pattern in kind for path in folder.glob(pattern)}
            for path in outdated | set(_find_results(folder) if overwrites else ()):
                if path.relative_to(folder) not in new_files:
                    path.unlink()
            merged = folder / MERGED
            if is_run_folder and self._earlier_merge is not None and self._earlier_merge == self._merge_stamp():
                if overwrites and not self._is_source_model(merged):
                    io.remove_dir(merged)
                else:
                    logger.warning(f"{merged} is from an earlier run, and does not hold this training.")

    def _begin_run(self, resume: Resume, step: int, record: str) -> None:
        resumes_here = self._resumes_here(resume)
        replaced = [] if resumes_here else list_checkpoints(self.path)
        if any(map(self._is_source_model, replaced)):
            raise InputError(f"Overwriting {self.path} would remove the model {self._model_name}. Use another folder.")
        with io.report_write_errors(str(self.path)):
            for partial in self.path.glob(io.PARTIAL_GLOB):
                shutil.rmtree(partial)
            if resumes_here:
                self._rename_later_checkpoints(step)
            for path in replaced:
                io.remove_dir(path)
            for path in self._outdated_reports(step):
                path.unlink()
            (self.path / "run.json").write_text(record + "\n", encoding="utf-8")

    def _resumes_here(self, resume: Resume) -> bool:
        return resume is True or (isinstance(resume, str) and Path(resume).resolve().parent == self.path.resolve())

    def _is_source_model(self, folder: Path) -> bool:
        return bool(self._model_name) and Path(self._model_name).resolve() == folder.resolve()

    def holds_other_model(self) -> bool:
        """Return whether saving here would replace a model that this run did not train."""
        return not self._has_trained and bool(_find_results(self.path))

    def _merge_stamp(self) -> int | None:
        """When the merged model was written. It tells an earlier run's from one that this script saved."""
        config = self.path / MERGED / "config.json"
        return config.stat().st_mtime_ns if config.is_file() else None

    def _outdated_reports(self, step: int) -> list[Path]:
        """Return the completions and latent profiles that an earlier run wrote for the steps that are now to come."""
        if not (self.path / "run.json").exists():
            return []
        completions = ((path, path.stem.removeprefix("step-")) for path in self.path.glob("completions/step-*.jsonl"))
        later = [path for path, number in completions if number.isdecimal() and int(number) > step]
        return later + list(filter(_is_latent_profile, self.path.glob("latents/*.json")))

    def _rename_later_checkpoints(self, step: int) -> None:
        """A run that goes back to an earlier checkpoint must not be resumed from those that it left behind."""
        for path in list_checkpoints(self.path):
            if checkpoint_step(path) > step:
                candidates = (path.with_name(f"{path.name}-superseded-{number}") for number in count(1))
                renamed = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
                logger.info(f"{path} is kept as {renamed.name}.")


def _is_latent_profile(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"firings":[' in file.read(100)


def _find_results(folder: Path) -> list[Path]:
    """Return the files of saved models and SAEs, leaving out checkpoints, merged models and others' `cfg.json`."""
    paths = (path for pattern in chain(*_RESULT_KINDS, _SAES_IN_SUBFOLDERS) for path in folder.glob(pattern))
    skipped = (".", "checkpoint-", MERGED)
    paths = (path for path in paths if path.parent == folder or not path.parent.name.startswith(skipped))
    return [path for path in paths if path.name != "cfg.json" or path.with_name("sae_weights.safetensors").exists()]
