"""Reward models as reward functions."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoModelForSequenceClassification

from burnish.core.errors import InputError
from burnish.core.tokens import TokenSequence
from burnish.data.rows import BadRow, Row
from burnish.data.text import Text, TextEncoder, without_images
from burnish.lm.check import without_dropout
from burnish.lm.cutting import TokenBudget
from burnish.lm.loading import ModelSource, freeze, load_model, load_tokenizer, name_of, place, position_limit
from burnish.lm.policy import Policy
from burnish.lm.reward_model import RewardModel
from burnish.rollout.judging import RewardFunction

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")


class ModelReward:
    """Scores a prompt with its completion, in the form in which `RewardTrainer` trains on them."""

    def __init__(self, source: ModelSource, tokenizer: Any, policy: Policy) -> None:
        self.__name__ = Path(name_of(source)).name or "reward_model"
        options = {"trust_remote_code": policy.args.trust_remote_code}
        tokenizer = load_tokenizer(source, options) if tokenizer is None else tokenizer
        model = load_model(source, options | {"num_labels": 1}, AutoModelForSequenceClassification)
        if model is source:
            model = place(model, policy.device)
        elif not _has_trained_head(model):
            raise InputError(f"{name_of(source)} is a language model, not a trained reward model.")
        else:
            model = freeze(model, policy.device, policy.dtype)
        pad_id = model.config.get_text_config().pad_token_id
        self._model = RewardModel(model, policy.dtype, tokenizer.pad_token_id if pad_id is None else pad_id)
        self._model.budget = TokenBudget(2048, 8192)
        self.weights = list(model.parameters())
        self._text = TextEncoder(tokenizer, getattr(policy.args, "chat_template_kwargs", None))

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        model, row = self._model, Row({}, f"the reward model {self.__name__}")
        try:
            texts = map(self._text.concatenated, map(without_images, prompts), completions)
            sequences: list[TokenSequence] = self._text.together([self._text.whole(text, row) for text in texts])
        except BadRow as reason:
            raise row.error(reason) from None
        limit = position_limit(model.trunk.model)
        if limit is not None and max(map(len, sequences)) > limit:
            raise InputError(f"A sample is longer than the {limit:,} positions of the reward model {self.__name__}.")
        with torch.no_grad(), without_dropout(model.trunk.model):
            parts = model.cut([[each] for each in model.trimmed(sequences)])
            return torch.cat([model.read(batch)[0] for _, batch in parts]).tolist()


def reward_functions(given: Any, tokenizers: Any, policy: Policy) -> list[RewardFunction]:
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
        functions.append(ModelReward(source, tokenizer, policy) if is_model else source)
    return functions


def _has_trained_head(model: Any) -> bool:
    """Any model opens as a classifier, with a random head if it has none."""
    if isinstance(model, PeftModel):
        return model.active_peft_config.task_type == "SEQ_CLS"
    return not any(name.endswith(_LANGUAGE_MODELS) for name in model.config.architectures or ())


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
