"""One run as a page, or several side by side. It only reads, so the runs may still be training."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from burnish.tools import html as charts
from burnish.tools.html import check_page, write_page
from burnish.utils.errors import InputError

_FORMAT = 1  # of a run's folder, and of an SAE's profile
_TITLES = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "reward": "Reward",
    "eval_reward": "Evaluation reward",
    "rewards/margins": "Reward margin",
    "rewards/accuracies": "Pairs ranked rightly",
    "accuracy": "Pairs ranked rightly",
    "explained_variance": "Explained variance",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
    "tokens_per_second": "Tokens a second",
    "memory_gb": "Memory, GB",
}
_UNDRAWN = re.compile(r"step|epoch|train_.*|(eval_(.*_)?)?(num_tokens|runtime|(samples|steps)_per_second)")
_MAIN = re.compile(r"kl|eval_[^/]*_loss|rewards/.*/mean")
_MOST_OTHERS = 60
_SAMPLED_STEPS, _SAMPLES, _PROMPT_END = 6, 2, 300


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    method: str
    settings: dict[str, Any]
    lines: list[dict[str, Any]]

    def series(self, metric: str) -> charts.Series:
        found = [line for line in self.lines if _is_number(line.get(metric))]
        return [line["step"] for line in found], [line[metric] for line in found]

    @property
    def last(self) -> dict[str, Any]:
        return {name: value for line in self.lines for name, value in line.items() if _is_number(value)}


def report(*runs: str | PathLike[str], output: str | PathLike[str] | None = None) -> Path:
    """Write the page, by default as `report.html` in the only run's folder or else here, and return its path."""
    if not runs:
        raise InputError("Name the output_dir of one run, or of several.")
    path = Path(output or (Path(runs[0], "report.html") if len(runs) == 1 else "report.html"))
    names = [Path(each).resolve().name for each in runs]
    opened = [
        _open(Path(each), name if names.count(name) == 1 else str(each)) for each, name in zip(runs, names, strict=True)
    ]
    check_page(path, "report")
    metrics = sorted({name for run in opened for name in run.last if not _UNDRAWN.fullmatch(name)})
    main = [name for name in _TITLES if name in metrics]
    main += [name for name in metrics if name not in main and _MAIN.fullmatch(name)]
    others = sorted((name for name in metrics if name not in main), key=lambda name: name.startswith("eval_"))

    def drawn(names: Sequence[str]) -> list[tuple[str, str]]:
        return [(_TITLES.get(name, name), charts.lines([run.series(name) for run in opened], "step")) for name in names]

    keys = dict.fromkeys(key for run in opened for key in run.settings if key != "output_dir")
    saes = [(index, each) for index, run in enumerate(opened) for each in _saes(run)]
    scored = [[each for index, each in saes if index == run] for run in range(len(opened))]
    points = [([each["l0"] for each in own], [each["explained"] for each in own]) for own in scored]
    write_page(
        path,
        "report",
        runs=opened,
        colours=charts.COLOURS,
        main=drawn(main),
        others=drawn(others[:_MOST_OTHERS]),
        undrawn=others[_MOST_OTHERS:],
        differing=[key for key in keys if len({json.dumps(run.settings.get(key)) for run in opened}) > 1],
        samples=[(run, list(_samples(run))) for run in opened if "num_completions_to_print" in run.settings],
        saes=[each for _, each in saes],
        sweep=charts.points(points, "active latents a token (L0)", "explained variance") if saes else None,
    )
    return path


def _open(folder: Path, name: str) -> Run:
    try:
        record = json.loads((folder / "run.json").read_bytes())
        if record["format"] > _FORMAT:
            raise InputError(
                f"{folder} has format {record['format']}, but this burnish reads up to {_FORMAT}. Upgrade it."
            )
        lines = [line for line in _objects(folder / "metrics.jsonl") if _is_number(line.get("step"))]
        return Run(name, folder, str(record["method"]), dict(record["settings"]), lines)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{folder} is not the output_dir of a run: it has no run.json that can be read.") from None


def _objects(path: Path) -> Iterator[dict[str, Any]]:
    """The last line may be half written."""
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict):
                yield value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _samples(run: Run) -> Iterator[dict[str, Any]]:
    """At evenly spread steps, the best and the worst."""
    files = sorted(run.folder.glob("completions/step-*.jsonl"))
    for file in dict.fromkeys(
        files[round(n * (len(files) - 1) / (_SAMPLED_STEPS - 1))] for n in range(_SAMPLED_STEPS) if files
    ):
        records: list[dict[str, Any]] = list(_objects(file))
        scored = sorted((each for each in records if _is_number(each.get("reward"))), key=lambda each: -each["reward"])
        records = scored or [each | {"reward": None} for each in records]
        for each in records[:: max(len(records) - 1, 1)][:_SAMPLES]:
            prompt = each.get("prompt")
            asked = (
                prompt[-1].get("content")
                if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict)
                else prompt
            )
            words = "".join(part.get("text", "[image]") for part in asked) if isinstance(asked, list) else str(asked)
            yield {
                "step": each.get("step"),
                "prompt": words[-_PROMPT_END:],
                "completion": each.get("completion"),
                "reward": each["reward"],
            }


def _saes(run: Run) -> Iterator[dict[str, Any]]:
    """Those that have been evaluated. A profile is written when training ends."""
    last = run.last
    for own in (key.removesuffix("mse_loss") for key in last if re.fullmatch("(.+/)?mse_loss", key)):
        name, pattern = own.removesuffix("/"), f"eval_(.+_)?{re.escape(own)}l0"  # of the first evaluation set
        if (prefix := next((key.removesuffix("l0") for key in last if re.fullmatch(pattern, key)), None)) is None:
            continue
        found = {
            "name": f"{run.name} {name}".strip(),
            "l0": last[f"{prefix}l0"],
            "explained": last.get(f"{prefix}explained_variance", 0),
        }
        try:
            profile = json.loads((run.folder / "latents" / f"{name or 'sae'}.json").read_bytes())
            if profile["format"] > _FORMAT:
                raise ValueError
            densities = [math.log10(each / profile["tokens"]) for each in profile["firings"] if each]
        except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
            yield found | {"profile": None}
            continue
        chart = charts.histogram(densities, "log10 of the share of tokens on which it fires", "latents")
        yield found | {"profile": profile, "density": chart, "dead": len(profile["firings"]) - len(densities)}
