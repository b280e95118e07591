"""Rows that compare two answers, or label one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.config.preference import DPOConfig, KTOConfig, RewardConfig
from burnish.core.errors import InputError
from burnish.core.tokens import TokenSequence, common_prefix
from burnish.data.census import Census
from burnish.data.rows import BadRow, Row
from burnish.data.supervised import token_ids_in, truncated
from burnish.data.text import Text, TextEncoder, shared_start, text_in

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_NO_PROMPT = "it has no prompt, so nothing predicts the first token of its answer. Give it a 'prompt'"


@dataclass(slots=True, eq=False)
class Pair:
    """A chosen and a rejected sequence. For KTO: a row's own, and its prompt with another row's answer."""

    sequences: Sequence[TokenSequence]
    value: float = 0.0  # a reward model's margin, or KTO's label
    # The reference's log-probability of each sequence, in two parts, once it is known.
    reference: NDArray[np.float32] = field(default_factory=lambda: np.full((2, 2), np.nan, np.float32), hash=False)

    @property
    def size(self) -> int:
        """In tokens, with what both share counted once."""
        return sum(map(len, self.sequences)) - common_prefix(self.sequences[0].ids, self.sequences[1].ids) + 1

    @property
    def is_identical(self) -> bool:
        return np.array_equal(self.sequences[0].ids, self.sequences[1].ids)


def prompt_and_answers(row: Row) -> tuple[Text, Text, Text]:
    """Without a `prompt`, it is what both texts begin with. Prompt plus answer always rebuilds a text."""
    chosen, rejected = text_in(row, "chosen"), text_in(row, "rejected")
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise BadRow("'chosen' and 'rejected' must both be text or both be lists of messages")
    prompt = text_in(row, "prompt") if "prompt" in row else None
    # Many datasets repeat, as text, the question with which both chats begin.
    is_repeated = isinstance(prompt, str) and isinstance(chosen, list) and len(chosen) > 1
    if prompt is not None and not is_repeated:
        return prompt, chosen, rejected
    shared = len(shared_start(chosen, rejected))
    if isinstance(chosen, str):
        shared -= chosen[:shared].endswith(" ")  # tokenizers join a space to the word after it
    else:
        shared = max(min(shared, len(chosen) - 1, len(rejected) - 1), 0)
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _answered(text: TextEncoder, prompt: Text, answers: Iterable[Text], row: Row) -> list[TokenSequence]:
    """The prompt with each answer, all trained from the same token."""
    found = [text.joined(prompt, answer, row) for answer in answers]
    start = min(start for _, start in found)
    if not start and not prompt:
        raise BadRow(_NO_PROMPT)
    return [TokenSequence.trained_from(ids, start) for ids, _ in found]


def _count(pairs: list[Pair], census: Census) -> list[Pair]:
    if pairs and all(pair.is_identical for pair in pairs):
        raise InputError(f"Every pair is identical, so there is no preference to learn. {census}.")
    return pairs


class DPOEncoder:
    def __init__(self, tokenizer: Any, args: DPOConfig) -> None:
        self._text, self._args = TextEncoder(tokenizer), args

    def __call__(self, rows: Iterable[Row], census: Census, training: bool) -> list[Pair]:
        limit, pairs = self._args.max_length, []
        for row in rows:
            with row.blamed():
                prompt, *answers = prompt_and_answers(row)
                whole = _answered(self._text, prompt, answers, row)
            chosen, rejected = (truncated(each, limit, self._args.truncation_mode) for each in whole)
            if not (chosen.trained_count and rejected.trained_count):
                census.dropped[f"with no answer within max_length={limit}"] += 1
                continue
            pairs.append(Pair((chosen, rejected)))
            census.keep(chosen, rejected, together=pairs[-1].size)
            census.notes["truncated"] += len(chosen) + len(rejected) < sum(map(len, whole))
            if pairs[-1].is_identical:
                was_identical = common_prefix(whole[0].ids, whole[1].ids) == max(map(len, whole))
                census.notes["identical" if was_identical else "identical once truncated"] += 1
        return _count(pairs, census)


class RewardEncoder:
    def __init__(self, tokenizer: Any, args: RewardConfig) -> None:
        self._text, self._args = TextEncoder(tokenizer), args

    def __call__(self, rows: Iterable[Row], census: Census, training: bool) -> list[Pair]:
        limit, pairs = self._args.max_length, []
        for row in rows:
            with row.blamed():
                pair = Pair(self._sequences(row), _margin(row))
            if limit is not None and max(map(len, pair.sequences)) > limit:
                census.dropped[f"longer than max_length={limit}"] += 1
                continue
            pairs.append(pair)
            census.keep(*pair.sequences, together=pair.size)
            census.notes["identical"] += pair.is_identical
        return _count(pairs, census)

    def _sequences(self, row: Row) -> tuple[TokenSequence, TokenSequence]:
        ids: list[Any]
        if "chosen_ids" in row:
            ids = [token_ids_in(row, name, self._text.tokenizer) for name in ("chosen_ids", "rejected_ids")]
        else:
            prompt, *answers = prompt_and_answers(row)
            ids = [self._text.whole(self._text.concatenated(prompt, answer), row).ids for answer in answers]
        if not all(map(len, ids)):
            raise BadRow("one of its texts has no tokens")
        return TokenSequence.trained_from(ids[0], 0), TokenSequence.trained_from(ids[1], 0)


def _margin(row: Row) -> float:
    try:
        margin = float(row["margin"]) if "margin" in row else 0.0
    except (TypeError, ValueError):
        margin = np.nan
    if not isfinite(margin):
        raise BadRow(f"'margin' must be a finite number, not {row['margin']!r}")
    return margin


class KTOEncoder:
    """Rows with a `label`, or pairs, each of which gives one row of either label."""

    def __init__(self, tokenizer: Any, args: KTOConfig) -> None:
        self._text, self._args = TextEncoder(tokenizer), args

    def __call__(self, rows: Iterable[Row], census: Census, training: bool) -> list[Pair]:
        limit = self._args.max_length
        found: tuple[list[tuple[TokenSequence, bool]], ...] = ([], [])
        for row in rows:
            with row.blamed():
                for side, (prompt, answer, label) in zip(found, self._labelled(row), strict=False):
                    side.append((_answered(self._text, prompt, [answer], row)[0], label))
        kept = []
        for whole, label in found[0] + found[1]:
            if (sequence := truncated(whole, limit)).trained_count:
                kept.append((whole, label))
                census.keep(sequence)
                census.notes["truncated"] += len(sequence) < len(whole)
                census.notes["desirable" if label else "undesirable"] += 1
            else:
                census.dropped[f"with no answer within max_length={limit}"] += 1
        if training:  # files are often sorted by label or by prompt
            kept = [
                kept[index] for index in np.random.default_rng(self._args.order_seed % 2**64).permutation(len(kept))
            ]
        return [
            Pair(
                (truncated(own, limit), truncated(_with_answer(own, kept[self._partner(index, len(kept))][0]), limit)),
                label,
            )
            for index, (own, label) in enumerate(kept)
        ]

    def _partner(self, index: int, count: int) -> int:
        """The row before, going round within the rows of one step."""
        size = self._args.rows_per_step
        last = min(index + size, count) - 1
        return last if index % size == 0 and last > index else index - 1

    def _labelled(self, row: Row) -> list[tuple[Text, Text, bool]]:
        if "chosen" in row and "completion" not in row:
            prompt, chosen, rejected = prompt_and_answers(row)
            return [(prompt, chosen, True), (prompt, rejected, False)]
        label = _LABELS.get(str(row["label"]).strip().lower())
        if label is None:
            raise BadRow(f"'label' must be true or false, not {row['label']!r}")
        return [(text_in(row, "prompt"), text_in(row, "completion"), label)]


def _with_answer(sequence: TokenSequence, other: TokenSequence) -> TokenSequence:
    prompt = sequence.ids[: sequence.trained.argmax()]
    return TokenSequence.trained_from(np.concatenate([prompt, other.ids[other.trained]]), len(prompt))
