"""The preprocessor for supervised fine-tuning, and sequence packing."""

import random
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from burnish.config.sft import SFTConfig
from burnish.data.batching import Task
from burnish.data.messages import get_text, has_weights, has_zero_weight
from burnish.data.packing import pack_best_fit, pack_wrapped
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import BadRowError, DroppedRow, Row, json_type_name
from burnish.data.sequence import TokenSequence
from burnish.data.stats import DatasetStats

SFTExample = list[TokenSequence]  # the sequences of one row, or of one packed bin
Formatter = Callable[[Mapping[str, Any]], str | list[str]]
IGNORE_INDEX = -100
_PACKING_WINDOW = 10_000  # rows
_NEEDS_CHATS = "assistant_only_loss needs chats, but the row holds plain text"


class SFTPreprocessor(Preprocessor[SFTExample]):
    """Reads rows of text, chats, completions or token ids, and packs them if `packing` is set."""

    cache_fields = ("max_length", "truncation_mode", "completion_only_loss", "assistant_only_loss", "packing_strategy")
    args: SFTConfig

    def __init__(self, *args: Any, formatting_func: Formatter | None = None) -> None:
        super().__init__(*args)
        self._formatting_func = formatting_func

    def normalize(self, row: Row) -> Row:
        """Convert a row's format, unless a `formatting_func` is to read the columns as they are written."""
        return super().normalize(row) if self._formatting_func is None else self.formats.map_columns(row)

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[SFTExample]:
        args = self.args
        limit = None if self.rearranges(training) and args.packing_strategy != "bfd" else args.max_length
        if row.lazy_images and limit != args.max_length:
            raise BadRowError(f"packing_strategy={args.packing_strategy!r} would cut through its images. Use bfd")
        full = _with_loss((yield from self._tokenize(self._apply_formatting_func(row), stats)))
        example = _with_loss(sequence.truncate(limit, args.truncation_mode) for sequence in full)
        if not example:
            raise DroppedRow(f"with no token to train within max_length={limit}" if full else "with no token to train")
        stats.record_kept([len(sequence.ids[: args.max_length]) for sequence in example], full, example)
        return example

    def sequences(self, example: SFTExample) -> dict[str, TokenSequence]:
        return {"text" if len(example) == 1 else f"part {index + 1}": part for index, part in enumerate(example)}

    def rearranges(self, training: bool) -> bool:
        return self.args.packing if training or self.args.eval_packing is None else self.args.eval_packing

    def arrange(self, entries: Sequence[SFTExample], training: bool) -> Iterator[SFTExample]:
        assert self.args.max_length is not None
        pack = pack_wrapped if self.args.packing_strategy == "wrapped" else pack_best_fit
        order = array("q", range(len(entries)))
        if self.args.shuffle_dataset:
            random.Random(self.args.seed).shuffle(order)
        for start in range(0, len(order), _PACKING_WINDOW):
            sequences = [sequence for index in order[start : start + _PACKING_WINDOW] for sequence in entries[index]]
            yield from filter(None, map(_with_loss, pack(sequences, self.args.max_length)))

    def min_examples(self, entry: SFTExample) -> float:
        return sum(map(len, entry)) / (self.args.max_length or 1) if self.args.packing else 1

    @property
    def runs_user_code(self) -> bool:
        return self._formatting_func is not None

    def cache_key(self, training: bool) -> str | None:
        return super().cache_key(training) if self._formatting_func is None else None

    def _apply_formatting_func(self, row: Row) -> Row:
        if self._formatting_func is None:
            return row
        if "input_ids" in row:
            raise BadRowError("it holds input_ids, to which formatting_func cannot apply")
        return replace(row, values={self.args.dataset_text_field: _format(self._formatting_func, row.values)})

    def _tokenize(self, row: Row, stats: DatasetStats) -> Task[list[TokenSequence]]:
        args = self.args
        if "input_ids" in row:
            return [self._from_input_ids(row)]
        field = args.dataset_text_field
        has_own_field = field in row and field not in ("text", "messages", "prompt", "completion")
        if has_own_field and ("messages" in row or ("prompt" in row and "completion" in row)):
            row.report.warnings.add(f"the chat or the completion is trained, as in TRL, and not {field!r}")

        if "prompt" in row and "completion" in row:
            prompt, completion = get_text(row, "prompt"), get_text(row, "completion")
            stats.notes["with an empty prompt or completion"] += not (prompt and completion)
            trains_prompt = args.completion_only_loss is False
            if not (args.assistant_only_loss or has_weights(completion) or (trains_prompt and has_zero_weight(prompt))):
                (sequence, *branches), _ = yield from self.masks.completion_branches(prompt, completion, row)
                return [sequence.with_loss_from(0) if trains_prompt else sequence, *branches]
            if isinstance(prompt, str) or isinstance(completion, str):
                raise BadRowError(_NEEDS_CHATS)
            row.report.is_corrected |= trains_prompt and has_zero_weight(prompt)
            first = 0 if trains_prompt else len(prompt)
            return (yield from self.masks.assistant_turns(prompt + completion, row, first))

        column = "messages" if "messages" in row else args.dataset_text_field
        if column not in row:
            forms = f"{column!r}, 'messages', 'prompt' with 'completion', or 'input_ids'"
            raise row.missing_column_error(forms, column, "messages", "completion")
        if args.completion_only_loss:
            raise BadRowError("completion_only_loss needs a 'prompt' and a 'completion'")
        content = get_text(row, column)
        if column != args.dataset_text_field and isinstance(content, str):
            raise BadRowError(f"{column!r} must be a list of messages, not text")
        if not (args.assistant_only_loss or has_weights(content)):
            return (yield from self.masks.whole(content, row))
        if isinstance(content, str):
            raise BadRowError(_NEEDS_CHATS)
        return (yield from self.masks.assistant_turns(content, row))

    def _from_input_ids(self, row: Row, reads_masks: bool = True) -> TokenSequence:
        ids = get_token_ids(row, "input_ids", len(self.text.tokenizer))
        if row.lazy_images:
            raise BadRowError("images cannot go with ready input_ids")
        labels = _get_integers(row, "labels", len(ids)) if "labels" in row else ids
        loss_mask = labels != IGNORE_INDEX
        if (labels != ids)[loss_mask].any():
            raise BadRowError(f"each of its 'labels' must be the input id at the same place, or {IGNORE_INDEX}")
        only_completion = self.args.completion_only_loss
        if reads_masks and (only_completion or (only_completion is None and "completion_mask" in row)):
            loss_mask &= _get_integers(row, "completion_mask", len(ids)) != 0
        if reads_masks and (self.args.assistant_only_loss or "assistant_masks" in row):
            loss_mask &= _get_integers(row, "assistant_masks", len(ids)) != 0
        unpadded = _get_integers(row, "attention_mask", len(ids)) != 0 if "attention_mask" in row else slice(None)
        return TokenSequence.of(ids[unpadded], loss_mask[unpadded], columns=row.source_columns)


def _format(function: Formatter, values: Mapping[str, Any]) -> str:
    """Return a row's text, from a function that takes a row or from one that takes a batch of columns."""
    text: object = None
    failure = None
    try:
        if isinstance(text := function(values), str):
            return text
    except Exception as error:
        failure = error
    with suppress(Exception):  # A batch of two tells such a function from one that puts a row's text into a list.
        texts = function({name: [value, value] for name, value in values.items()})
        if isinstance(texts, list) and len(texts) == 2 and isinstance(texts[0], str) and texts != text:
            return texts[0]
    if failure is not None:
        raise BadRowError(f"formatting_func raised {failure!r}") from failure
    raise BadRowError(f"formatting_func must return text, not {json_type_name(text)}")


def get_token_ids(row: Row, column: str, vocab_size: int) -> np.ndarray:
    """Return a column that must hold token ids, [length]."""
    ids = _get_integers(row, column)
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
        raise BadRowError(f"its {column!r} must lie between 0 and {vocab_size - 1}, the tokenizer's last id")
    return ids


def _get_integers(row: Row, column: str, length: int | None = None) -> np.ndarray:
    try:
        values = np.asarray(row[column])
    except ValueError:  # ragged lists
        values = np.zeros(())
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "biu"):
        raise BadRowError(f"{column!r} must be a list of whole numbers")
    if length is not None and len(values) != length:
        raise BadRowError(f"{column!r} has {len(values)} values, but 'input_ids' has {length}")
    return values.astype(np.int64)


def _with_loss(sequences: Iterable[TokenSequence]) -> list[TokenSequence]:
    return [sequence for sequence in sequences if sequence.num_loss_tokens]
