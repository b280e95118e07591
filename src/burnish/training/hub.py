"""The model card, and uploading to the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Self

import yaml
from huggingface_hub import HfApi

from burnish.config.training import TrainingConfig
from burnish.models.adapters import AdapterSummary
from burnish.training.callbacks import Logs
from burnish.training.checkpoint import RECORD
from burnish.training.results import ADAPTER_FILES, FULL_MODEL_FILES, MERGED, model_files
from burnish.utils import RunError, escape_control_chars, first_line, io, logger

_PACKAGES = ("burnish", "torch", "transformers", "peft", "datasets")
_HUB_NAME = re.compile(r"[\w.-]{1,96}(/[\w.-]{1,96})?")
_SIGNATURE = "Trained with burnish"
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


class CardOptions(NamedTuple):
    """What a script adds to the card."""

    model_name: str | None = None
    dataset_name: str | None = None
    tags: tuple[str, ...] = ()

    def updated(self, model_name: str | None, dataset_name: str | None, tags: str | Iterable[str] | None) -> Self:
        added = [tags] if isinstance(tags, str) else tags or ()
        return type(self)(model_name or self.model_name, dataset_name or self.dataset_name, (*self.tags, *added))


def write_model_card(
    folder: Path, method: str, base: str, args: TrainingConfig, data: Mapping[str, str], history: Iterable[Logs],
    adapter: AdapterSummary | None, options: CardOptions,
) -> None:  # fmt: skip
    """Write a `README.md` with the run's adapter, data, results, settings and package versions."""
    base = adapter.base if adapter else base
    is_local = not base or Path(base).exists()
    base = Path(base).name if is_local else base  # A path says nothing to a reader, and may say too much.
    tags = list(dict.fromkeys(["burnish", method.lower(), *map(str, options.tags)]))
    header = {"tags": tags, **({} if is_local else {"base_model": base})}
    dataset = options.dataset_name or ""  # The Hub refuses a card whose dataset is not one of its names.
    header |= {"datasets": dataset} if _HUB_NAME.fullmatch(dataset) and not Path(dataset).exists() else {}
    header |= {"library_name": "peft"} if adapter else {}
    # A user's subclass may have required fields, so the defaults are those of burnish's own class.
    defaults = next(cls for cls in type(args).__mro__ if cls.__module__.startswith("burnish."))().to_dict()
    del defaults["learning_rate"]  # It is always shown.
    settings = {name: value for name, value in args.to_dict().items() if value != defaults.get(name, MISSING)}
    settings = {name: value for name, value in settings.items() if name not in ("output_dir", "resume_from_checkpoint")}
    last_values = {name: value for entry in history for name, value in entry.items()}
    results = {name: f"{value:.6g}" if isinstance(value, float) else value for name, value in last_values.items()}
    title = method + (f" of {_code_span(base)}" if base else "")
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_code_span(options.model_name)}: {title}" if options.model_name else f"# {title}",
        f"{_SIGNATURE}.",
        *(_adapter_sections(adapter, base) if adapter else ()),
        "## Data",
        "\n".join(f"- {_code_span(line)}" for line in data.values()),
        "## Results",
        "The last value of each metric; `metrics.jsonl` in the run's folder has them all.",
        _table("Metric", results),
        "## Settings",
        "All others have their defaults.",
        _table("Setting", settings),
        "## Versions",
        _table("Package", {name: import_module(name).__version__ for name in _PACKAGES}),
    ]
    io.write_text(folder / "README.md", "\n\n".join(sections) + "\n")


def has_own_readme(folder: Path) -> bool:
    """Return whether the folder has a README that someone wrote, as opposed to a generated card."""
    path = folder / "README.md"
    return path.exists() and _SIGNATURE.encode() not in path.read_bytes()


def _adapter_sections(adapter: AdapterSummary, base: str) -> list[str]:
    options = "".join(f", {name}={value!r}" for name, value in adapter.load_options.items())
    lines = [
        "from peft import PeftModel",
        f"from transformers import {adapter.auto_class}, AutoTokenizer{', GenerationConfig' * adapter.generates}",
        "",
        'adapter = "."  # this folder, or its name on the Hub',
        "tokenizer = AutoTokenizer.from_pretrained(adapter)",
        f"base = {adapter.auto_class}.from_pretrained({base or 'the base model'!a}{options})",
        *[f"base.resize_token_embeddings({adapter.resized_to})"] * (adapter.resized_to is not None),
        *["base.generation_config = GenerationConfig.from_pretrained(adapter)"] * adapter.generates,
        "model = PeftModel.from_pretrained(base, adapter)",
    ]
    # `ascii` keeps the base's name on its line, where it cannot end the block.
    return ["## Adapter", _table("Setting", adapter.settings), "\n".join(["```python", *lines, "```"])]


def _table(heading: str, values: Mapping[str, object]) -> str:
    rows = ((_code_span(name), _code_span(str(value))) for name, value in values.items())
    lines = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n".join([f"| {heading} | Value |", "| --- | --- |", *lines])


def _code_span(text: str) -> str:
    """Inside a code span, a user's text cannot become Markdown or HTML."""
    text = escape_control_chars(text).replace("\n", "\\n").encode("utf-8", "backslashreplace").decode()
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
