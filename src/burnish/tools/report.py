"""`burnish.report`, which draws one run, or several side by side. It only reads, so the runs may still be training."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from burnish.config.settings import user_path
from burnish.tools.charts import COLORS, Series, histogram, line_chart, scatter_chart
from burnish.tools.html import check_page, write_page
from burnish.utils import InputError, logger, plural
from burnish.utils.text import check_format, open_text_file, read_json_file

_FORMAT = 1  # The newest format of run.json and of an SAE's latent profile.
_MAX_RECORD_MEGABYTES, _MAX_PROFILE_MEGABYTES = 10, 500
_TITLES = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "reward": "Reward",
    "eval_reward": "Evaluation reward",
    "tools/call_frequency": "Tool calls an episode",
    "tools/failure_frequency": "Share of tool calls that fail",
    "rewards/margins": "Reward margin",
    "rewards/accuracies": "Pairs ranked correctly",
    "accuracy": "Pairs ranked correctly",
    "explained_variance": "Explained variance",
    "eval_explained_variance": "Held-out explained variance",
    "eval_ce_loss_score": "Recovered loss",
    "dead_latents": "Dead latents",
    "eval_dead_latents": "Dead latents on held-out tokens",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
    "tokens_per_second": "Tokens a second",
    "memory_gb": "Memory, GB",
}
_SAE_METRICS = {
    "explained_variance": "explained variance",
    "ce_loss_score": "recovered loss",
    "dead_latents": "dead latents",
}
_HIDDEN_METRICS = re.compile(
    r"step|epoch|total_flos|train_.*|(eval_(.*_)?)?(num_tokens|runtime|(samples|steps)_per_second)"
)
_MAIN_METRICS = re.compile(r"kl|eval_[^/]*_loss|rewards/.*/mean|watch/.*|.*(ce_loss_score|dead_latents)")
_MAX_OTHER_CHARTS, _NUM_SAMPLED_STEPS, _PROMPT_CHARS = 60, 6, 300


@dataclass(frozen=True)
class Run:
    """The settings and the logged metrics of one run."""

    name: str
    folder: Path
    method: str
    settings: dict[str, object]
    logs: list[dict[str, float]]  # The numbers in every line of metrics.jsonl.

    def series(self, metric: str) -> Series:
        """Return the steps at which a metric was logged, and its values."""
        logs = [log for log in self.logs if metric in log]
        return [log["step"] for log in logs], [log[metric] for log in logs]

    @property
    def last(self) -> dict[str, float]:
        """The last value of every metric."""
        return {name: value for log in self.logs for name, value in log.items()}


def report(*runs: str | PathLike[str], output: str | PathLike[str] | None = None) -> Path:
    """Draw the metrics, samples and settings of one run, or of several side by side, as an HTML page.

    Each of `runs` is a run's `output_dir`. Return the page's path, which is `output`. That defaults to report.html in
    the run's folder, or in the working directory for several runs.
    """
    if not runs:
        raise InputError("Name the output_dir of one run, or of several.")
    runs = tuple(user_path(folder, "A run's folder") for folder in runs)
    default = Path(runs[0] if len(runs) == 1 else ".", "report.html")
    path = Path(user_path(output, "output")) if output else default
    names = [Path(folder).resolve().name for folder in runs]
    names = [name if names.count(name) == 1 else str(folder) for folder, name in zip(runs, names, strict=True)]
    loaded = list(map(_load_run, map(Path, runs), names))
    check_page(path, "report")
    metrics = sorted({name for run in loaded for name in run.last if not _HIDDEN_METRICS.fullmatch(name)})
    main = [name for name in _TITLES if name in metrics]
    main += [name for name in metrics if name not in main and _MAIN_METRICS.fullmatch(name)]
    others = sorted((name for name in metrics if name not in main), key=lambda name: name.startswith("eval_"))

    def draw(names: Sequence[str]) -> list[tuple[str, str]]:
        return [(_TITLES.get(name, name), line_chart([run.series(name) for run in loaded], "step")) for name in names]

    keys = dict.fromkeys(key for run in loaded for key in run.settings if key != "output_dir")
    saes_by_run = [list(_evaluated_saes(run)) for run in loaded]
    write_page(
        path,
        "report",
        runs=loaded,
        colors=COLORS,
        main=draw(main),
        others=draw(others[:_MAX_OTHER_CHARTS]),
        undrawn=others[_MAX_OTHER_CHARTS:],
        differing=[key for key in keys if len({json.dumps(run.settings.get(key)) for run in loaded}) > 1],
        samples=[(run, list(_completions(run))) for run in loaded if "num_completions_to_print" in run.settings],
        saes=[sae for saes in saes_by_run for sae in saes],
        sweeps=dict(_sweep_charts(saes_by_run)),
    )
    return path


def _load_run(folder: Path, name: str) -> Run:
    if not os.path.isfile(path := folder / "run.json"):  # noqa: PTH113 (unlike Path's, it never raises)
        raise InputError(f"{folder} is not the output_dir of a run: it has no run.json.")
    record = read_json_file(path, _MAX_RECORD_MEGABYTES)
    check_format(record.get("format"), _FORMAT, path)
    if "method" not in record or not isinstance(record.get("settings"), dict):
        raise InputError(f"{path} is not the record of a run: it lacks the method or the settings.")
    method, settings = str(record["method"]), record["settings"]
    lines = _read_jsonl(folder / "metrics.jsonl")
    logs = [{key: value for key, value in line.items() if _is_number(value)} for line in lines]
    if logs and not any("step" in log for log in logs):
        logger.warning(f"{folder / 'metrics.jsonl'}: no line has a number under 'step', so nothing is drawn of it.")
    return Run(name, folder, method, settings, [log for log in logs if "step" in log])


def _read_jsonl(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    unread = []
    with open_text_file(path) as text:
        for number, line in enumerate(text, start=1):
            value = None
            with suppress(ValueError, RecursionError):
                value = json.loads(line.removeprefix("\ufeff"))
            if isinstance(value, dict):
                yield value
            elif line.strip() and line.endswith("\n"):  # The last line may be half written.
                unread.append(number)
    if unread:
        logger.warning(f"{path}, line {unread[0]}: it is not a JSON object. {plural(len(unread), 'line')} left out.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _completions(run: Run) -> Iterator[dict[str, object]]:
    """Yield the best and the worst completion at evenly spaced steps."""
    files = sorted(run.folder.glob("completions/step-*.jsonl"))
    indices = {round(n * (len(files) - 1) / (_NUM_SAMPLED_STEPS - 1)) for n in range(_NUM_SAMPLED_STEPS) if files}
    for index in sorted(indices):
        records = list(_read_jsonl(files[index]))
        ranked = sorted((row for row in records if _is_number(row.get("reward"))), key=lambda row: -row["reward"])
        records = ranked or [record | {"reward": None} for record in records]
        for record in records[:1] + records[1:][-1:]:
            prompt, messages = record.get("prompt"), record.get("messages")
            turns = (
                list(map(_turn, prompt + messages)) if isinstance(prompt, list) and isinstance(messages, list) else []
            )
            if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict):
                prompt = prompt[-1].get("content")
            sample = {key: record.get(key) for key in ("step", "completion", "reward")}
            yield sample | {"prompt": _text(prompt)[-_PROMPT_CHARS:], "turns": turns}


def _text(content: object) -> str:
    """A list is a message's parts, or else whatever a tool has returned."""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        return "".join(str(part.get("text", "[image]")) for part in content)
    return "" if content is None else str(content)


def _turn(message: object) -> dict[str, object]:
    fields: dict[str, Any] = message if isinstance(message, dict) else {"content": message}
    calls = fields["tool_calls"] if isinstance(fields.get("tool_calls"), list) else []
    functions = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    return {
        "speaker": " ".join(str(fields[key]) for key in ("role", "name") if fields.get(key)),
        "reasoning": _text(fields.get("reasoning_content") or fields.get("thinking")),
        "content": _text(fields.get("content")),
        "calls": [json.dumps(function, ensure_ascii=False) for function in functions],
    }


def _evaluated_saes(run: Run) -> Iterator[dict[str, Any]]:
    """Yield every SAE's metrics on the first evaluation set, with its latent profile once training has ended."""
    last = run.last
    for scope in (key.removesuffix("mse_loss") for key in last if re.fullmatch("(.+/)?mse_loss", key)):
        l0_key = next((key for key in last if re.fullmatch(f"eval_(.+_)?{re.escape(scope)}l0", key)), None)
        if l0_key is None:
            continue
        name = scope.removesuffix("/")
        sae: dict[str, Any] = {key: last.get(l0_key.removesuffix("l0") + key) for key in _SAE_METRICS}
        sae |= {"name": f"{run.name} {name}".strip(), "l0": last[l0_key], "profile": None}
        yield sae | _read_profile(run.folder / "latents" / f"{name or 'sae'}.json")


def _sweep_charts(saes_by_run: Sequence[Sequence[dict[str, Any]]]) -> Iterator[tuple[str, str]]:
    """Yield a chart against L0 for each metric that some SAE has."""
    for key, label in _SAE_METRICS.items():
        if any(sae[key] is not None for saes in saes_by_run for sae in saes):
            values = ([math.nan if sae[key] is None else sae[key] for sae in saes] for saes in saes_by_run)
            points = [([sae["l0"] for sae in saes], ys) for saes, ys in zip(saes_by_run, values, strict=True)]
            yield label, scatter_chart(points, "active latents per token (L0)", label)


def _read_profile(path: Path) -> dict[str, object]:
    """Return an SAE's latent profile with its histogram, or nothing if there is none that can be read."""
    try:
        profile = read_json_file(path, _MAX_PROFILE_MEGABYTES)
        check_format(profile.get("format"), _FORMAT, path)
        densities = [math.log10(count / profile["tokens"]) for count in profile["firings"] if count]
        chart = histogram(densities, "log10 of the fraction of tokens on which it fires", "latents")
    except (ValueError, KeyError, TypeError, ArithmeticError) as error:
        if os.path.exists(path):  # noqa: PTH110 (unlike Path's, it never raises)
            reason = error if isinstance(error, InputError) else f"{path} lacks the counts of tokens and firings."
            logger.warning(f"The latents are left out. {reason}")
        return {}
    return {"profile": profile, "density": chart, "dead": len(profile["firings"]) - len(densities)}
