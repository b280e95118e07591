"""From the models' records to eval.json and its table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from burnish.config.inference import EvalConfig
from burnish.tools.evaluation.scoring import Record
from burnish.tools.evaluation.statistics import (
    MIN_CHANGED_ROWS,
    Estimate,
    Observations,
    change,
    difference,
    estimate,
    pass_at_k,
)

FORMAT = 1
COLUMNS = ("Metric", "Model", "Mean", "95% interval", "Difference", "95% interval", "Verdict")


class Metric(NamedTuple):
    """One line of the table of results, and how a row's value for it is found."""

    path: tuple[str, ...]  # where it stands in a model's entry of eval.json
    of_row: Callable[[Record], float | None]

    @property
    def is_loss(self) -> bool:
        """Whether this is the loss, the only metric for which less is better."""
        return self.path == ("loss",)

    def observations(self, records: Sequence[Record]) -> Observations:
        """Return each row's sum and count. The loss is a mean over tokens, as in training, and all else over rows."""
        observations = {}
        for record in records:
            if (value := self.of_row(record)) is not None:
                weight = record["loss_tokens"] if self.is_loss else 1
                observations[record["row"]] = value * weight, weight
        return observations


def list_metrics(args: EvalConfig, reward_names: Sequence[str]) -> list[Metric]:
    """Return the metrics of an evaluation with these settings and reward functions."""
    metrics = [
        Metric(("loss",), lambda record: record.get("loss")),
        Metric(("preference_accuracy",), lambda record: float(record["margin"] > 0) if "margin" in record else None),
    ]
    for name in reward_names:
        metrics.append(Metric(("rewards", name), partial(_mean_reward, name)))
        for k in args.k_values:
            metrics.append(
                Metric(("rewards", name, "pass_at_k", str(k)), partial(_passes, name, k, args.pass_threshold))
            )
    if len(reward_names) > 1 or args.reward_weights:
        metrics.append(Metric(("reward",), partial(_mean_reward, None)))
    return metrics


def summarize_model(
    records: Sequence[Record], first: Sequence[Record] | None, metrics: Sequence[Metric], has_same_tokens: bool
) -> dict[str, Any]:
    """Return a model's entry of eval.json. `first` are the records of the model that it is compared with."""
    entry: dict[str, Any] = {"loss": None, "preference_accuracy": None, "rewards": {}}
    for metric in metrics:
        if observations := metric.observations(records):
            result = estimate(observations)
            if metric.is_loss and result["interval"]:
                result["interval"][0] = max(result["interval"][0], min(result["mean"], 0.0))
            if first is not None and (has_same_tokens or not metric.is_loss):
                result["difference"] = difference(metric.observations(first), observations, not metric.is_loss)
            parent = entry
            for key in metric.path[:-1]:
                parent = parent.setdefault(key, {})
            parent[metric.path[-1]] = result
        elif len(metric.path) == 2:  # The function has abstained from every answer.
            entry["rewards"][metric.path[1]] = {"mean": None, "interval": None, "rows": 0}
    pairs = [(old, new) for old, new in zip(first or (), records, strict=False) if "margin" in new and "loss" in new]
    if pairs and all("loss" in old for old, _ in pairs):  # Neither is a reward model.
        gains = {new["row"]: change(old["margin"], new["margin"]) for old, new in pairs}
        widened = {row: (float(gain > 0) if gain else 0.5, 1.0) for row, gain in gains.items()}  # A tie is chance.
        entry["implicit_reward_accuracy"] = estimate(widened)
    if answers := [answer for record in records for answer in record.get("answers", ())]:
        lengths, truncated = ([answer[key] for answer in answers] for key in ("tokens", "truncated"))
        entry["answers"] = {"count": len(answers), "mean_length": fmean(lengths), "truncated": sum(truncated)}
    return entry


def table_rows(models: Sequence[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    """Return the cells under `COLUMNS`, with the models of one metric together."""
    by_metric: dict[str, list[tuple[str, ...]]] = {}
    for model in models:
        for title, result in _titled_results(model):
            paired = result.get("difference")
            cells = (*_cells(paired, "+"), paired["verdict"]) if paired else ("", "", "")
            by_metric.setdefault(title, []).append((model["name"], *_cells(result, ""), *cells))
    return [("" if index else title, *row) for title, rows in by_metric.items() for index, row in enumerate(rows)]


def format_table(models: Sequence[Mapping[str, Any]]) -> str:
    """Return the models' results as aligned text, or "" if they have none."""
    rows = [row[: len(COLUMNS) if len(models) > 1 else 4] for row in (COLUMNS, *table_rows(models))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if any(row[-1] == "unclear" for row in rows):
        lines += ["", f"A verdict needs an interval that excludes 0, and {MIN_CHANGED_ROWS} rows that have changed."]
    return "\n".join(lines) if rows[1:] else ""


def _titled_results(model: Mapping[str, Any]) -> Iterator[tuple[str, Estimate]]:
    for name in ("loss", "preference_accuracy", "implicit_reward_accuracy"):
        if model.get(name):
            yield name.replace("_", " "), model[name]
    for name, result in model["rewards"].items():
        yield f"rewards/{name}", result
        yield from ((f"rewards/{name} pass@{k}", passes) for k, passes in result.get("pass_at_k", {}).items())
    if "reward" in model:
        yield "reward", model["reward"]


def _cells(result: Estimate, sign: str) -> tuple[str, str]:
    mean, interval = result["mean"], result["interval"]
    return (
        "none" if mean is None else f"{mean:{sign}.4f}",
        f"{interval[0]:{sign}.4f} to {interval[1]:{sign}.4f}" if interval else "",
    )


def _rewards(name: str | None, record: Record) -> list[float | None]:
    """Without a `name`, they are the weighted sums."""
    return [answer["reward"] if name is None else answer["rewards"][name] for answer in record.get("answers", ())]


def _mean_reward(name: str | None, record: Record) -> float | None:
    scored = [reward for reward in _rewards(name, record) if reward is not None]
    return fmean(scored) if scored else None


def _passes(name: str, k: int, threshold: float, record: Record) -> float | None:
    """An answer from which the function abstains has not passed, unless it abstains from the whole row."""
    rewards = _rewards(name, record)
    passed = sum(reward is not None and reward >= threshold for reward in rewards)
    return None if _mean_reward(name, record) is None else pass_at_k(len(rewards), passed, k)
