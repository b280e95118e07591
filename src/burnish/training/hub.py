"""`push_to_hub`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi

from burnish.config.settings import Settings
from burnish.config.training import TrainingConfig
from burnish.training.checkpoint import RECORD
from burnish.utils.errors import RunError, first_line
from burnish.utils.logging import escape_control_chars, get_logger

logger = get_logger(__name__)


class Hub:
    """Making one makes the repository, so that a bad token or name shows before any training."""

    def __init__(self, args: TrainingConfig, token: str | None = None, revision: str | None = None) -> None:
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
            logger.info(str(error))

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's own, and those of whichever HTTP library it uses
            raise RunError(f"Cannot push to the Hub as {self._name}: {first_line(error)}") from error


_PACKAGES = ("burnish", "torch", "transformers", "peft", "datasets")
_SIGNATURE = "Trained with burnish"


def write_card(
    folder: Path, method: str, base: str, args: Settings, data: Iterable[str], history: Iterable[Mapping[str, Any]]
) -> None:
    is_local = not base or Path(base).exists()
    base = Path(base).name if is_local else base  # a path says nothing to a reader, and may say too much
    header: dict[str, Any] = {"tags": ["burnish", method.lower()], **({} if is_local else {"base_model": base})}
    defaults = type(args)().to_dict()
    settings = {
        name: value
        for name, value in args.to_dict().items()
        if name not in ("output_dir", "resume_from_checkpoint") and (value != defaults[name] or name == "learning_rate")
    }
    results = {name: value for entry in history for name, value in entry.items()}
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {method}" + (f" of {_code(base)}" if base else ""),
        f"{_SIGNATURE}.",
        "## Data",
        "\n".join(f"- {_code(line)}" for line in data),
        "## Results",
        "The last value of each metric; `metrics.jsonl` in the run's folder has them all.",
        _table(
            "Metric", {name: f"{value:.6g}" if isinstance(value, float) else value for name, value in results.items()}
        ),
        "## Settings",
        "All others have their defaults.",
        _table("Setting", settings),
        "## Versions",
        _table("Package", {name: version(name) for name in _PACKAGES}),
    ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def holds_other_readme(folder: Path) -> bool:
    """Whether the folder has a README that is someone's own writing, not a card."""
    path = folder / "README.md"
    return path.exists() and _SIGNATURE.encode() not in path.read_bytes()


def _table(heading: str, values: Mapping[str, Any]) -> str:
    cells = ((_code(name), _code(str(value))) for name, value in values.items())
    rows = ("| " + " | ".join(cell.replace("|", "\\|") for cell in pair) + " |" for pair in cells)
    return "\n".join([f"| {heading} | Value |", "| --- | --- |", *rows])


def _code(text: str) -> str:
    """A code span, inside which a user's text stays text."""
    text = escape_control_chars(text).replace("\n", "\\n").encode("utf-8", "backslashreplace").decode()
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
