"""The model card that is saved with a model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Self

import yaml

from burnish.config.training import TrainingConfig
from burnish.models.adapters import AdapterSummary
from burnish.training.callbacks import Logs
from burnish.utils import escape_control_chars, io

_PACKAGES = ("burnish", "torch", "transformers", "peft", "datasets")
_HUB_NAME = re.compile(r"[\w.-]{1,96}(/[\w.-]{1,96})?")
_SIGNATURE = "Trained with burnish"


class CardOptions(NamedTuple):
    """What a script adds to the card."""

    model_name: str | None = None
    dataset_name: str | None = None
    tags: tuple[str, ...] = ()

    def updated(self, model_name: str | None, dataset_name: str | None, tags: str | Iterable[str] | None) -> Self:
        """Return these options with the given names in place of the old ones, and with the tags added."""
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
    header: dict[str, object] = {"tags": tags}
    if not is_local:
        header["base_model"] = base
    dataset = options.dataset_name or ""  # The Hub refuses a card whose dataset is not one of its names.
    if _HUB_NAME.fullmatch(dataset) and not Path(dataset).exists():
        header["datasets"] = dataset
    if adapter:
        header["library_name"] = "peft"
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
    imported = f"{adapter.auto_class}, AutoTokenizer" + (", GenerationConfig" if adapter.generates else "")
    lines = [
        "from peft import PeftModel",
        f"from transformers import {imported}",
        "",
        'adapter = "."  # this folder, or its name on the Hub',
        "tokenizer = AutoTokenizer.from_pretrained(adapter)",
        f"base = {adapter.auto_class}.from_pretrained({base or 'the base model'!a}{options})",
    ]
    if adapter.resized_to is not None:
        lines.append(f"base.resize_token_embeddings({adapter.resized_to})")
    if adapter.generates:
        lines.append("base.generation_config = GenerationConfig.from_pretrained(adapter)")
    lines.append("model = PeftModel.from_pretrained(base, adapter)")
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
