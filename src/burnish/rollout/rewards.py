"""Calling reward functions and reward models, and checking what they return."""

import asyncio
import inspect
import math
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from statistics import fmean
from threading import Thread
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, TrainerState
from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.data.images import LazyImage
from burnish.data.messages import Text, without_images
from burnish.data.prompts import Prompt
from burnish.data.rows import BadRowError, Row
from burnish.data.tokenization import TextTokenizer
from burnish.distributed import world_group
from burnish.distributed.failures import check_ranks
from burnish.models import ModelSource, PolicySetup, RewardModel, TokenBudget, loading
from burnish.rollout.requests import Completion
from burnish.utils import BurnishError, InputError, RunError
from burnish.utils.modules import eval_mode

RewardArray = NDArray[np.float64]  # NaN stands for a completion that no function scored.
STD_EPSILON = 1e-4  # It is added to a standard deviation before dividing by it.
RewardFunction = Callable[..., Any]  # The user's own, so what it returns is checked at run time.
_RESERVED_COLUMNS = ("prompt", "completion", "completion_ids")
_LANGUAGE_MODEL_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")


class BadRewardError(RunError, ValueError):
    """A reward function returned what is no list of rewards. TRL raises a `ValueError` for that."""


@dataclass
class CompletionGroup:
    """The completions of one prompt. A score or a reward is NaN where the functions returned None."""

    prompt: Prompt
    completions: list[Completion]
    texts: list[str]
    scores: RewardArray = field(default_factory=lambda: np.zeros((0, 0)))  # [completions, functions]
    rewards: RewardArray = field(default_factory=lambda: np.zeros(0))  # [completions], the weighted sum of the scores
    extras: dict[str, list[object]] = field(default_factory=dict)  # What the functions passed to `log_extra`.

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


class RewardFunctions:
    """A trainer's reward functions with their weights. They are called with TRL's keyword arguments."""

    def __init__(self, functions: list[RewardFunction], weights: Sequence[float] | None, state: TrainerState) -> None:
        if not functions:
            raise InputError("This method needs reward_funcs: a function, a reward model, or a list of them.")
        if weights is not None and len(weights) != len(functions):
            raise InputError(f"reward_weights has {len(weights)} values for {len(functions)} reward functions.")
        self.functions, self._state = functions, state
        self.model_weights = [p for func in functions if isinstance(func, RewardModelFunction) for p in func.weights]
        self._weights = np.array([1.0] * len(functions) if weights is None else weights)
        names = [_reward_name(func) for func in functions]
        self.names = [f"{name}_{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]

    def score(self, groups: list[CompletionGroup], columns: Sequence[str]) -> ScoredGroups:
        """Return the groups with their rewards, and the mean of each metric that was passed to `log_metric`."""
        # A rank takes whole groups, in case a function compares the completions of a prompt.
        local_results = self._score_locally(groups[world_group().local_slice(len(groups))], columns)
        check_ranks()
        by_rank = world_group().all_gather_object(local_results)
        results = [result for rank_results, _ in by_rank for result in rank_results]
        logged = [call for _, rank_logged in by_rank for call in rank_logged]
        scored = []
        for group, (scores, extras) in zip(groups, results, strict=True):
            rewards = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self._weights, axis=1))
            scored.append(replace(group, scores=scores, rewards=rewards, extras=extras))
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
        kwargs["prompts"] = [deepcopy(group.prompt.text) for group in groups for _ in group.completions]
        texts = ((text, isinstance(group.prompt.text, str)) for group in groups for text in group.texts)
        kwargs["completions"] = [text if plain else [{"role": "assistant", "content": text}] for text, plain in texts]
        kwargs["completion_ids"] = [completion.ids.tolist() for group in groups for completion in group.completions]
        call = partial(function, **kwargs | loggers | {"trainer_state": self._state})

        def call_and_wait() -> object:
            result = call()
            return _run_in_background(lambda: result)() if inspect.isawaitable(result) else result

        return _run_in_background(call) if inspect.iscoroutinefunction(function) else call_and_wait

    def _locate_failure(self, function: RewardFunction, groups: list[CompletionGroup], columns: Sequence[str]) -> str:
        """Name the first row on which the function fails by itself, or else the rows of the whole call."""
        no_loggers = dict.fromkeys(("log_metric", "log_extra"), lambda *args, **kwargs: None)
        for group in groups if len(groups) > 1 else ():
            try:
                self._start(function, [group], columns, **no_loggers)()
            except (Exception, SystemExit, asyncio.CancelledError):
                return group.prompt.row.place
        return _name_rows(groups)


def _reward_name(function: RewardFunction) -> str:
    """Return a function's name. A partial without one has that of the function it wraps."""
    named = function if hasattr(function, "__name__") else getattr(function, "func", function)
    return getattr(named, "__name__", type(function).__name__)


def _column_copies(group: CompletionGroup, column: str) -> list[object]:
    """Return a copy of the value for each completion, since a function may change it. Images are decoded once."""
    value = group.prompt.row.get(column)
    if isinstance(value, LazyImage):
        return [value.open()] * len(group.completions)
    if column == "images" and group.prompt.row.lazy_images and value:
        return [[image.open() for image in value]] * len(group.completions)
    return [deepcopy(value) for _ in group.completions]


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


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Start one loop for the whole process: async clients bind to theirs, and a notebook's is already running."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # These stop the loop, but its task still has to report them.
                loop.run_forever()

    Thread(target=serve, name="burnish-rewards", daemon=True).start()
    return loop


def _run_in_background(call: Callable[[], Awaitable[object]]) -> Callable[[], object]:
    async def run() -> object:
        return await call()

    return asyncio.run_coroutine_threadsafe(run(), _event_loop()).result


class RewardModelFunction:
    """A reward model as a reward function. It formats a prompt and its completion as `RewardTrainer` does."""

    def __init__(self, source: ModelSource, tokenizer: Tokenizer | None, policy: PolicySetup, meta: bool) -> None:
        self.__name__ = Path(loading.model_name(source)).name or "reward_model"
        options = {"trust_remote_code": policy.args.trust_remote_code}
        tokenizer = loading.load_tokenizer(source, options) if tokenizer is None else tokenizer
        model_options = options | {"num_labels": 1}
        model = loading.load_model(source, model_options, AutoModelForSequenceClassification, meta)
        if model is source:
            model = loading.move_to_device(model, policy.device)
        elif _has_trained_head(model):
            model = loading.freeze(model, policy.device, policy.dtype)
        else:
            raise InputError(f"{loading.model_name(source)} is a language model, not a trained reward model.")
        pad_id = model.config.get_text_config().pad_token_id
        pad_id = tokenizer.pad_token_id if pad_id is None else pad_id
        self._model = RewardModel(model, policy.dtype, pad_id, budget=TokenBudget(2048, 8192))
        self.weights, self.processing_class = list(model.parameters()), tokenizer
        self._tokenizer = TextTokenizer(tokenizer, getattr(policy.args, "chat_template_kwargs", None))

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: object) -> list[float]:
        model, tokenizer = self._model, self._tokenizer
        row = Row({}, f"the reward model {self.__name__}")
        try:
            texts = map(tokenizer.concatenated, map(without_images, prompts), completions)
            sequences = tokenizer.together([tokenizer.whole(text, row) for text in texts])
        except BadRowError as reason:
            raise row.error(reason) from None
        limit = loading.position_limit(model.runner.model)
        if limit is not None and max(map(len, sequences)) > limit:
            raise InputError(f"A sample is longer than the {limit:,} positions of the reward model {self.__name__}.")
        with torch.no_grad(), eval_mode(model.runner.model):
            batches = model.make_micro_batches([[sequence] for sequence in model.trim_padding(sequences)])
            return torch.cat([model.read(batch)[0] for batch in batches]).tolist()


def resolve_reward_funcs(reward_funcs: object, tokenizers: object, policy: PolicySetup, meta: bool) -> list:
    """Return `reward_funcs` as functions, loading the reward models. Both arguments are one item or a list."""
    sources = _as_list(reward_funcs)
    tokenizers = _as_list(tokenizers) or [None] * len(sources)
    if len(tokenizers) != len(sources):
        raise InputError(f"reward_processing_classes has {len(tokenizers)} entries for {len(sources)} reward_funcs.")
    functions: list[RewardFunction] = []
    for source, tokenizer in zip(sources, tokenizers, strict=True):
        if isinstance(source, str | PathLike) or (isinstance(source, torch.nn.Module) and hasattr(source, "config")):
            functions.append(RewardModelFunction(source, tokenizer, policy, meta))
        elif callable(source):
            functions.append(source)
        else:
            raise InputError(f"reward_funcs holds functions and reward models, not {type(source).__name__}.")
    return functions


def _has_trained_head(model: loading.Model) -> bool:
    """Tell a reward model from a language model, which also loads as a classifier, but with a random head."""
    if isinstance(model, PeftModel):
        return model.active_peft_config.task_type == "SEQ_CLS"
    return not any(name.endswith(_LANGUAGE_MODEL_SUFFIXES) for name in model.config.architectures or ())


def _as_list(value: object) -> list:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
