"""Calling reward functions and reward models, and checking what they answer."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from pathlib import Path
from statistics import fmean
from threading import Thread
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft import PeftModel
from torch import nn
from transformers import AutoModelForSequenceClassification

from burnish.data.images import LazyImage
from burnish.data.prompts import Prompt
from burnish.data.rows import BadRowError, Row
from burnish.data.sequence import TokenSequence
from burnish.data.tokenization import Text, TextTokenizer, without_images
from burnish.distributed.world import world_group
from burnish.models.batch import TokenBudget
from burnish.models.loading import (
    ModelSource,
    freeze,
    load_model,
    load_tokenizer,
    model_name,
    move_to_device,
    position_limit,
)
from burnish.models.policy import Policy
from burnish.models.probes import eval_mode
from burnish.models.reward_model import RewardModel
from burnish.rollout.sampling import Completion
from burnish.utils.errors import BurnishError, InputError, RunError

RewardFunction = Callable[..., Any]
_RESERVED = ("prompt", "completion", "completion_ids")


@dataclass
class CompletionGroup:
    """One prompt's samples."""

    prompt: Prompt
    completions: list[Completion]
    texts: list[str]
    scores: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 0)))  # [samples, functions]
    rewards: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))  # NaN where no function scored
    extras: dict[str, list[Any]] = field(default_factory=dict)  # what functions gave to `log_extra`

    @property
    def is_tied(self) -> bool:
        return len(set(self.rewards[~np.isnan(self.rewards)])) < 2

    @property
    def messages(self) -> list[Text]:
        is_chat = not isinstance(self.prompt.text, str)
        return [[{"role": "assistant", "content": text}] if is_chat else text for text in self.texts]


class RewardFunctions:
    def __init__(self, functions: Sequence[RewardFunction], weights: Sequence[float] | None, state: Any) -> None:
        if not functions:
            raise InputError("This method needs reward_funcs: a function, a reward model, or a list of them.")
        if weights is not None and len(weights) != len(functions):
            raise InputError(f"reward_weights has {len(weights)} values for {len(functions)} reward functions.")
        self.functions, self._state = functions, state
        self._weights = np.array([1.0] * len(functions) if weights is None else weights)
        names = [_name_of(each) for each in functions]
        self.names = [f"{name}_{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]

    def score(self, groups: list[CompletionGroup], columns: Sequence[str]) -> dict[str, float]:
        """Fill in the groups' rewards, and return what the functions gave to `log_metric`."""
        own = groups[world_group().local_slice(len(groups))]  # whole groups, in case a function compares their samples
        logged = self._score(own, columns) if own else {}
        by_rank = world_group().all_gather_object(([(each.scores, each.extras) for each in own], logged))
        for group, (scores, extras) in zip(groups, (each for found, _ in by_rank for each in found), strict=True):
            group.scores, group.extras = scores, extras
            group.rewards = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self._weights, axis=1))
        names = dict.fromkeys(name for _, each in by_rank for name in each)
        return {name: fmean(value for _, each in by_rank for value in each.get(name, ())) for name in names}

    def _score(self, groups: list[CompletionGroup], columns: Sequence[str]) -> dict[str, list[float]]:
        metrics: dict[str, list[float]] = {}

        def log_extra(column: str, values: Sequence[Any]) -> None:
            remaining = iter(values)
            for group in groups:
                group.extras[column] = [next(remaining, None) for _ in group.completions]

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
        ends = np.cumsum([len(group.completions) for group in groups])[:-1]
        for group, scores in zip(groups, np.split(np.stack(found, axis=1), ends), strict=True):
            group.scores = scores
        return metrics

    def _start(
        self, function: RewardFunction, groups: list[CompletionGroup], columns: Sequence[str], loggers: dict[str, Any]
    ) -> Callable[[], Any]:
        """Call a function with copies that it may change, and return what gives its answer or raises its error."""
        prompts = [group.prompt for group in groups for _ in group.completions]
        names = [name for name in columns if name not in _RESERVED]
        arguments = {name: [each for group in groups for each in _copies(group, name)] for name in names}
        arguments |= {
            "prompts": [deepcopy(each.text) for each in prompts],
            "completions": [each for group in groups for each in group.messages],
            "completion_ids": [sample.ids.tolist() for group in groups for sample in group.completions],
        }

        def call() -> Any:
            answer = function(**arguments | loggers | {"trainer_state": self._state})
            return _in_background(answer).result() if inspect.isawaitable(answer) else answer

        async def call_async() -> Any:
            return await function(**arguments | loggers | {"trainer_state": self._state})

        return _in_background(call_async()).result if inspect.iscoroutinefunction(function) else call

    def _culprit(self, function: RewardFunction, groups: list[CompletionGroup], columns: Sequence[str]) -> str:
        """The first row on which a function fails by itself."""
        silent = dict.fromkeys(("log_metric", "log_extra"), lambda *args, **kwargs: None)
        for group in groups if len(groups) > 1 else ():
            try:
                self._start(function, [group], columns, silent)()
            except Exception:
                return group.prompt.row.place
        return _places(groups)


def _copies(group: CompletionGroup, column: str) -> list[Any]:
    """One for each sample. An image is decoded once for all."""
    value = group.prompt.row.get(column)
    if isinstance(value, LazyImage):
        return [value.open()] * len(group.completions)
    if column == "images" and group.prompt.row.lazy_images and value:
        return [[each.open() for each in value]] * len(group.completions)
    return [deepcopy(value) for _ in group.completions]


def _checked(values: Any, name: str, groups: list[CompletionGroup]) -> NDArray[np.float64]:
    owners = [group for group in groups for _ in group.completions]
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


def _places(groups: list[CompletionGroup]) -> str:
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


_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")


class RewardModelFunction:
    """Scores a prompt with its completion, in the form in which `RewardTrainer` trains on them."""

    def __init__(self, source: ModelSource, tokenizer: Any, policy: Policy) -> None:
        self.__name__ = Path(model_name(source)).name or "reward_model"
        options = {"trust_remote_code": policy.args.trust_remote_code}
        tokenizer = load_tokenizer(source, options) if tokenizer is None else tokenizer
        model = load_model(source, options | {"num_labels": 1}, AutoModelForSequenceClassification, meta=policy.meta)
        if model is source:
            model = move_to_device(model, policy.device)
        elif not _has_trained_head(model):
            raise InputError(f"{model_name(source)} is a language model, not a trained reward model.")
        else:
            model = freeze(model, policy.device, policy.dtype)
        pad_id = model.config.get_text_config().pad_token_id
        self._model = RewardModel(model, policy.dtype, tokenizer.pad_token_id if pad_id is None else pad_id)
        self._model.budget = TokenBudget(2048, 8192)
        self.weights = list(model.parameters())
        self._text = TextTokenizer(tokenizer, getattr(policy.args, "chat_template_kwargs", None))

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        model, row = self._model, Row({}, f"the reward model {self.__name__}")
        try:
            texts = map(self._text.concatenated, map(without_images, prompts), completions)
            sequences: list[TokenSequence] = self._text.together([self._text.whole(text, row) for text in texts])
        except BadRowError as reason:
            raise row.error(reason) from None
        limit = position_limit(model.runner.model)
        if limit is not None and max(map(len, sequences)) > limit:
            raise InputError(f"A sample is longer than the {limit:,} positions of the reward model {self.__name__}.")
        with torch.no_grad(), eval_mode(model.runner.model):
            parts = model.make_micro_batches([[each] for each in model.trim_padding(sequences)])
            return torch.cat([model.read(batch)[0] for _, batch in parts]).tolist()


def resolve_reward_funcs(given: Any, tokenizers: Any, policy: Policy) -> list[RewardFunction]:
    """`reward_funcs` and `reward_processing_classes`, each one thing or a list."""
    sources = _as_list(given)
    tokenizers = _as_list(tokenizers) or [None] * len(sources)
    if len(tokenizers) != len(sources):
        raise InputError(f"reward_processing_classes has {len(tokenizers)} entries for {len(sources)} reward_funcs.")
    functions: list[RewardFunction] = []
    for source, tokenizer in zip(sources, tokenizers, strict=True):
        is_model = isinstance(source, str | PathLike) or (isinstance(source, nn.Module) and hasattr(source, "config"))
        if not (is_model or callable(source)):
            raise InputError(f"reward_funcs holds functions and reward models, not {type(source).__name__}.")
        functions.append(RewardModelFunction(source, tokenizer, policy) if is_model else source)
    return functions


def _has_trained_head(model: Any) -> bool:
    """Any model opens as a classifier, with a random head if it has none."""
    if isinstance(model, PeftModel):
        return model.active_peft_config.task_type == "SEQ_CLS"
    return not any(name.endswith(_LANGUAGE_MODELS) for name in model.config.architectures or ())


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
