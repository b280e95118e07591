"""One model's part of an evaluation: its rows as tokens, and a record of its scores and answers for each."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import Any, Self, cast

import torch
from transformers import TrainerState

from burnish.config.inference import EvalConfig
from burnish.data.evaluation import EvalExample, EvalPreprocessor
from burnish.data.prompts import PromptPreprocessor
from burnish.data.rows import Row, RowReport
from burnish.data.sequence import TokenSequence
from burnish.data.stats import DatasetStats
from burnish.models import CausalLM, RewardModel, Workload, embedding_rows, position_limit
from burnish.models.frozen import FrozenPolicy
from burnish.models.stored import StoredModel
from burnish.rollout.agents import Agent, EpisodeGenerator
from burnish.rollout.completion_text import parse_hidden_reasoning
from burnish.rollout.environments import Toolbox, ToolPromptPreprocessor
from burnish.rollout.generator import RolloutGenerator
from burnish.rollout.groups import CompletionGroup
from burnish.rollout.rewards import RewardFunctions
from burnish.rollout.sampler import LocalSampler
from burnish.utils import InputError, RunError
from burnish.utils.fingerprint import fingerprint
from burnish.utils.terms import Round

Record = dict[str, Any]  # a line of answers.jsonl
ScoreRows = Callable[[Sequence[int]], list[Record]]
MAX_ANSWERS_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class NumberedRow(Row):
    """A row with its place in the dataset."""

    number: int = 0  # Models may drop different rows, and this tells which are the same.

    @classmethod
    def of(cls, row: Row, number: int) -> Self:
        """Return a copy of a row with this number."""
        numbered = cls(**{field.name: getattr(row, field.name) for field in fields(row)}, number=number)
        return replace(numbered, values=copy(row.values))  # A generator may reuse its dict.


class EvaluatedModel:
    """A model with the rows that its tokenizer and template can take, by their numbers."""

    def __init__(
        self, stored: StoredModel, args: EvalConfig, rows: Sequence[NumberedRow], toolbox: Toolbox, has_rewards: bool
    ) -> None:
        self.name, self._toolbox, self._size = stored.name, toolbox, args.answers_per_row
        self.policy = FrozenPolicy(stored, args, args.sampling_args(temperature=args.sampling_temperature))
        processor, sampling = self.policy.setup.processing_class, self.policy.args
        prompts: PromptPreprocessor | None = None
        if stored.is_reward_model and (has_rewards or self._has_episodes):
            raise InputError(f"{self.name} is a reward model, which writes no answers. It is scored on pairs alone.")
        if self._has_episodes:
            prompts = ToolPromptPreprocessor(processor, sampling, False, toolbox)
        elif self._size and not stored.is_reward_model:
            prompts = PromptPreprocessor(processor, sampling)
        needs_prompts = has_rewards or self._has_episodes
        self._preprocessor = EvalPreprocessor(processor, args, prompts, needs_prompts, stored.is_reward_model)
        self._parses = prompts is not None and parse_hidden_reasoning(self._preprocessor.text.template)
        self.stats = DatasetStats("dataset")
        entries = self._preprocessor.entries((replace(row, report=RowReport()) for row in rows), self.stats, False)
        self.examples = {cast(NumberedRow, example.row).number: example for example in entries}
        added = self.policy.tokenizer.get_added_vocab()  # These are often renamed between a base and its chat version.
        self._vocabulary = fingerprint(sorted(self.policy.tokenizer.get_vocab().keys() - added.keys()))

    def has_tokens_of(self, other: Self) -> bool:
        """Return whether the two models' losses per token can be compared, since they are those of the same tokens."""
        shared = self.examples.keys() & other.examples.keys()
        return self._vocabulary == other._vocabulary and all(
            self.examples[number].scored_ids == other.examples[number].scored_ids for number in shared
        )

    @property
    def _has_episodes(self) -> bool:
        return bool(self._toolbox.all_tools) or self._toolbox.has_environments

    def load(self, rewards: RewardFunctions | None, state: TrainerState) -> ScoreRows:
        """Load the weights, which stay in memory for as long as the returned function does."""
        prompts = [example.prompt for example in self.examples.values() if example.prompt is not None]
        workload = Workload(self.stats.largest, self.stats.largest * len(self.examples))
        if prompts:
            at_once = min(len(prompts), max(MAX_ANSWERS_AT_ONCE // self._size, 1))
            longest, new_tokens = max(len(prompt.ids) for prompt in prompts), self.policy.args.max_completion_length
            workload = workload.with_sampler(longest, new_tokens, self._size, at_once)
        policy, model = self.policy.loaded(workload)
        self._check_fits(policy)
        generator: RolloutGenerator | None = None
        if prompts and isinstance(model, CausalLM):
            arguments = (policy, LocalSampler(model), rewards, state, prompts)
            if self._has_episodes or self._parses:
                generator = EpisodeGenerator(*arguments, Agent(self._toolbox, self._preprocessor.text))
            else:
                generator = RolloutGenerator(*arguments)
        return lambda numbers: self._score(numbers, model, generator, rewards.names if rewards else [])

    def _check_fits(self, policy: FrozenPolicy) -> None:
        limit, vocab_size = position_limit(policy.model), embedding_rows(policy.model)
        for example in self.examples.values():
            for name, tokens in self._preprocessor.sequences(example).items():
                if limit is not None and len(tokens) + (name == "prompt") > limit:
                    advice = "" if name == "prompt" else ". Set max_length"
                    raise example.row.error(f"it has {len(tokens):,} tokens, but {self.name} takes {limit:,}{advice}")
                if (token := int(tokens.ids.max())) >= vocab_size:
                    text = policy.tokenizer.convert_ids_to_tokens(token)
                    raise example.row.error(f"it has the token {text!r}, for which {self.name} has no embedding")

    def _score(
        self, numbers: Sequence[int], model: CausalLM | RewardModel, generator: RolloutGenerator | None,
        reward_names: Sequence[str],
    ) -> list[Record]:  # fmt: skip
        examples = {number: self.examples[number] for number in numbers}
        records = {number: {"row": number, "place": each.row.place, **each.texts} for number, each in examples.items()}
        groups = {number: each.pair or each.references for number, each in examples.items()}
        groups = {number: sequences for number, sequences in groups.items() if sequences}
        for number, scores in zip(groups, _score_sequences(model, list(groups.values())), strict=True):
            if not all(map(math.isfinite, scores)):
                raise RunError(f"The output of {self.name} is not finite on {examples[number].row.place}.")
            records[number] |= _scores_of_row(examples[number], scores)
        prompts = {number: each.prompt for number, each in examples.items() if each.prompt is not None}
        if generator is not None and prompts:
            # All models get the same seeds and the same environments, which takes noise out of their difference.
            sampled, _ = generator.generate(list(prompts.values()), Round(numbers[0], training=False), self._size)
            for number, group in zip(prompts, sampled, strict=True):
                records[number] |= {"prompt": group.prompt_of(0), "answers": _answers(group, reward_names)}
        return list(records.values())


@torch.no_grad()
def _score_sequences(model: CausalLM | RewardModel, groups: Sequence[Sequence[TokenSequence]]) -> list[list[float]]:
    """Return the log-probability of each sequence's trained tokens, or its reward, in the shape of `groups`."""
    if isinstance(model, RewardModel):
        batches = model.make_micro_batches(list(map(model.trim_padding, groups)))
        parts = [model.read(batch)[0] for batch in batches]
    else:
        batches = model.make_micro_batches(groups) if groups else []
        parts = [batch.sum_by_sequence(model.score(batch).logprobs) for batch in batches]
    scores = (score for part in parts for score in part.tolist())
    return [[next(scores) for _ in group] for group in groups]


def _scores_of_row(example: EvalExample, scores: Sequence[float]) -> Record:
    record: Record = {"margin": scores[0] - scores[1]} if example.pair else {}
    if tokens := sum(sequence.num_loss_tokens for sequence in example.references):
        record |= {"loss": -sum(scores[: len(example.references)]) / tokens, "loss_tokens": tokens}
    return record


def _answers(group: CompletionGroup, reward_names: Sequence[str]) -> list[Record]:
    answers = []
    for index, completion in enumerate(group.completions):
        answer = group.record(index) | {"tokens": len(completion.ids), "truncated": completion.is_truncated}
        if answer["prompt"] == group.prompt_of(0):  # The row's record has that one.
            del answer["prompt"]
        if reward_names:
            answer |= {"reward": group.reward_of(index), "rewards": group.scores_of(index, reward_names)}
        answers.append(answer)
    return answers
