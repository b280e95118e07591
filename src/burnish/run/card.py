"""The model card: settings, data, results and versions."""

import re
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from burnish.config.settings import Settings
from burnish.core.console import visible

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
    text = visible(text).replace("\n", "\\n").encode("utf-8", "backslashreplace").decode()
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
