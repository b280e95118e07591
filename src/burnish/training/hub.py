"""Uploading models and checkpoints to the Hugging Face Hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from burnish.config.training import TrainingConfig
from burnish.training.checkpoint import RECORD
from burnish.training.results import ADAPTER_FILES, FULL_MODEL_FILES, MERGED, model_files
from burnish.utils import RunError, first_line, logger

# `from_pretrained` would read these instead of a new model that has other shards or is of the other kind.
_FULL_MODEL = ("config.json", *FULL_MODEL_FILES)


class HubRepo:
    """A repository on the Hub. It is created at once, so that a bad token or name shows before any training."""

    def __init__(self, args: TrainingConfig, token: str | None = None, revision: str | None = None) -> None:
        self._strategy, self._revision = args.hub_strategy, revision or args.hub_revision
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=token or args.hub_token)
        self.repo_id = args.hub_model_id or Path(args.output_dir).resolve().name
        with self._report_errors():
            self.repo_id = self._api.create_repo(self.repo_id, private=args.hub_private_repo, exist_ok=True).repo_id
            if self._revision is not None:
                self._api.create_branch(self.repo_id, branch=self._revision, exist_ok=True)

    def push(self, folder: Path, message: str, **options: object) -> str:
        """Upload a folder in place of the repository's earlier weights, and return the commit's URL."""
        options.setdefault("delete_patterns", self._outdated_patterns(folder))
        options |= {"repo_id": self.repo_id, "revision": self._revision, "commit_message": message}
        with self._report_errors():
            return str(self._api.upload_folder(folder_path=folder, **options))

    def push_checkpoint(self, folder: Path) -> None:
        """Upload what `hub_strategy` asks for. A failure does not end the run, whose checkpoint is safe on disk."""
        message = f"Training in progress, {folder.name}"
        try:
            if self._strategy != "end":
                self.push(folder, message, ignore_patterns=["training/*", RECORD])
            if self._strategy in ("checkpoint", "all_checkpoints"):
                name = "last-checkpoint" if self._strategy == "checkpoint" else folder.name
                self.push(folder, message, path_in_repo=name, delete_patterns=["*"])
        except RunError as error:
            logger.warning(str(error))

    def _outdated_patterns(self, folder: Path) -> list[str] | None:
        """Return the patterns of the files that the model in `folder` replaces. An adapter's own base stays."""
        if not model_files(folder):
            return None
        config = folder / "adapter_config.json"
        base = json.loads(config.read_bytes()).get("base_model_name_or_path") if config.is_file() else None
        is_base = str(base).lower() == self.repo_id.lower()
        merged = [f"{MERGED}/{pattern}" for pattern in _FULL_MODEL]
        return [*ADAPTER_FILES, *(() if is_base else _FULL_MODEL), *merged]

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client raises its own errors and those of its HTTP library.
            raise RunError(f"Cannot push to the Hub as {self.repo_id}: {first_line(error)}") from error
