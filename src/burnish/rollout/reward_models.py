"""Reward models as reward functions, and loading those among `reward_funcs`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification
from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.config.settings import as_list
from burnish.data.batching import Task
from burnish.data.control_tokens import ControlTokens
from burnish.data.messages import Text, without_images
from burnish.data.rows import BadRowError, Row
from burnish.data.sequence import TokenSequence
from burnish.data.tokenization import TextTokenizer
from burnish.data.transcript import text_of
from burnish.models import ModelSource, PolicySetup, RewardModel, TokenBudget, loading
from burnish.models.parts import Model, position_limit
from burnish.models.placement import freeze, move_to_device
from burnish.rollout.judge import JudgeReward
from burnish.utils import InputError
from burnish.utils.modules import eval_mode

RewardFunction = Callable[..., Any]  # The user's own, so what it returns is checked at run time.
_LANGUAGE_MODEL_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")


class RewardModelFunction:
    """A reward model as a reward function. It formats a prompt and its completion as `RewardTrainer` does."""

    def __init__(self, source: ModelSource, tokenizer: Tokenizer | None, policy: PolicySetup, meta: bool) -> None:
        self.__name__ = Path(loading.model_name(source)).name or "reward_model"
        options = {"trust_remote_code": policy.args.trust_remote_code}
        tokenizer = loading.load_tokenizer(source, options) if tokenizer is None else tokenizer
        model_options = options | {"num_labels": 1}
        model = loading.load_model(source, model_options, AutoModelForSequenceClassification, meta)
        if model is source:
            model = move_to_device(model, policy.device)
        elif _has_trained_head(model):
            model = freeze(model, policy.device, policy.dtype)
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
            sequences = tokenizer.run_tasks([self._tokenize(text, row) for text in texts])
        except BadRowError as reason:
            raise row.error(reason) from None
        limit = position_limit(model.runner.model)
        if limit is not None and max(map(len, sequences)) > limit:
            raise InputError(f"A sample is longer than the {limit:,} positions of the reward model {self.__name__}.")
        with torch.no_grad(), eval_mode(model.runner.model):
            batches = model.make_micro_batches([[sequence] for sequence in model.trim_padding(sequences)])
            return torch.cat([model.read(batch)[0] for batch in batches]).tolist()

    def _tokenize(self, text: Text, row: Row) -> Task[TokenSequence]:
        """What a tool has returned stays text for a reward model too."""
        if isinstance(text, str) or all(message["role"] != "tool" for message in text):
            return (yield from self._tokenizer.whole(text, row))
        escape = self._control_tokens.escape
        chat = [
            each | {"content": escape(text_of(each["content"]))} if each["role"] == "tool" else each for each in text
        ]
        ids = self._control_tokens.encode(self._tokenizer.render(chat, row), is_start=True)
        return TokenSequence.from_ids(ids, 0)

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._tokenizer.tokenizer)


def resolve_reward_funcs(reward_funcs: object, tokenizers: object, policy: PolicySetup, meta: bool) -> list:
    """Return `reward_funcs` as functions, loading the reward models. Both arguments are one item or a list."""
    sources = as_list(reward_funcs)
    tokenizers = as_list(tokenizers) or [None] * len(sources)
    if len(tokenizers) != len(sources):
        raise InputError(f"reward_processing_classes has {len(tokenizers)} entries for {len(sources)} reward_funcs.")
    functions: list[RewardFunction] = []
    for source, tokenizer in zip(sources, tokenizers, strict=True):
        if isinstance(source, str | PathLike) or (isinstance(source, torch.nn.Module) and hasattr(source, "config")):
            functions.append(RewardModelFunction(source, tokenizer, policy, meta))
        elif isinstance(source, JudgeReward):
            source.load(policy.device, policy.dtype, meta)
            functions.append(source)
        elif callable(source):
            functions.append(source)
        else:
            raise InputError(f"reward_funcs holds functions and reward models, not {type(source).__name__}.")
    return functions


def _has_trained_head(model: Model) -> bool:
    """Tell a reward model from a language model, which also loads as a classifier, but with a random head."""
    if isinstance(model, PeftModel):
        return model.active_peft_config.task_type == "SEQ_CLS"
    return not any(name.endswith(_LANGUAGE_MODEL_SUFFIXES) for name in model.config.architectures or ())
