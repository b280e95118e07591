"""The methods with which a trainer writes and uploads its result."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file
from transformers import TrainerState

from burnish.config.training import TrainingConfig
from burnish.models.adapters import AdapterSummary
from burnish.models.export import ExportError
from burnish.trainers.interventions import InterventionsMixin
from burnish.trainers.scope import scoped
from burnish.training.callbacks import CallbackHandler
from burnish.training.checkpointer import Checkpointable
from burnish.training.hub import HubRepo
from burnish.training.master_weights import MasterWeights
from burnish.training.model_card import CardOptions, has_own_readme, write_model_card
from burnish.training.output_dir import OutputDir
from burnish.utils import InputError, first_line, io, is_main_process, logger
from burnish.utils.modules import trainable_parameters
from burnish.utils.tf32 import allow_tf32

Result = TypeVar("Result")
_FINAL_COMMIT = "End of training"
_RAW = "trained_weights.safetensors"


class SavingMixin(Checkpointable, InterventionsMixin):
    """Saves and uploads a trainer's model, with its card and its metrics."""

    args: TrainingConfig
    state: TrainerState
    _weights: MasterWeights
    _output_dir: OutputDir
    _card = CardOptions()
    _title: str  # the method's name
    _model_name: str
    _data_notes: dict[str, str]  # for the model card
    callback_handler: CallbackHandler
    hub_model_id: str | None = None  # the repository's full name, once a run or an upload has created it

    def save_model(self, output_dir: str | PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Write the model and its card, by default into `output_dir`. If it is sharded, all ranks must call this."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        if output_dir is None and is_main_process() and self._output_dir.holds_other_model():
            self._output_dir.check()
        write = partial(self._write_result, with_card=not _keeps_readme(folder))
        self._with_full_model(lambda: self._output_dir.save_result(folder, write))
        if self.args.push_to_hub and not _internal_call and folder.resolve() == self._output_dir.path.resolve():
            self.push_to_hub()

    def push_to_hub(
        self, commit_message: str = _FINAL_COMMIT, token: str | None = None, revision: str | None = None, **card: Any
    ) -> str | None:
        """Upload the model and its card, and return the commit's URL. `card` is as for `create_model_card`."""
        if unknown := card.keys() - {"blocking", "dataset_name", "model_name", "tags"}:
            raise InputError(f"push_to_hub has no argument {min(unknown)!r}.")

        self._card = self._card.updated(*map(card.get, CardOptions._fields))

        def push() -> str:  # It uses a folder of its own, so that nothing else in `output_dir` is published.
            with io.report_write_errors(self.args.output_dir), io.staging_dir(self._output_dir.path / "hub") as folder:
                self._write_result(folder, with_card=True)
                repo = HubRepo(self.args, token, revision)
                self.hub_model_id = repo.repo_id
                return repo.push(folder, commit_message)

        self.callback_handler.call_event("on_push_begin")
        return self._with_full_model(push)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | Sequence[str] | None = None
    ) -> None:
        """Write the card into `output_dir`. The title, the dataset and the tags stay for the cards of later saves."""
        self._card = self._card.updated(model_name, dataset_name, tags)
        folder = self._output_dir.path
        if is_main_process() and not _keeps_readme(folder):
            self._write_card(folder)

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        """Write metrics to `<split>_results.json`. With `combined`, also add them to `all_results.json`."""
        self._write_json(f"{split}_results.json", metrics)
        if combined and is_main_process():
            path = self._output_dir.path / "all_results.json"
            self._write_json(path.name, (json.loads(path.read_bytes()) if path.exists() else {}) | metrics)

    def save_state(self) -> None:
        """Write `state` to `trainer_state.json`."""
        self._write_json("trainer_state.json", vars(self.state))

    def _write_result(self, folder: Path, with_card: bool) -> None:
        """Export the model and check it. If that fails, the folder also gets the trained weights as they are."""
        try:
            if name := self._first_not_finite():
                raise ExportError(f"The model cannot be saved, because {name} is not finite.")
            self.export(folder)
            self._check_export(folder)
        except Exception as error:  # The libraries can refuse a model in any way.
            if io.is_write_error(error):
                raise
            self._write_raw(folder / _RAW)
            if isinstance(error, ExportError):
                raise
            raise ExportError(f"The model cannot be saved: {first_line(error).rstrip('.')}.") from error
        if with_card:
            self._write_card(folder)

    @property
    def _trained(self) -> dict[str, torch.Tensor]:
        return dict(trainable_parameters(self._weights.module))

    def _first_not_finite(self) -> str:
        return next((name for name, weight in self._trained.items() if not weight.isfinite().all()), "")

    def _write_raw(self, file: Path) -> None:
        save_file({name: weight.detach().cpu().contiguous() for name, weight in self._trained.items()}, file)

    def _write_card(self, folder: Path) -> None:
        history, notes = self.state.log_history, self._data_notes
        write_model_card(folder, self._title, self._model_name, self.args, notes, history, self._adapter(), self._card)

    def _adapter(self) -> AdapterSummary | None:
        """Describe the adapter that is trained, if there is one."""
        return None

    def _export_settings(self, folder: Path) -> None:
        """Write at least those files of an export that hold no weights."""
        self.export(folder)

    def _check_export(self, folder: Path) -> None:
        """Raise an `ExportError` unless the folder opens as what was trained."""

    @scoped
    def _with_full_model(self, action: Callable[[], Result]) -> Result | None:
        device = self._weights.device.type  # A script's own modes would upset the check.
        no_autocast = torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
        no_tf32 = allow_tf32(self._weights.device, False)
        with torch.inference_mode(False), no_autocast, no_tf32, self._intervening(False):
            if self._weights.mesh.devices is not None:
                return self._weights.run_on_main(action)
            with self._weights.full_precision():
                return action() if is_main_process() else None  # Scripts often save on the main process alone.

    def _write_json(self, name: str, values: Mapping[str, object]) -> None:
        if is_main_process():
            io.write_text(self._output_dir.path / name, json.dumps(values, indent=2, default=str) + "\n")


def _keeps_readme(folder: Path) -> bool:
    if is_own := has_own_readme(folder):
        logger.info(f"{folder / 'README.md'} is not a card of burnish's, so it stays as it is.")
    return is_own
