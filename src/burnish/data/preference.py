"""Rows that compare two answers, or label one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Any

import numpy as np

from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import BadRowError, DroppedRow, Row
from burnish.data.sequence import TokenSequence, common_prefix
from burnish.data.sft import token_ids_in, truncated
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import Text, TextTokenizer, Work, shared_start, text_in
from burnish.utils.errors import InputError

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_NO_PROMPT = "it has no prompt, so nothing predicts the first token of its answer. Give it a 'prompt'"


@dataclass(slots=True, eq=False)
class Pair:
    """A chosen and a rejected sequence. For KTO: a row's own, and its prompt with another row's answer."""

    sequences: Sequence[TokenSequence]
    value: float = 0.0  # a reward model's margin, or KTO's label
    # The reference's log-probability of each sequence, in two parts, once it is known. `Pairs` holds it.
    reference: Any = field(default=None, hash=False)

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
        raise BadRowError("'chosen' and 'rejected' must both be text or both be lists of messages")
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


class PairDataset(Sequence[Pair]):
    """Pairs wherever they are stored, with what is known of the reference beside them."""

    def __init__(self, items: Sequence[Pair]) -> None:
        self._items, self.known = items, np.full((len(items), 2, 2), np.nan, np.float32)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return replace(self._items[index], reference=self.known[index])


def _answered(text: TextTokenizer, prompt: Text, answers: Iterable[Text], row: Row) -> Work[list[TokenSequence]]:
    """The prompt with each answer, all trained from the same token."""
    found = []
    for answer in answers:
        found.append((yield from text.joined(prompt, answer, row)))
    start = min(start for _, start in found)
    if not start and not prompt:
        raise BadRowError(_NO_PROMPT)
    return [each.with_loss_from(start) for each, _ in found]


def _within(whole: list[TokenSequence], limit: int | None, mode: str = "keep_start") -> list[TokenSequence]:
    kept = [truncated(each, limit, mode) for each in whole]
    if not all(each.num_loss_tokens for each in kept):
        raise DroppedRow(f"with no answer within max_length={limit}")
    return kept


class PairPreprocessor(Preprocessor[Any]):
    settings = ("max_length", "truncation_mode")

    def sequences(self, item: Pair) -> dict[str, TokenSequence]:
        return dict(zip(("chosen", "rejected"), item.sequences, strict=True))

    def finish(self, items: Sequence[Pair], stats: DatasetStats) -> PairDataset:
        if stats.notes["identical"] + stats.notes["identical once truncated"] == stats.kept:
            raise InputError(f"Every pair is identical, so there is no preference to learn. {stats}.")
        return PairDataset(items)


class DPOPreprocessor(PairPreprocessor):
    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Work[Pair]:
        prompt, *answers = prompt_and_answers(row)
        whole = yield from _answered(self.text, prompt, answers, row)
        pair = Pair(_within(whole, self.args.max_length, getattr(self.args, "truncation_mode", "keep_start")))
        stats.keep(*pair.sequences, together=pair.size)
        stats.truncate(whole, pair.sequences)
        if pair.is_identical:
            stats.notes["identical" if Pair(whole).is_identical else "identical once truncated"] += 1
        return pair


class RewardPreprocessor(PairPreprocessor):
    def __init__(self, processing_class: Any, args: Any, keep_columns: bool = False) -> None:
        super().__init__(
            getattr(processing_class, "tokenizer", processing_class), args, keep_columns
        )  # it takes no images

    def sequences(self, item: Pair) -> dict[str, TokenSequence]:
        """A text is scored whole, and none of its tokens is predicted."""
        return {name: each.with_loss_from(len(each)) for name, each in super().sequences(item).items()}

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Work[Pair]:
        ids: list[Any] = []
        if "chosen_ids" in row:
            ids = [token_ids_in(row, name, self.text.tokenizer) for name in ("chosen_ids", "rejected_ids")]
        else:
            prompt, *answers = prompt_and_answers(row)
            for answer in answers:
                ids.append((yield from self.text.whole(self.text.concatenated(prompt, answer), row)).ids)
        if not all(map(len, ids)):
            raise BadRowError("one of its texts has no tokens")
        pair, limit = (
            Pair([TokenSequence.from_ids(each, 0, columns=row.source_columns) for each in ids], _margin(row)),
            self.args.max_length,
        )
        if limit is not None and max(map(len, ids)) > limit:
            raise DroppedRow(f"longer than max_length={limit}")
        stats.keep(*pair.sequences, together=pair.size)
        stats.notes["identical"] += pair.is_identical
        return pair


def _margin(row: Row) -> float:
    try:
        margin = float(row["margin"]) if "margin" in row else 0.0
    except (TypeError, ValueError):
        margin = np.nan
    if not isfinite(margin):
        raise BadRowError(f"'margin' must be a finite number, not {row['margin']!r}")
    return margin


class KTOPreprocessor(PairPreprocessor):
    """Rows with a `label`, or pairs, each of which gives one item of either label."""

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Work[list[tuple[TokenSequence, bool]]]:
        prompt, answers, labels = self._labelled(row)
        whole = []
        for answer in answers:
            whole += yield from _answered(self.text, prompt, [answer], row)
        for own, kept, label in zip(whole, _within(whole, self.args.max_length), labels, strict=True):
            stats.keep(kept)
            stats.truncate([own], [kept])
            stats.notes["desirable" if label else "undesirable"] += 1
        return list(zip(whole, labels, strict=True))

    def sequences(self, item: Pair) -> dict[str, TokenSequence]:
        return {"desirable" if item.value else "undesirable": item.sequences[0]}

    def rearranges(self, training: bool) -> bool:
        return True

    def arrange(self, entries: Sequence[Any], training: bool) -> Iterator[Pair]:
        places = np.argwhere(np.array([len(each) for each in entries]) > np.arange(2)[:, None])  # [side, entry]
        if training:  # files are often sorted by label or by prompt
            places = places[np.random.default_rng(self.args.order_seed % 2**64).permutation(len(places))]
        for index, (side, entry) in enumerate(places):
            (own, label), (other_side, other) = entries[int(entry)][side], places[self._partner(index, len(places))]
            answer = entries[int(other)][other_side][0]
            mismatched = own[: int(own.loss_mask.argmax())].with_completion(answer.ids[answer.loss_mask])
            yield Pair([truncated(each, self.args.max_length) for each in (own, mismatched)], label)

    def _partner(self, index: int, count: int) -> int:
        """The row before, going round within the rows of one step."""
        size = self.args.examples_per_step
        last = min(index + size, count) - 1
        return last if index % size == 0 and last > index else index - 1

    def _labelled(self, row: Row) -> tuple[Text, list[Text], list[bool]]:
        if "chosen" in row and "completion" not in row:
            prompt, *answers = prompt_and_answers(row)
            return prompt, answers, [True, False]
        label = _LABELS.get(str(row["label"]).strip().lower())
        if label is None:
            raise BadRowError(f"'label' must be true or false, not {row['label']!r}")
        return text_in(row, "prompt"), [text_in(row, "completion")], [label]
