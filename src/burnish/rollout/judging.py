"""Calling reward functions and reward models, and checking what they answer."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean
from threading import Thread
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.core.errors import BurnishError, InputError, RunError
from burnish.core.pictures import Picture
from burnish.data.prompts import Prompt
from burnish.data.text import Text
from burnish.parallel.world import everyone
from burnish.rollout.sampling import Sample

RewardFunction = Callable[..., Any]
_RESERVED = ("prompt", "completion", "completion_ids")


@dataclass
class Group:
    """One prompt's samples."""

    prompt: Prompt
    samples: list[Sample]
    texts: list[str]
    scores: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 0)))  # [samples, functions]
    rewards: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))  # NaN where no function scored
    extras: dict[str, list[Any]] = field(default_factory=dict)  # what functions gave to `log_extra`

    @property
    def is_tied(self) -> bool:
        return len(set(self.rewards[~np.isnan(self.rewards)])) < 2

    @property
    def completions(self) -> list[Text]:
        is_chat = not isinstance(self.prompt.text, str)
        return [[{"role": "assistant", "content": text}] if is_chat else text for text in self.texts]


class Judges:
    def __init__(self, functions: Sequence[RewardFunction], weights: Sequence[float] | None, state: Any) -> None:
        if not functions:
            raise InputError("This method needs reward_funcs: a function, a reward model, or a list of them.")
        if weights is not None and len(weights) != len(functions):
            raise InputError(f"reward_weights has {len(weights)} values for {len(functions)} reward functions.")
        self.functions, self._state = functions, state
        self._weights = np.array([1.0] * len(functions) if weights is None else weights)
        names = [_name_of(each) for each in functions]
        self.names = [f"{name}_{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]

    def score(self, groups: list[Group], columns: Sequence[str]) -> dict[str, float]:
        """Fill in the groups' rewards, and return what the functions gave to `log_metric`."""
        own = groups[everyone().share(len(groups))]  # whole groups, in case a function compares their samples
        logged = self._score(own, columns) if own else {}
        by_rank = everyone().objects(([(each.scores, each.extras) for each in own], logged))
        for group, (scores, extras) in zip(groups, (each for found, _ in by_rank for each in found), strict=True):
            group.scores, group.extras = scores, extras
            group.rewards = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self._weights, axis=1))
        names = dict.fromkeys(name for _, each in by_rank for name in each)
        return {name: fmean(value for _, each in by_rank for value in each.get(name, ())) for name in names}

    def _score(self, groups: list[Group], columns: Sequence[str]) -> dict[str, list[float]]:
        metrics: dict[str, list[float]] = {}

        def log_extra(column: str, values: Sequence[Any]) -> None:
            remaining = iter(values)
            for group in groups:
                group.extras[column] = [next(remaining, None) for _ in group.samples]

        loggers = {
            "log_metric": lambda name, value: metrics.setdefault(name, []).append(float(value)),
            "log_extra": log_extra,
        }
        # All are started before any is awaited, so that async functions overlap.
        started = [self._start(each, groups, columns, loggers) for each in self.functions]
        found = []
        for function, name, result in zip(self.functions, self.names, started, strict=True):
            try:
                values = result()
            except BurnishError:
                raise
            except Exception as error:
                place = self._culprit(function, groups, columns)
                raise RunError(f"The reward function {name} raised {error!r} on {place}.") from error
            found.append(_checked(values, name, groups))
        ends = np.cumsum([len(group.samples) for group in groups])[:-1]
        for group, scores in zip(groups, np.split(np.stack(found, axis=1), ends), strict=True):
            group.scores = scores
        return metrics

    def _start(
        self, function: RewardFunction, groups: list[Group], columns: Sequence[str], loggers: dict[str, Any]
    ) -> Callable[[], Any]:
        """Call a function with copies that it may change, and return what gives its answer or raises its error."""
        prompts = [group.prompt for group in groups for _ in group.samples]
        names = [name for name in columns if name not in _RESERVED]
        arguments = {name: [each for group in groups for each in _copies(group, name)] for name in names}
        arguments |= {
            "prompts": [deepcopy(each.text) for each in prompts],
            "completions": [each for group in groups for each in group.completions],
            "completion_ids": [sample.ids.tolist() for group in groups for sample in group.samples],
        }

        def call() -> Any:
            answer = function(**arguments | loggers | {"trainer_state": self._state})
            return _in_background(answer).result() if inspect.isawaitable(answer) else answer

        async def call_async() -> Any:
            return await function(**arguments | loggers | {"trainer_state": self._state})

        return _in_background(call_async()).result if inspect.iscoroutinefunction(function) else call

    def _culprit(self, function: RewardFunction, groups: list[Group], columns: Sequence[str]) -> str:
        """The first row on which a function fails by itself."""
        silent = dict.fromkeys(("log_metric", "log_extra"), lambda *args, **kwargs: None)
        for group in groups if len(groups) > 1 else ():
            try:
                self._start(function, [group], columns, silent)()
            except Exception:
                return group.prompt.row.place
        return _places(groups)


def _copies(group: Group, column: str) -> list[Any]:
    """One for each sample. An image is decoded once for all."""
    value = group.prompt.row.get(column)
    if isinstance(value, Picture):
        return [value.open()] * len(group.samples)
    if column == "images" and group.prompt.row.pictures and value:
        return [[each.open() for each in value]] * len(group.samples)
    return [deepcopy(value) for _ in group.samples]


def _checked(values: Any, name: str, groups: list[Group]) -> NDArray[np.float64]:
    owners = [group for group in groups for _ in group.samples]
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(owners):
        answer = f"{len(values)} rewards" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise RunError(
            f"The reward function {name} returned {answer} for the {len(owners)} samples of {_places(groups)}. "
            "It must return a list with one for each."
        )
    scores = []
    for value, group in zip(values, owners, strict=True):
        try:
            score = math.nan if value is None else math.inf if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError):
            score = math.inf
        if abs(score) > float(np.finfo(np.float32).max):
            raise RunError(
                f"The reward function {name} returned {value!r:.80} for a sample of {group.prompt.row.place}. "
                "A reward is a finite number, or None to abstain."
            )
        scores.append(score)
    return np.array(scores)


def _places(groups: list[Group]) -> str:
    places = [group.prompt.row.place for group in groups]
    return "; ".join(places[:3]) + (f" and {len(places) - 3} more" if len(places) > 3 else "")


def _name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for good: clients bind to theirs, and a notebook's own is already running."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="burnish-rewards", daemon=True).start()
    return loop


def _in_background(awaitable: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop())
