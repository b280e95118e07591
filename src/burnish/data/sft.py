"""Rows for supervised fine-tuning."""

import random
from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from burnish.config.sft import SFTConfig
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import BadRowError, DroppedRow, Row, kind_of
from burnish.data.sequence import TokenSequence
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import Work, text_in
from burnish.data.turns import assistant_turns, is_weighted

SFTExample = list[TokenSequence]  # what the batch size counts
Formatter = Callable[[Mapping[str, Any]], str]
_IGNORED_LABEL = -100
_PACKED_TOGETHER = 10_000  # rows


def truncated(sequence: TokenSequence, max_length: int | None, mode: str = "keep_start") -> TokenSequence:
    if max_length is None or len(sequence) <= max_length:
        return sequence
    return sequence[:max_length] if mode == "keep_start" else sequence[-max_length:]


class SFTPreprocessor(Preprocessor[SFTExample]):
    settings = ("max_length", "truncation_mode", "completion_only_loss", "assistant_only_loss", "packing_strategy")
    args: SFTConfig

    def __init__(
        self,
        processing_class: Any,
        args: SFTConfig,
        formatting_func: Formatter | None = None,
        keep_columns: bool = False,
    ) -> None:
        super().__init__(processing_class, args, keep_columns)
        self._formatter = formatting_func
        if formatting_func is not None:  # it reads the columns as they are written
            self.layouts.is_on = False

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Work[SFTExample]:
        args = self.args
        limit = None if self.rearranges(training) and args.packing_strategy != "bfd" else args.max_length
        if row.lazy_images and limit != args.max_length:
            raise BadRowError(f"packing_strategy={args.packing_strategy!r} would cut through its images. Use bfd")
        whole = [each for each in (yield from self._whole(row, stats)) if each.num_loss_tokens]
        kept = (truncated(each, limit, args.truncation_mode) for each in whole)
        if not (example := [each for each in kept if each.num_loss_tokens]):
            raise DroppedRow("with no token to train" + f" within max_length={limit}" * bool(whole))
        stats.keep(*(each.ids[: args.max_length] for each in example))
        stats.truncate(whole, example)
        return example

    def sequences(self, item: SFTExample) -> dict[str, TokenSequence]:
        return {"text" if len(item) == 1 else f"part {number}": each for number, each in enumerate(item, start=1)}

    def rearranges(self, training: bool) -> bool:
        return self.args.packing if training or self.args.eval_packing is None else self.args.eval_packing

    def arrange(self, entries: Sequence[SFTExample], training: bool) -> Iterator[SFTExample]:
        if not self.rearranges(training):
            yield from entries
            return
        order = array("q", range(len(entries)))
        if self.args.shuffle_dataset:
            random.Random(self.args.seed).shuffle(order)
        for start in range(0, len(order), _PACKED_TOGETHER):
            yield from self._packed(
                [each for index in order[start : start + _PACKED_TOGETHER] for each in entries[index]]
            )

    def worth(self, entry: SFTExample) -> float:
        return sum(map(len, entry)) / (self.args.max_length or 1) if self.args.packing else 1

    def key(self, training: bool) -> str | None:
        return super().key(training) if self._formatter is None else None

    def _whole(self, row: Row, stats: DatasetStats) -> Work[list[TokenSequence]]:
        args, text = self.args, self.text
        if "input_ids" in row:
            if self._formatter is not None:
                raise BadRowError("it holds input_ids, to which formatting_func cannot apply")
            return [self._ready(row)]
        if self._formatter is not None:
            row = replace(row, values={args.dataset_text_field: self._formatted(row)})

        if "prompt" in row and "completion" in row:
            prompt, completion = text_in(row, "prompt"), text_in(row, "completion")
            stats.notes["with an empty prompt or completion"] += not (prompt and completion)
            whole_row = args.completion_only_loss is False
            if args.assistant_only_loss or is_weighted(completion):
                if isinstance(prompt, str) or isinstance(completion, str):
                    raise BadRowError("assistant_only_loss needs chats, but the row holds plain text")
                return (yield from assistant_turns(text, prompt + completion, row, 0 if whole_row else len(prompt)))
            sequence = yield from text.completed(prompt, completion, row)
            return [sequence.with_loss_from(0) if whole_row else sequence]

        column = next((name for name in ("messages", args.dataset_text_field) if name in row), None)
        if column is None:
            forms = f"{args.dataset_text_field!r}, 'messages', 'prompt' with 'completion', or 'input_ids'"
            raise row.lacks(forms, args.dataset_text_field, "messages", "completion")
        if args.completion_only_loss:
            raise BadRowError("completion_only_loss needs a 'prompt' and a 'completion'")
        content = text_in(row, column)
        if column != args.dataset_text_field and isinstance(content, str):
            raise BadRowError(f"{column!r} must be a list of messages, not text")
        if not (args.assistant_only_loss or is_weighted(content)):
            return [(yield from text.whole(content, row))]
        if isinstance(content, str):
            raise BadRowError("assistant_only_loss needs chats, but the row holds plain text")
        return (yield from assistant_turns(text, content, row))

    def _formatted(self, row: Row) -> str:
        assert self._formatter is not None
        try:
            text = self._formatter(row.values)
        except Exception as error:
            raise BadRowError(f"formatting_func raised {error!r}") from error
        if not isinstance(text, str):
            raise BadRowError(f"formatting_func must return text, not {kind_of(text)}")
        return text

    def _ready(self, row: Row) -> TokenSequence:
        args = self.args
        ids = token_ids_in(row, "input_ids", self.text.tokenizer)
        if row.lazy_images:
            raise BadRowError("images cannot go with ready input_ids")
        trained = np.ones(len(ids), dtype=bool)
        if "labels" in row:
            labels = integers_in(row, "labels", len(ids))
            trained = labels != _IGNORED_LABEL
            if (labels != ids)[trained].any():
                raise BadRowError(f"each of its 'labels' must be the input id at the same place, or {_IGNORED_LABEL}")
        if args.completion_only_loss or (args.completion_only_loss is None and "completion_mask" in row):
            trained &= integers_in(row, "completion_mask", len(ids)) != 0
        if args.assistant_only_loss or "assistant_masks" in row:
            trained &= integers_in(row, "assistant_masks", len(ids)) != 0
        if "attention_mask" in row:
            real = integers_in(row, "attention_mask", len(ids)) != 0
            ids, trained = ids[real], trained[real]
        return TokenSequence.of(ids, trained, columns=row.source_columns)

    def _packed(self, sequences: list[TokenSequence]) -> list[SFTExample]:
        args, size = self.args, self.args.max_length
        assert size is not None
        if args.packing_strategy == "wrapped":
            bins = wrapped(sequences, size)
        else:
            bins = best_fit((part for each in sequences for part in split(each, size)), size)
        return [kept for parts in bins if (kept := [each for each in parts if each.num_loss_tokens])]


def token_ids_in(row: Row, column: str, tokenizer: Any) -> np.ndarray:
    ids, size = integers_in(row, column), len(tokenizer)
    if len(ids) and not 0 <= ids.min() <= ids.max() < size:
        raise BadRowError(f"its {column!r} must lie between 0 and {size - 1}, the tokenizer's last id")
    return ids


def integers_in(row: Row, column: str, length: int | None = None) -> np.ndarray:
    try:
        values = np.asarray(row[column])
    except ValueError:
        values = np.zeros(())
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "biu"):
        raise BadRowError(f"{column!r} must be a list of whole numbers")
    if length is not None and len(values) != length:
        raise BadRowError(f"{column!r} has {len(values)} values, but 'input_ids' has {length}")
    return values.astype(np.int64)


Bin = list[TokenSequence]


def split(sequence: TokenSequence, size: int) -> list[TokenSequence]:
    return [sequence[start : start + size] for start in range(0, len(sequence), size)]


def best_fit(sequences: Iterable[TokenSequence], size: int) -> list[Bin]:
    """Longest first, each into the fullest bin that has room."""
    bins: list[Bin] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, bin), ascending
    for sequence in sorted(sequences, key=len, reverse=True):
        found = bisect_left(rooms, (len(sequence), 0))
        room, index = rooms.pop(found) if found < len(rooms) else (size, len(bins))
        if index == len(bins):
            bins.append([])
        bins[index].append(sequence)
        if room > len(sequence):
            insort(rooms, (room - len(sequence), index))
    return bins


def wrapped(sequences: Iterable[TokenSequence], size: int) -> list[Bin]:
    """One stream, cut every `size` tokens."""
    bins: list[Bin] = []
    room = 0
    for sequence in sequences:
        start = 0
        while start < len(sequence):
            if not room:
                bins.append([])
                room = size
            bins[-1].append(sequence[start : start + room])
            start, room = start + room, room - len(bins[-1][-1])
    return bins
