"""Checking what the user's `rollout_func` returns, and making it the first turn of each episode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from burnish.models import AnyPolicy, embedding_rows, position_limit
from burnish.rollout.episode import EpisodeState
from burnish.rollout.requests import Completion, SamplingParams
from burnish.utils import RunError

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


class BadRolloutError(RunError, ValueError):
    """`rollout_func` returned what cannot be trained on. TRL raises a `ValueError` for that."""


def take_first_turns(
    output: Any, episodes: Sequence[EpisodeState], policy: AnyPolicy, sampling: SamplingParams
) -> dict[str, list[object]]:
    """Give each episode its tokens, and return the other fields as columns for the reward functions."""
    if missing := [name for name in _REQUIRED if not isinstance(output, Mapping) or name not in output]:
        raise BadRolloutError(f"rollout_func must return a dict with the keys {', '.join(missing)}.")
    count, columns = len(episodes), dict(output)
    fields = {name: columns.pop(name, None) for name in (*_REQUIRED, "env_mask")}
    lists = {name: values for name, values in columns.items() if isinstance(values, list)}
    for name, values in (fields | lists).items():
        is_absent = values is None and name in ("logprobs", "env_mask")
        if not is_absent and (not hasattr(values, "__len__") or len(values) != count):
            problem = f"rollout_func got {count} prompts, one for each completion, so {name!r} needs {count} entries"
            raise BadRolloutError(f"{problem}.")
    for index, episode in enumerate(episodes):
        try:
            entries = {name: None if values is None else values[index] for name, values in fields.items()}
            _begin(episode, policy, sampling, entries)
        except (TypeError, ValueError, OverflowError) as error:
            raise BadRolloutError(f"rollout_func's result for {episode.prompt.row.place} is wrong: {error}.") from None
    return {name: lists.get(name) or [value] * count for name, value in columns.items()}


def _begin(episode: EpisodeState, policy: AnyPolicy, sampling: SamplingParams, entries: Mapping[str, Any]) -> None:
    given = {name: each.tolist() if hasattr(each, "tolist") else each for name, each in entries.items()}
    prompt, ids = np.array(given["prompt_ids"], np.int32), np.array(given["completion_ids"], np.int32)
    logprobs = np.array([np.nan] * len(ids) if given["logprobs"] is None else given["logprobs"], np.float32)
    mask = np.array([True] * len(ids) if given["env_mask"] is None else given["env_mask"], np.bool_)
    if prompt.ndim != 1 or ids.ndim != 1 or not len(prompt):
        raise ValueError("prompt_ids and completion_ids must be lists of token ids, and the prompt cannot be empty")
    for name, values in (("logprobs", logprobs), ("env_mask", mask)):
        if values.shape != ids.shape:
            raise ValueError(f"{name} has {values.size} values for {len(ids)} completion_ids")
    tokens, vocab_size = np.append(prompt, ids), embedding_rows(policy.model)
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise ValueError(f"its token ids must be from 0 to {vocab_size - 1}")
    if (limit := position_limit(policy.model)) and len(tokens) > limit:
        raise ValueError(f"it has {len(tokens):,} tokens, but the model has {limit:,} positions")
    images_end = max((span.stop for span in episode.prompt.images), default=0)
    if not np.array_equal(prompt[:images_end], episode.prompt.ids[:images_end]):
        raise ValueError("up to its last image, prompt_ids must be what the processor makes of the prompt")
    is_truncated = not (len(ids) and (ids[-1] == policy.tokenizer.pad_token_id or sampling.is_finished(ids.tolist())))
    episode.begin_with(prompt, Completion(ids, logprobs, np.full_like(logprobs, np.nan), is_truncated), mask)
