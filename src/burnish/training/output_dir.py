"""A run's `output_dir`: one writer at a time, and no other run's results overwritten unasked."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from burnish.config.training import TrainingConfig
from burnish.distributed.world import launch_identity, run_on_main
from burnish.models.export import ExportError, MergeError
from burnish.training import results
from burnish.training.checkpoint import Checkpoint, checkpoint_step, list_checkpoints, open_last_checkpoint
from burnish.training.results import MERGED
from burnish.utils import InputError, RunError, io, is_main_process, logger
from burnish.utils.swap import finish_swap

FORMAT = 1
Resume = bool | str | None
Write = Callable[[Path], None]


class OutputDir:
    """Guards the folder of a run that trains the model `model_name`."""

    def __init__(self, args: TrainingConfig, model_name: str = "") -> None:
        self._args, self._model_name = args, model_name
        self.base_name = ""  # the model that an adapter needs unchanged
        self._run_id: str | None = None  # Once this has trained, it tells its `run.json` from another run's.
        self._is_locked = False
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

    def check_can_save(self, write_settings: Write) -> None:
        """Refuse a run whose model could not be saved here. `write_settings` writes its files but for the weights."""
        self._check_keeps_base(self.path)
        if self._args.overwrite_output_dir or not (own := results.own_files(self.path)):
            return
        with TemporaryDirectory() as trial:
            write_settings(Path(trial))
            for path in sorted(own):
                if results.differs(path, trial / path.relative_to(self.path)):
                    problem = f"{path} belongs to no saved model, and saving would replace it"
                    raise InputError(f"{problem}. Move it, set overwrite_output_dir, or choose another output_dir.")

    def is_torchrun_restart(self) -> bool:
        """Return whether an earlier attempt of this same torchrun launch left checkpoints here. All ranks call it."""
        if (launch := launch_identity()) is None:
            return False
        is_restart = False
        if is_main_process() and list_checkpoints(self.path):
            with suppress(OSError, ValueError, KeyError, TypeError):
                earlier = json.loads((self.path / "run.json").read_bytes())["launch"]
                is_restart = bool({*launch["agents"]} & {*earlier["agents"]}) and launch["worker"] != earlier["worker"]
        return run_on_main(lambda: is_restart)

    @contextmanager
    def lock(self, resume: Resume) -> Iterator[Checkpoint | None]:
        """Lock the folder for a run, and yield the checkpoint from which it starts. The lock ends with the process."""
        self.check(resume)
        with self._locked(self.path):
            self.check(resume)  # Another run may have ended, or been killed while it saved.
            checkpoint = Checkpoint.open(Path(resume)) if isinstance(resume, str) else None
            if resume is True and (checkpoint := open_last_checkpoint(self.path)) is None:
                logger.warning(f"{self.path} holds no checkpoint, so the run starts from the beginning.")
            self._is_locked = True
            try:
                yield checkpoint
            finally:
                self._is_locked = False

    def begin_run(self, resume: Resume, step: int, method: str) -> None:
        """Clear what the run replaces, and write `run.json`. All ranks call it, once nothing can refuse the run."""
        record = {"format": FORMAT, "method": method, "model": self._model_name, "settings": self._args.to_dict()}
        if (launch := launch_identity()) is not None:
            record["launch"] = launch
        record["id"] = run_id = token_hex(8)
        run_on_main(lambda: self._begin_run(resume, step, json.dumps(record, indent=2)))
        self._run_id = run_id

    def save_result(self, folder: Path, write: Write) -> None:
        """Write a model among a folder's other files, under its lock. It replaces an earlier one whole, or not at all.

        A trained model that cannot take its place goes to a new subfolder of `output_dir`, and the error names that.
        """
        is_run_folder = folder.resolve() == self.path.resolve()
        with io.report_write_errors(f"the model to {folder}"), ExitStack() as stack:
            try:
                self._check_keeps_base(folder)
                if not (is_run_folder and self._is_locked):
                    stack.enter_context(self._locked(folder))
                if is_run_folder:
                    self._check_is_latest_run()
            except InputError as error:
                if self._run_id is None:
                    raise
                rescued = results.new_subfolder(self.path, results.RESCUED)
                try:
                    write(rescued)
                except (ExportError, MergeError) as other:
                    raise RunError(f"{error} {other} The trained weights are in {rescued}.") from other
                raise RunError(f"{error} This run's model is saved in {rescued} instead.") from None
            staged = stack.enter_context(io.staging_dir(folder / "model"))
            try:
                write(staged)
            except MergeError as error:
                self._replace_result(folder, staged, is_run_folder)
                raise RunError(f"{error} The adapter itself is saved in {folder}.") from error
            except ExportError as error:
                rescued = results.new_subfolder(folder, results.RESCUED)
                for path in staged.iterdir():
                    path.rename(rescued / path.name)
                raise RunError(f"{error} Nothing was replaced, and the trained weights are in {rescued}.") from error
            self._replace_result(folder, staged, is_run_folder)

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        lock = FileLock(folder / ".lock", timeout=0)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is writing to {folder}. Choose another output_dir.") from None
        except OSError as error:
            raise InputError(f"output_dir cannot be {folder}: {error.strerror}.") from None
        try:
            with io.report_write_errors(str(folder)):
                finish_swap(folder)
            yield
        finally:
            lock.release()

    def _check_is_latest_run(self) -> None:
        latest = self._run_id
        with suppress(OSError, ValueError, KeyError, TypeError):
            latest = json.loads((self.path / "run.json").read_bytes())["id"]
        if self._run_id not in (None, latest):
            raise InputError(f"Another run has begun in {self.path} since this one trained.")

    def _check_keeps_base(self, folder: Path) -> None:
        replaced = [folder, folder / MERGED] if getattr(self._args, "merge_adapter", False) else [folder]
        if self.base_name and Path(self.base_name).resolve() in map(Path.resolve, replaced):
            problem = f"Saving an adapter to {folder} would damage its base model {self.base_name}"
            raise InputError(f"{problem}. Choose another output_dir.")

    def _replace_result(self, folder: Path, staged: Path, is_run_folder: bool) -> None:
        merged = folder / MERGED
        spared = results.model_files(folder) if self._is_source_model(folder) else set()
        if self._is_source_model(merged) or (is_run_folder and self._earlier_merge != self._merge_stamp()):
            spared |= results.model_files(merged)
        overwrites = self._args.overwrite_output_dir and is_run_folder
        has_merged = (staged / MERGED).exists()
        results.replace_result(folder, staged, overwrites, spared)
        if is_run_folder and has_merged:
            self._earlier_merge = self._merge_stamp()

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
            io.write_text(self.path / "run.json", record + "\n")

    def _resumes_here(self, resume: Resume) -> bool:
        return resume is True or (isinstance(resume, str) and Path(resume).resolve().parent == self.path.resolve())

    def _is_source_model(self, folder: Path) -> bool:
        return any(Path(name).resolve() == folder.resolve() for name in (self._model_name, self.base_name) if name)

    def holds_other_model(self) -> bool:
        """Return whether saving here would replace a model that this run did not train."""
        return self._run_id is None and bool(results.result_files(self.path))

    def _merge_stamp(self) -> int | None:
        """When the merged model was written. It tells an earlier run's from one that this script saved."""
        config = self.path / MERGED / "config.json"
        return config.stat().st_mtime_ns if config.is_file() else None

    def _outdated_reports(self, step: int) -> list[Path]:
        """Return the completions and latent profiles that an earlier run wrote for the steps that are now to come."""
        if not (self.path / "run.json").exists():
            return []
        completions = ((path, path.stem.split("-")[1]) for path in self.path.glob("completions/step-*.jsonl"))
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
