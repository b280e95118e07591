"""`push_to_hub`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from burnish.config.training import LoopConfig
from burnish.core.console import say
from burnish.core.errors import RunError, first_line
from burnish.run.checkpoint import RECORD


class Hub:
    """Making one makes the repository, so that a bad token or name shows before any training."""

    def __init__(self, args: LoopConfig, token: str | None = None, revision: str | None = None) -> None:
        self._strategy, self._revision = args.hub_strategy, revision or args.hub_revision
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=token or args.hub_token)
        self._name = args.hub_model_id or Path(args.output_dir).resolve().name
        with self._talking():
            self._name = self._api.create_repo(self._name, private=args.hub_private_repo, exist_ok=True).repo_id
            if self._revision is not None:
                self._api.create_branch(self._name, branch=self._revision, exist_ok=True)

    def push(self, folder: Path, message: str, **options: Any) -> str:
        with self._talking():
            options |= {"repo_id": self._name, "revision": self._revision, "commit_message": message}
            return str(self._api.upload_folder(folder_path=folder, **options))

    def push_checkpoint(self, folder: Path) -> None:
        """A failure does not end the run, whose checkpoint is safe on disk."""
        message = f"Training in progress, {folder.name}"
        try:
            if self._strategy != "end":
                self.push(folder, message, ignore_patterns=["training/*", RECORD])
            if self._strategy in ("checkpoint", "all_checkpoints"):
                name = "last-checkpoint" if self._strategy == "checkpoint" else folder.name
                self.push(folder, message, path_in_repo=name)
        except RunError as error:
            say(str(error))

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's own, and those of whichever HTTP library it uses
            raise RunError(f"Cannot push to the Hub as {self._name}: {first_line(error)}") from error
