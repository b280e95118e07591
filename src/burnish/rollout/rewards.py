"""Calling reward functions, and checking what they return."""

import asyncio
import inspect
import math
import os
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
from transformers import TrainerState

from burnish.data.images import LazyImage
from burnish.data.prompts import Prompt
from burnish.data.rows import Row
from burnish.distributed import world_group
from burnish.distributed.failures import check_ranks
from burnish.rollout.groups import (
    CompletionGroup,
    RewardArray,
    ScoredGroups,
)
from burnish.rollout.judge import JudgeReward
from burnish.rollout.reward_models import RewardFunction, RewardModelFunction
from burnish.utils import BurnishError, InputError, RunError, logger
from burnish.utils.threads import run_coroutine

_RESERVED_COLUMNS = ("prompt", "completion", "completion_ids")


class BadRewardError(RunError, ValueError):
    """A reward function returned what is no list of rewards. TRL raises a `ValueError` for that."""


class RewardFunctions:
    """A trainer's reward functions with their weights. They are called with TRL's keyword arguments."""

    def __init__(
        self, functions: list[RewardFunction], weights: Sequence[float] | None, state: TrainerState,
        add_watch_column: Callable[[Sequence[CompletionGroup]], None] | None = None,
    ) -> None:  # fmt: skip
        """`weights` are those of the first functions. Each of the others has a weight of 1."""
        if not functions:
            raise InputError("This method needs reward_funcs: a function, a reward model, or a list of them.")
        self.functions, self._state = functions, state
        self._late_columns: set[str] | None = None
        is_asked = add_watch_column is not None and any("watch" in inspect.signature(f).parameters for f in functions)
        self._add_watch_column = add_watch_column if is_asked else None  # It costs a forward pass.
        models = (function for function in functions if isinstance(function, RewardModelFunction | JudgeReward))
        self.model_weights = [weight for model in models for weight in model.weights]
        self.weights = np.ones(len(functions))
        self.weights[: len(weights or ())] = weights or ()
        names = [_reward_name(func) for func in functions]
        self.names = [f"{name}_{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]

    def expect_late_columns(self) -> None:
        """Give a function None for a column that it needs and no row has had so far, as rows of a stream may."""
        self._late_columns = set()

    def score(self, groups: list[CompletionGroup], prompts: Sequence[Prompt], columns: Sequence[str]) -> ScoredGroups:
        """Score this rank's groups. Return those of all `prompts`, and the mean of each metric from `log_metric`."""
        if self._add_watch_column is not None:
            self._add_watch_column(groups)
        results, logged = self._score_locally(groups, columns)
        check_ranks()
        local = []
        for group, (scores, extras) in zip(groups, results, strict=True):
            rewards = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self.weights, axis=1))
            # Every rank has the prompts already, and a row's values need not be picklable.
            local.append(replace(group, prompt=None, scores=scores, rewards=rewards, extras=extras, columns={}))  # type: ignore[arg-type]
        by_rank = world_group().all_gather_object((local, logged))
        gathered = (group for rank_groups, _ in by_rank for group in rank_groups)
        scored = [replace(group, prompt=prompt) for group, prompt in zip(gathered, prompts, strict=True)]
        logged = [call for _, rank_logged in by_rank for call in rank_logged]
        return scored, {name: fmean(value for key, value in logged if key == name) for name in dict(logged)}

    def _score_locally(self, groups: list[CompletionGroup], columns: Sequence[str]) -> tuple[list, list]:
        """Return each group's (scores, extras), and the (name, value) of each call of `log_metric`."""
        if not groups:
            return [], []
        logged: list[tuple[str, float]] = []
        extras: list[dict[str, list[object]]] = [{} for _ in groups]

        def log_extra(column: str, values: Iterable[object]) -> None:
            remaining = iter(values)
            for group, group_extras in zip(groups, extras, strict=True):
                group_extras[column] = [next(remaining, None) for _ in group.completions]

        loggers = {"log_metric": lambda name, value: logged.append((name, float(value))), "log_extra": log_extra}
        # All functions are started before any is awaited, so that async ones overlap.
        pending = [self._start(function, groups, columns, **loggers) for function in self.functions]
        scores, process = [], os.getpid()
        for function, name, get_result in zip(self.functions, self.names, pending, strict=True):
            try:
                values = get_result()
            except BaseException as error:  # Code that a reward runs may call `exit()`, which would look like success.
                if isinstance(error, BurnishError | KeyboardInterrupt) or os.getpid() != process:
                    raise
                location = self._locate_failure(function, groups, columns)
                raise RunError(f"The reward function {name} raised {error!r} on {location}.") from error
            scores.append(_validate_scores(values, name, groups))
        boundaries = np.cumsum([len(group.completions) for group in groups])[:-1]
        return list(zip(np.split(np.stack(scores, axis=1), boundaries), extras, strict=True)), logged

    def _start(
        self, function: RewardFunction, groups: list[CompletionGroup], columns: Sequence[str], **loggers: object
    ) -> Callable[[], object]:
        """Return a callable that gives the function's result or raises its error. An async function starts at once."""
        names = [name for name in columns if name not in _RESERVED_COLUMNS]
        kwargs = {name: [value for group in groups for value in _column_copies(group, name)] for name in names}
        further = (name for name in groups[0].columns if name not in _RESERVED_COLUMNS)
        kwargs |= {name: [value for group in groups for value in group.columns[name]] for name in further}
        samples = [(group, index) for group in groups for index in range(len(group.completions))]
        kwargs["prompts"] = [deepcopy(group.prompt_of(index)) for group, index in samples]
        kwargs["completions"] = [deepcopy(group.completion_of(index)) for group, index in samples]
        kwargs["completion_ids"] = [
            (group.episodes or group.completions)[index].ids.tolist() for group, index in samples
        ]
        arguments = kwargs | loggers | {"trainer_state": self._state}
        call = partial(function, **arguments, **self._lacking_columns(function, arguments, len(samples)))

        def call_and_wait() -> object:
            result = call()
            return run_coroutine(lambda: result).result() if inspect.isawaitable(result) else result

        return run_coroutine(call).result if inspect.iscoroutinefunction(function) else call_and_wait

    def _lacking_columns(self, function: RewardFunction, given: Iterable[str], count: int) -> dict[str, list[None]]:
        if self._late_columns is None:
            return {}
        names = _required_keywords(function).difference(given)
        for name in sorted(names - self._late_columns):
            logger.warning(f"The stream has had no column {name!r} so far, so {_reward_name(function)} gets None.")
        self._late_columns |= names
        return {name: [None] * count for name in names}

    def _locate_failure(self, function: RewardFunction, groups: list[CompletionGroup], columns: Sequence[str]) -> str:
        """Name the first row on which the function fails by itself, or else the rows of the whole call."""
        if len(groups) == 1:
            return _name_rows(groups)
        no_loggers = dict.fromkeys(("log_metric", "log_extra"), lambda *args, **kwargs: None)
        for group in groups:
            try:
                self._start(function, [group], columns, **no_loggers)()
            except (Exception, SystemExit, asyncio.CancelledError):
                return group.prompt.row.place
        return _name_rows(groups)


def _reward_name(function: RewardFunction) -> str:
    """Return a function's name. A partial without one has that of the function it wraps."""
    named = function if hasattr(function, "__name__") else getattr(function, "func", function)
    return getattr(named, "__name__", type(function).__name__)


def column_copy(row: Row, column: str) -> object:
    """Return a value that a function may change, with its images decoded."""
    value = row.get(column)
    if column == "images" and row.lazy_images and value:
        return [image.open() for image in value]
    return value.open() if isinstance(value, LazyImage) else deepcopy(value)


def _column_copies(group: CompletionGroup, column: str) -> list[object]:
    """Return a copy of the value for each completion. Images are decoded once."""
    row = group.prompt.row
    if row.lazy_images and column in ("image", "images"):
        return [column_copy(row, column)] * len(group.completions)
    return [column_copy(row, column) for _ in group.completions]


def _validate_scores(values: object, name: str, groups: list[CompletionGroup]) -> RewardArray:
    rows = [group.prompt.row for group in groups for _ in group.completions]
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(rows):
        returned = f"{len(values)} rewards" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        problem = f"The reward function {name} returned {returned} for the {len(rows)} samples of {_name_rows(groups)}"
        raise BadRewardError(f"{problem}. It must return a list with one for each.")
    scores = []
    for value, row in zip(values, rows, strict=True):
        try:
            score = math.nan if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            score = math.inf
        if isinstance(value, str | bytes) or abs(score) > float(np.finfo(np.float32).max):
            problem = f"The reward function {name} returned {value!r:.80} for a sample of {row.place}"
            raise BadRewardError(f"{problem}. A reward is a finite number, or None to abstain.")
        scores.append(score)
    return np.array(scores)


def _name_rows(groups: list[CompletionGroup]) -> str:
    first_rows = "; ".join(group.prompt.row.place for group in groups[:3])
    return f"{first_rows} and {len(groups) - 3} more" if len(groups) > 3 else first_rows


def _required_keywords(function: RewardFunction) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return {each.name for each in named if each.default is each.empty}


def check_reward_weights(weights: Sequence[float] | None, num_functions: int) -> None:
    """Raise unless `reward_weights` is unset or has a value for each of `reward_funcs`."""
    if weights is not None and len(weights) != num_functions:
        raise InputError(f"reward_weights has {len(weights)} values for {num_functions} reward functions.")
