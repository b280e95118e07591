"""Rows for supervised fine-tuning."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from burnish.config.sft import SFTConfig
from burnish.core.tokens import TokenSequence
from burnish.data import packing
from burnish.data.census import Census
from burnish.data.rows import BadRow, Row, kind_of
from burnish.data.text import TextEncoder, text_in
from burnish.data.turns import assistant_turns

Example = list[TokenSequence]  # what the batch size counts
Formatter = Callable[[Mapping[str, Any]], str]
_IGNORED_LABEL = -100


def truncated(sequence: TokenSequence, max_length: int | None, mode: str = "keep_start") -> TokenSequence:
    if max_length is None or len(sequence) <= max_length:
        return sequence
    return sequence[:max_length] if mode == "keep_start" else sequence[-max_length:]


class SupervisedEncoder:
    def __init__(self, tokenizer: Any, args: SFTConfig, formatter: Formatter | None = None) -> None:
        self._text, self._args, self._formatter = TextEncoder(tokenizer), args, formatter

    def __call__(self, rows: Iterable[Row], census: Census, training: bool) -> list[Example]:
        args = self._args
        packs = args.packing if training or args.eval_packing is None else args.eval_packing
        limit = None if packs and args.packing_strategy != "bfd" else args.max_length
        examples = []
        for row in rows:
            with row.blamed():
                whole = [each for each in self.sequences(row) if each.trained_count]
            kept = [truncated(each, limit, args.truncation_mode) for each in whole]
            if example := [each for each in kept if each.trained_count]:
                examples.append(example)
                census.keep(*(each[: args.max_length] for each in example))
                census.notes["truncated"] += sum(map(len, example)) < sum(map(len, whole))
            else:
                within = f" within max_length={limit}" if whole else ""
                census.dropped[f"with no token to train{within}"] += 1
        return self._packed(examples) if packs else examples

    def sequences(self, row: Row) -> list[TokenSequence]:
        args, text = self._args, self._text
        if "input_ids" in row:
            if self._formatter is not None:
                raise BadRow("it holds input_ids, to which formatting_func cannot apply")
            return [self._ready(row)]
        if self._formatter is not None:
            row = Row({args.dataset_text_field: self._formatted(row)}, row.place)

        if "prompt" in row and "completion" in row:
            prompt, completion = text_in(row, "prompt"), text_in(row, "completion")
            whole_row = args.completion_only_loss is False
            if args.assistant_only_loss:
                if isinstance(prompt, str) or isinstance(completion, str):
                    raise BadRow("assistant_only_loss needs chats, but the row holds plain text")
                return assistant_turns(text, prompt + completion, row, 0 if whole_row else len(prompt))
            sequence = text.completed(prompt, completion, row)
            return [TokenSequence.trained_from(sequence.ids, 0) if whole_row else sequence]

        column = next((name for name in ("messages", "conversations", args.dataset_text_field) if name in row), None)
        if column is None:
            forms = f"{args.dataset_text_field!r}, 'messages', 'prompt' with 'completion', or 'input_ids'"
            raise row.lacks(forms, args.dataset_text_field, "messages", "completion")
        if args.completion_only_loss:
            raise BadRow("completion_only_loss needs a 'prompt' and a 'completion'")
        content = text_in(row, column)
        if column != args.dataset_text_field and isinstance(content, str):
            raise BadRow(f"{column!r} must be a list of messages, not text")
        if not args.assistant_only_loss:
            return [text.whole(content, row)]
        if isinstance(content, str):
            raise BadRow("assistant_only_loss needs chats, but the row holds plain text")
        return assistant_turns(text, content, row)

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
        args = self._args
        ids = token_ids_in(row, "input_ids", self._text.tokenizer)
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

    def _packed(self, examples: list[Example]) -> list[Example]:
        args, size = self._args, self._args.max_length
        assert size is not None
        if args.shuffle_dataset:
            random.Random(args.seed).shuffle(examples)
        sequences = [each for example in examples for each in example]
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
