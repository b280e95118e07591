"""Rows for supervised fine-tuning."""

import random
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from burnish.config.sft import SFTConfig
from burnish.core.tokens import TokenSequence
from burnish.data import packing
from burnish.data.census import Census
from burnish.data.encoder import Encoder
from burnish.data.rows import BadRow, Dropped, Row, kind_of
from burnish.data.text import Work, text_in
from burnish.data.turns import assistant_turns, is_weighted

Example = list[TokenSequence]  # what the batch size counts
Formatter = Callable[[Mapping[str, Any]], str]
_IGNORED_LABEL = -100
_PACKED_TOGETHER = 10_000  # rows


def truncated(sequence: TokenSequence, max_length: int | None, mode: str = "keep_start") -> TokenSequence:
    if max_length is None or len(sequence) <= max_length:
        return sequence
    return sequence[:max_length] if mode == "keep_start" else sequence[-max_length:]


class SupervisedEncoder(Encoder[Example]):
    settings = ("max_length", "truncation_mode", "completion_only_loss", "assistant_only_loss", "packing_strategy")
    args: SFTConfig

    def __init__(self, processing_class: Any, args: SFTConfig, formatting_func: Formatter | None = None) -> None:
        super().__init__(processing_class, args)
        self._formatter = formatting_func
        if formatting_func is not None:  # it reads the columns as they are written
            self.layouts.is_on = False

    def encode(self, row: Row, census: Census, training: bool) -> Work[Example]:
        args = self.args
        limit = None if self.rearranges(training) and args.packing_strategy != "bfd" else args.max_length
        if row.pictures and limit != args.max_length:
            raise BadRow(f"packing_strategy={args.packing_strategy!r} would cut through its images. Use bfd")
        whole = [each for each in (yield from self._whole(row, census)) if each.trained_count]
        kept = (truncated(each, limit, args.truncation_mode) for each in whole)
        if not (example := [each for each in kept if each.trained_count]):
            raise Dropped("with no token to train" + f" within max_length={limit}" * bool(whole))
        census.keep(*(each.ids[: args.max_length] for each in example))
        census.truncate(whole, example)
        return example

    def sequences(self, item: Example) -> dict[str, TokenSequence]:
        return {"text" if len(item) == 1 else f"part {number}": each for number, each in enumerate(item, start=1)}

    def rearranges(self, training: bool) -> bool:
        return self.args.packing if training or self.args.eval_packing is None else self.args.eval_packing

    def arrange(self, entries: Sequence[Example], training: bool) -> Iterator[Example]:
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

    def worth(self, entry: Example) -> float:
        return sum(map(len, entry)) / (self.args.max_length or 1) if self.args.packing else 1

    def key(self, training: bool) -> str | None:
        return super().key(training) if self._formatter is None else None

    def _whole(self, row: Row, census: Census) -> Work[list[TokenSequence]]:
        args, text = self.args, self.text
        if "input_ids" in row:
            if self._formatter is not None:
                raise BadRow("it holds input_ids, to which formatting_func cannot apply")
            return [self._ready(row)]
        if self._formatter is not None:
            row = replace(row, values={args.dataset_text_field: self._formatted(row)})

        if "prompt" in row and "completion" in row:
            prompt, completion = text_in(row, "prompt"), text_in(row, "completion")
            census.notes["with an empty prompt or completion"] += not (prompt and completion)
            whole_row = args.completion_only_loss is False
            if args.assistant_only_loss or is_weighted(completion):
                if isinstance(prompt, str) or isinstance(completion, str):
                    raise BadRow("assistant_only_loss needs chats, but the row holds plain text")
                return (yield from assistant_turns(text, prompt + completion, row, 0 if whole_row else len(prompt)))
            sequence = yield from text.completed(prompt, completion, row)
            return [sequence.training(0) if whole_row else sequence]

        column = next((name for name in ("messages", args.dataset_text_field) if name in row), None)
        if column is None:
            forms = f"{args.dataset_text_field!r}, 'messages', 'prompt' with 'completion', or 'input_ids'"
            raise row.lacks(forms, args.dataset_text_field, "messages", "completion")
        if args.completion_only_loss:
            raise BadRow("completion_only_loss needs a 'prompt' and a 'completion'")
        content = text_in(row, column)
        if column != args.dataset_text_field and isinstance(content, str):
            raise BadRow(f"{column!r} must be a list of messages, not text")
        if not (args.assistant_only_loss or is_weighted(content)):
            return [(yield from text.whole(content, row))]
        if isinstance(content, str):
            raise BadRow("assistant_only_loss needs chats, but the row holds plain text")
        return (yield from assistant_turns(text, content, row))

    def _formatted(self, row: Row) -> str:
        assert self._formatter is not None
        try:
            text = self._formatter(row.values)
        except Exception as error:
            raise BadRow(f"formatting_func raised {error!r}") from error
        if not isinstance(text, str):
            raise BadRow(f"formatting_func must return text, not {kind_of(text)}")
        return text

    def _ready(self, row: Row) -> TokenSequence:
        args = self.args
        ids = token_ids_in(row, "input_ids", self.text.tokenizer)
        if row.pictures:
            raise BadRow("images cannot go with ready input_ids")
        trained = np.ones(len(ids), dtype=bool)
        if "labels" in row:
            labels = integers_in(row, "labels", len(ids))
            trained = labels != _IGNORED_LABEL
            if (labels != ids)[trained].any():
                raise BadRow(f"each of its 'labels' must be the input id at the same place, or {_IGNORED_LABEL}")
        if args.completion_only_loss or (args.completion_only_loss is None and "completion_mask" in row):
            trained &= integers_in(row, "completion_mask", len(ids)) != 0
        if args.assistant_only_loss or "assistant_masks" in row:
            trained &= integers_in(row, "assistant_masks", len(ids)) != 0
        if "attention_mask" in row:
            real = integers_in(row, "attention_mask", len(ids)) != 0
            ids, trained = ids[real], trained[real]
        return TokenSequence.of(ids, trained)

    def _packed(self, sequences: list[TokenSequence]) -> list[Example]:
        args, size = self.args, self.args.max_length
        assert size is not None
        if args.packing_strategy == "wrapped":
            bins = packing.wrapped(sequences, size)
        else:
            bins = packing.best_fit((part for each in sequences for part in packing.split(each, size)), size)
        return [kept for parts in bins if (kept := [each for each in parts if each.trained_count])]


def token_ids_in(row: Row, column: str, tokenizer: Any) -> np.ndarray:
    ids, size = integers_in(row, column), len(tokenizer)
    if len(ids) and not 0 <= ids.min() <= ids.max() < size:
        raise BadRow(f"its {column!r} must lie between 0 and {size - 1}, the tokenizer's last id")
    return ids


def integers_in(row: Row, column: str, length: int | None = None) -> np.ndarray:
    try:
        values = np.asarray(row[column])
    except ValueError:
        values = np.zeros(())
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "biu"):
        raise BadRow(f"{column!r} must be a list of whole numbers")
    if length is not None and len(values) != length:
        raise BadRow(f"{column!r} has {len(values)} values, but 'input_ids' has {length}")
    return values.astype(np.int64)
