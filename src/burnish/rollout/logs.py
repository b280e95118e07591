"""What a run logs of its completions: metrics, the files in `completions/`, and samples in the terminal."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from burnish.data.messages import without_images
from burnish.rollout.groups import CompletionGroup, reward_std
from burnish.utils import io, show

_DEFAULT_COMPLETIONS_TO_PRINT = 4
_PROMPT_CHARS_TO_PRINT = 300


def completion_metrics(groups: Sequence[CompletionGroup]) -> dict[str, float]:
    completions = [completion for group in groups for completion in group.completions]
    entropies = np.concatenate([completion.entropies for completion in completions])
    metrics = {"entropy": float(entropies.mean())} if len(entropies) and not np.isnan(entropies).any() else {}
    terminated = [completion for completion in completions if not completion.is_truncated]
    metrics["completions/clipped_ratio"] = (len(completions) - len(terminated)) / len(completions)
    for name, subset in (("length", completions), ("terminated_length", terminated)):
        lengths = np.array([len(completion.ids) for completion in subset] or [0])
        metrics |= {f"completions/{stat}_{name}": float(getattr(lengths, stat)()) for stat in ("mean", "min", "max")}
    return metrics


def reward_metrics(groups: Sequence[CompletionGroup], names: Sequence[str]) -> dict[str, float]:
    series = {("reward", "reward_std"): np.concatenate([group.rewards for group in groups])}
    for name, scores in zip(names, np.concatenate([group.scores for group in groups]).T, strict=True):
        series[f"rewards/{name}/mean", f"rewards/{name}/std"] = scores
    metrics = {"frac_reward_zero_std": sum(group.is_tied for group in groups) / len(groups)}
    for (mean_key, std_key), values in series.items():
        if not np.isnan(values).all():  # A function that scored no completion has no metrics.
            metrics |= {mean_key: float(np.nanmean(values)), std_key: reward_std(values[None]).item()}
    return metrics


def write_completions(output_dir: Path, name: str, records: Sequence[dict]) -> None:
    """Write a file of the run's folder `completions`."""
    lines = (json.dumps(record, default=str) + "\n" for record in records)
    io.write_text(output_dir / "completions" / f"{name}.jsonl", "".join(lines))


def print_completions(records: Sequence[dict], limit: int | None = None) -> None:
    """Print the first records with their prompts."""
    records = records[: _DEFAULT_COMPLETIONS_TO_PRINT if limit is None else limit]
    for index, record in enumerate(records):
        prompt = record["prompt"]
        if index == 0 or prompt != records[index - 1]["prompt"]:
            text = prompt if isinstance(prompt, str) else without_images(prompt)[-1]["content"]  # type: ignore[index]
            show(f"  prompt: {text[-_PROMPT_CHARS_TO_PRINT:]!r}", sys.stderr)
        label = "sample" if record.get("reward") is None else f"reward {record['reward']:.3g}"
        show(f"    {label}: {record['completion']!r}", sys.stderr)
