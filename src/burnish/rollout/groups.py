"""A prompt's completions with their rewards, and the statistics of such groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from burnish.data.messages import Chat, Text
from burnish.data.prompts import Prompt
from burnish.data.sequence import TokenSequence
from burnish.rollout.requests import Completion

RewardArray = NDArray[np.float64]  # NaN stands for a completion that no function scored.
STD_EPSILON = 1e-4  # It is added to a standard deviation before dividing by it.


@dataclass(frozen=True)
class Episode:
    """What a completion has beside its sampled tokens when tools, an environment or `rollout_func` took part."""

    prompt: Text  # with the environment's observation
    prompt_tokens: int
    ids: NDArray[np.int32]  # the sampled tokens with the results between them, which are TRL's `completion_ids`
    sequences: tuple[TokenSequence, ...]  # Each turn is in one, and a template that rewrites turns makes several.
    messages: Chat | None = None  # if the turns were parsed
    calls: int = 0
    failures: int = 0


@dataclass
class CompletionGroup:
    """The completions of one prompt. A score or a reward is NaN where the functions returned None."""

    prompt: Prompt
    completions: list[Completion]
    texts: list[str]
    scores: RewardArray = field(default_factory=lambda: np.zeros((0, 0)))  # [completions, functions]
    rewards: RewardArray = field(default_factory=lambda: np.zeros(0))  # [completions], the weighted sum of the scores
    extras: dict[str, list[object]] = field(default_factory=dict)  # What the functions passed to `log_extra`.
    episodes: Sequence[Episode] = ()
    columns: dict[str, list[object]] = field(default_factory=dict)  # Such as `environments`, which stay on their rank.

    def sequences(self, index: int) -> Sequence[TokenSequence]:
        """Return the sequences whose trained tokens are, in their order, those of a completion."""
        if not self.episodes:
            return [self.prompt.sequence.with_completion(self.completions[index].ids)]
        return [sequence for sequence in self.episodes[index].sequences if sequence.num_loss_tokens]

    def prompt_of(self, index: int) -> Text:
        """Return a completion's prompt, to which an environment may have added its observation."""
        return self.episodes[index].prompt if self.episodes else self.prompt.text

    def completion_of(self, index: int) -> Text:
        """Return a completion as reward functions get it."""
        if self.episodes and (messages := self.episodes[index].messages) is not None:
            return messages
        text = self.texts[index]
        return text if isinstance(self.prompt.text, str) else [{"role": "assistant", "content": text}]

    def record(self, index: int) -> dict[str, object]:
        """Return a completion as logs have it, with its messages if those were parsed, and what `log_extra` got."""
        messages = self.episodes[index].messages if self.episodes else None
        record = {"prompt": self.prompt_of(index), "completion": self.texts[index]}
        extras = {name: values[index] for name, values in self.extras.items()}
        return extras | record | ({} if messages is None else {"messages": messages})

    def reward_of(self, index: int) -> float | None:
        """Return a completion's reward, or None if all functions abstained."""
        return None if math.isnan(self.rewards[index]) else float(self.rewards[index])

    def scores_of(self, index: int, names: Sequence[str]) -> dict[str, float | None]:
        """Return each function's score of a completion, by the functions' `names`."""
        scores = zip(names, self.scores[index].tolist(), strict=True)
        return {name: None if math.isnan(score) else score for name, score in scores}

    @property
    def is_tied(self) -> bool:
        """Return whether all rewards are equal, so that the group gives no learning signal."""
        return len(set(self.rewards[~np.isnan(self.rewards)])) < 2


ScoredGroups = tuple[list[CompletionGroup], dict[str, float]]  # the groups, and metrics of them


def center_rewards(rewards: RewardArray) -> RewardArray:
    """Subtract each group's mean from [groups, completions]. Equal rewards give exactly 0, as one is taken first."""
    shifted = rewards - np.take_along_axis(rewards, np.isnan(rewards).argmin(1)[:, None], axis=1)
    return shifted - np.nansum(shifted, axis=1, keepdims=True) / np.isfinite(rewards).sum(1, keepdims=True).clip(min=1)


def reward_std(rewards: RewardArray) -> RewardArray:
    """Return each group's sample standard deviation, [groups, 1]. It is 0 with fewer than two rewards."""
    degrees_of_freedom = (np.isfinite(rewards).sum(1, keepdims=True) - 1).clip(min=1)
    return np.sqrt(np.nansum(center_rewards(rewards) ** 2, axis=1, keepdims=True) / degrees_of_freedom)


def count_tokens(groups: Sequence[CompletionGroup]) -> int:
    """Count the tokens of all completions, each with its prompt, as TRL's `num_tokens` does."""
    total = 0
    for group in groups:
        for index, completion in enumerate(group.completions):
            prompt_tokens = group.episodes[index].prompt_tokens if group.episodes else len(group.prompt.ids)
            total += prompt_tokens + len(completion.ids)
    return total
