"""The preprocessors for rows that compare two completions (DPO, ORPO, reward models) or label one (KTO)."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Any

import numpy as np

from burnish.config.training import DataConfig
from burnish.data.batching import Task
from burnish.data.checks import contains
from burnish.data.messages import Text, content_text, get_text
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import BadRowError, DroppedRow, Row
from burnish.data.sequence import TokenSequence, common_prefix
from burnish.data.sft import get_token_ids
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import ProcessingClass, tokenizer_of
from burnish.utils import InputError
from burnish.utils.lazy import LazySequence

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass(slots=True, eq=False)
class Pair:
    """A chosen and a rejected sequence. For KTO: a row's sequence, and its prompt with another row's completion."""

    sequences: Sequence[TokenSequence]
    value: float = 0.0  # a reward model's margin, or KTO's label
    reference: Any = field(default=None, hash=False)  # its reference log-probabilities in `PairDataset`, [2, 2]

    @property
    def size(self) -> int:
        """The number of tokens in a forward pass, where the shared prefix counts once."""
        return sum(map(len, self.sequences)) - common_prefix(self.sequences[0].ids, self.sequences[1].ids) + 1

    @property
    def is_identical(self) -> bool:
        """Whether both sequences have the same tokens."""
        return np.array_equal(self.sequences[0].ids, self.sequences[1].ids)


class PairDataset(LazySequence[Pair]):
    """Pairs, with the reference model's log-probabilities: [pairs, 2 sequences, 2 summands], NaN until computed."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.ref_logps = np.full((len(pairs), 2, 2), np.nan, np.float32)
        super().__init__(len(pairs), lambda index: replace(pairs[index], reference=self.ref_logps[index]))


def prompt_and_answers(row: Row) -> tuple[Text, Text, Text]:
    """Return a row's prompt, chosen and rejected completion. Without a `prompt`, it is what both begin with."""
    chosen, rejected = get_text(row, "chosen"), get_text(row, "rejected")
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise BadRowError("'chosen' and 'rejected' must both be text or both be lists of messages")
    prompt = get_text(row, "prompt") if "prompt" in row else None
    if isinstance(prompt, str) and isinstance(chosen, list) and chosen and chosen[0]["role"] == "assistant":
        row.report.is_corrected = True
        return [{"role": "user", "content": prompt}], chosen, rejected
    if isinstance(prompt, str) and isinstance(chosen, list) and len(chosen) > 1:  # Many datasets repeat the question.
        if not contains("\n".join(map(content_text, chosen)), prompt):
            row.report.warnings.add("the chats are trained without the column 'prompt', which says something else")
    elif prompt is not None:
        return prompt, chosen, rejected
    shortest = min(len(chosen), len(rejected))
    shared = next((index for index in range(shortest) if chosen[index] != rejected[index]), shortest)
    if isinstance(chosen, str):
        shared -= chosen[:shared].endswith(" ")  # tokenizers join a space to the word after it
    else:
        shared = max(min(shared, shortest - 1), 0)
    return chosen[:shared], chosen[shared:], rejected[shared:]


class PairPreprocessor(Preprocessor[Any]):
    """The base of the preprocessors whose examples are `Pair`s."""

    cache_fields = ("max_length", "truncation_mode")

    def sequences(self, example: Pair) -> dict[str, TokenSequence]:
        return dict(zip(("chosen", "rejected"), example.sequences, strict=True))

    def finish(self, examples: Sequence[Pair], stats: DatasetStats) -> PairDataset:
        if stats.notes["identical"] + stats.notes["identical once truncated"] == stats.kept:
            raise InputError(f"Every pair is identical, so there is no preference to learn. {stats}.")
        return PairDataset(examples)

    def _encode_completions(self, prompt: Text, completions: list[Text], row: Row) -> Task[list[TokenSequence]]:
        """Return the prompt with every completion. The loss starts at the same token in all of them."""
        encoded = []
        for completion in completions:
            encoded.append((yield from self.masks.completion(prompt, completion, row)))
        start = min(start for _, start in encoded)
        if not start and not prompt:
            raise BadRowError("it has no prompt, so nothing predicts the first token of its answer. Give it a 'prompt'")
        return [sequence.with_loss_from(start) for sequence, _ in encoded]

    def _truncate(self, sequences: list[TokenSequence], mode: str = "keep_start") -> list[TokenSequence]:
        truncated = [sequence.truncate(self.args.max_length, mode) for sequence in sequences]
        if not all(sequence.num_loss_tokens for sequence in truncated):
            raise DroppedRow(f"with no answer within max_length={self.args.max_length}")
        return truncated


class DPOPreprocessor(PairPreprocessor):
    """Reads rows of `chosen` and `rejected`, and puts the loss on their completions."""

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[Pair]:
        prompt, *completions = prompt_and_answers(row)
        full = yield from self._encode_completions(prompt, completions, row)
        pair = Pair(self._truncate(full, getattr(self.args, "truncation_mode", "keep_start")))
        stats.record_kept(list(map(len, pair.sequences)), full, pair.sequences, batch_tokens=pair.size)
        if pair.is_identical:
            stats.notes["identical" if Pair(full).is_identical else "identical once truncated"] += 1
        return pair


class RewardPreprocessor(PairPreprocessor):
    """Reads rows of `chosen` and `rejected`, or of their ids, as two texts that are scored whole."""

    def __init__(self, processing_class: ProcessingClass, args: DataConfig, keep_columns: bool = False) -> None:
        super().__init__(tokenizer_of(processing_class), args, keep_columns)  # text only

    def sequences(self, example: Pair) -> dict[str, TokenSequence]:
        """Return both sequences with no loss, since a text is scored whole and no token is predicted."""
        return {name: sequence.with_loss_from(len(sequence)) for name, sequence in super().sequences(example).items()}

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[Pair]:
        sequences = []
        suffix = "ids" if "chosen_ids" in row or "chosen" in row else "input_ids"  # That is TRL's older name.
        if f"chosen_{suffix}" in row:
            for column in (f"chosen_{suffix}", f"rejected_{suffix}"):
                ids = get_token_ids(row, column, len(self.text.tokenizer))
                sequences.append(TokenSequence.from_ids(ids, 0, columns=row.source_columns))
        else:
            prompt, *completions = prompt_and_answers(row)
            for completion in completions:
                sequences.append((yield from self.text.whole(self.text.concatenated(prompt, completion), row)))
        lengths = list(map(len, sequences))
        if not all(lengths):
            raise BadRowError("one of its texts has no tokens")
        pair = Pair(sequences, _get_margin(row))
        if self.args.max_length is not None and max(lengths) > self.args.max_length:
            raise DroppedRow(f"longer than max_length={self.args.max_length}")
        stats.record_kept(lengths, batch_tokens=pair.size)
        stats.notes["identical"] += pair.is_identical
        return pair


def _get_margin(row: Row) -> float:
    with suppress(TypeError, ValueError):
        if isfinite(margin := float(row["margin"]) if "margin" in row else 0.0):
            return margin
    raise BadRowError(f"'margin' must be a finite number, not {row['margin']!r}")


def is_undesirable(row: Row) -> bool:
    """Return whether a row has KTO's label, and that is false."""
    return _LABELS.get(str(row.get(_label_column(row))).strip().lower()) is False


def _label_column(row: Row) -> str:
    return "kto_tag" if "kto_tag" in row and "label" not in row else "label"  # LLaMA-Factory has both names.


def _get_label(row: Row) -> bool:
    column = _label_column(row)
    if (label := _LABELS.get(str(row[column]).strip().lower())) is None:
        raise BadRowError(f"{column!r} must be true or false, not {row[column]!r}")
    return label


def _labeled_completion(row: Row) -> tuple[Text, Text]:
    """Return a prompt and a completion. The label of a whole chat is about its last message."""
    if "messages" not in row or "completion" in row:
        return get_text(row, "prompt"), get_text(row, "completion")
    chat = get_text(row, "messages")
    if isinstance(chat, str) or not chat or chat[-1]["role"] != "assistant":
        raise BadRowError("its 'messages' must be a chat that ends with the assistant's answer")
    return chat[:-1], chat[-1:]


class KTOPreprocessor(PairPreprocessor):
    """Reads rows with a `label`, or pairs, which give one desirable and one undesirable example."""

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[list[tuple[TokenSequence, bool]]]:
        if "chosen" in row and "completion" not in row:
            prompt, *completions = prompt_and_answers(row)
            labels = [True, False]
        else:
            prompt, completion = _labeled_completion(row)
            completions, labels = [completion], [_get_label(row)]
        sequences = []
        for completion in completions:
            sequences += yield from self._encode_completions(prompt, [completion], row)
        for full, truncated, label in zip(sequences, self._truncate(sequences), labels, strict=True):
            stats.record_kept([len(truncated)], [full], [truncated])
            stats.notes["desirable" if label else "undesirable"] += 1
        return list(zip(sequences, labels, strict=True))

    def sequences(self, example: Pair) -> dict[str, TokenSequence]:
        return {"desirable" if example.value else "undesirable": example.sequences[0]}

    def rearranges(self, training: bool) -> bool:
        return True

    def arrange(self, entries: Sequence[list[tuple[TokenSequence, bool]]], training: bool) -> Iterator[Pair]:
        """Pair every sequence with a mismatched one for the KL estimate, rotating completions within a step."""
        sizes = np.array([len(entry) for entry in entries])
        order = np.argwhere(sizes > np.arange(2)[:, None])  # (side, entry) of every sequence
        if training:  # files are often sorted by label or by prompt
            order = order[np.random.default_rng(self.args.order_seed % 2**64).permutation(len(order))]
        step_size = self.args.examples_per_step
        for index, (side, entry) in enumerate(order):
            last = min(index + step_size, len(order)) - 1
            other_side, other_entry = order[last if index % step_size == 0 and last > index else index - 1]
            sequence, label = entries[int(entry)][side]
            other, _ = entries[int(other_entry)][other_side]
            mismatched = sequence[: int(sequence.loss_mask.argmax())].with_completion(other.ids[other.loss_mask])
            yield Pair([sequence.truncate(self.args.max_length), mismatched.truncate(self.args.max_length)], label)
