"""What a person learns about a round's samples: metrics, the samples themselves, and a warning if all tie."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from burnish.config.online import SamplingConfig
from burnish.data.tokenization import without_images
from burnish.rollout.advantages import reward_std
from burnish.rollout.rewards import CompletionGroup
from burnish.utils.logging import get_logger, plural, show

logger = get_logger(__name__)
_SHOWN_SAMPLES = 4
_SHOWN_PROMPT = 300  # characters, from its end
_TIED_ROUNDS_TO_WARN = 5


def sample_metrics(groups: Sequence[CompletionGroup]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.completions]
    entropy = float(np.concatenate([each.entropies for each in samples]).mean())
    metrics = {} if math.isnan(entropy) else {"entropy": entropy}
    metrics["completions/clipped_ratio"] = sum(each.is_truncated for each in samples) / len(samples)
    for kind, among in (
        ("length", samples),
        ("terminated_length", [each for each in samples if not each.is_truncated]),
    ):
        lengths = np.array([len(each.ids) for each in among] or [0])
        metrics |= {f"completions/{how}_{kind}": float(getattr(lengths, how)()) for how in ("mean", "min", "max")}
    return metrics


def reward_metrics(groups: Sequence[CompletionGroup], names: Sequence[str]) -> dict[str, float]:
    """A function that scored no sample has no metrics."""
    scores = np.concatenate([group.scores for group in groups])
    columns = [("reward", "reward_std", np.concatenate([group.rewards for group in groups]))]
    columns += [
        (f"rewards/{name}/mean", f"rewards/{name}/std", each) for name, each in zip(names, scores.T, strict=True)
    ]
    metrics = {"frac_reward_zero_std": sum(group.is_tied for group in groups) / len(groups)}
    for mean, std, values in columns:
        if not np.isnan(values).all():
            metrics |= {mean: float(np.nanmean(values)), std: reward_std(values[None]).item()}
    return metrics


class CompletionLogger:
    """`log_completions`: a file a round, so that a resumed run writes over what it repeats."""

    def __init__(self, args: SamplingConfig, state: Any, names: Sequence[str]) -> None:
        self._args, self._state, self._names = args, state, names

    def write(self, groups: Sequence[CompletionGroup], steps: int) -> None:
        """`steps` is the number that the round gives."""
        args, state = self._args, self._state
        path = Path(args.output_dir, "completions", f"step-{state.global_step + 1:06}.jsonl")
        records = [self._record(group, index) for group in groups for index in range(len(group.completions))]
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(each, default=str) + "\n" for each in records), encoding="utf-8")
        last = state.global_step + steps
        if last // state.logging_steps > state.global_step // state.logging_steps or last >= state.max_steps:
            self._show(records[:: len(groups[0].completions) if args.log_unique_prompts else 1])

    def _record(self, group: CompletionGroup, index: int) -> dict[str, Any]:
        record = {"step": self._state.global_step + 1, "prompt": group.prompt.text, "completion": group.texts[index]}
        if self._names:
            values = zip(["reward", *self._names], [group.rewards[index], *group.scores[index]], strict=True)
            record |= {name: None if math.isnan(value) else float(value) for name, value in values}
        return {name: values[index] for name, values in group.extras.items()} | record

    def _show(self, records: list[dict[str, Any]]) -> None:
        count, previous = self._args.num_completions_to_print, None
        for record in records[: _SHOWN_SAMPLES if count is None else count]:
            if (prompt := record["prompt"]) != previous:
                text = prompt if isinstance(prompt, str) else without_images(prompt)[-1]["content"]  # type: ignore[index]
                show(f"  prompt: {text[-_SHOWN_PROMPT:]!r}", sys.stderr)
            reward = "sample" if record.get("reward") is None else f"reward {record['reward']:.3g}"
            show(f"    {reward}: {record['completion']!r}", sys.stderr)
            previous = prompt


class TieMonitor:
    """Says so when round after round has no group from which to learn."""

    def __init__(self, state: Any) -> None:
        self._state, self._rounds, self._streak = state, 0, 0

    def note(self, groups: Sequence[CompletionGroup], steps: int, masks_truncated: bool) -> None:
        is_masked = masks_truncated and all(each.is_truncated for group in groups for each in group.completions)
        self._rounds += 1
        self._streak = self._streak + 1 if is_masked or all(group.is_tied for group in groups) else 0
        is_last = self._state.global_step + steps >= self._state.max_steps
        if self._streak == _TIED_ROUNDS_TO_WARN or (is_last and self._rounds == self._streak < _TIED_ROUNDS_TO_WARN):
            cause = "every sample was truncated and masked" if is_masked else "the rewards in every group tied"
            logger.info(
                f"The run is learning nothing: in {plural(self._streak, 'round')} in a row, {cause}. {_why(groups)}"
            )


def _why(groups: Sequence[CompletionGroup]) -> str:
    rewards = np.concatenate([group.rewards for group in groups])
    if np.isnan(rewards).all():
        return "Every reward function returned None; check the columns that they read."
    if all(len(set(group.texts)) == 1 for group in groups):
        return "A prompt's samples are all the same; raise temperature, top_k or top_p."
    values = set(rewards[~np.isnan(rewards)])
    seen = f"Every reward is {values.pop():g}. " if len(values) == 1 else ""
    if all(sample.is_truncated for group in groups for sample in group.completions):
        return f"{seen}No sample ends within max_completion_length; raise it, or use a finer reward."
    return f"{seen}The rewards do not tell these samples apart; use a finer reward, or log_completions to see them."
