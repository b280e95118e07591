"""Rows as contexts from which activations are taken."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from burnish.config.sae import CaptureConfig
from burnish.data.preference import prompt_and_answers
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import DroppedRow, Row
from burnish.data.sequence import TokenSequence
from burnish.data.sft import token_ids_in
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import Work, text_in


class ContextPreprocessor(Preprocessor[list[TokenSequence]]):
    """No context spans two rows. Its `trained` marks the positions whose activations are kept."""

    settings = ("context_size", "prepend_bos", "exclude_special_tokens")

    def __init__(self, tokenizer: Any, args: CaptureConfig, keep_columns: bool = False) -> None:
        super().__init__(tokenizer, args, keep_columns)
        self._start = [tokenizer.bos_token_id] if args.prepend_bos and tokenizer.bos_token_id is not None else []
        special = {tokenizer.bos_token_id, tokenizer.pad_token_id} - {None}
        self.excluded = sorted(special) if args.exclude_special_tokens else []

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Work[list[TokenSequence]]:
        ids, size = (yield from self._ids(row)), self.args.context_size - len(self._start)
        ids = ids[len(self._start) :] if ids[:1] == self._start else ids
        pieces = [self._context(self._start + ids[start : start + size], row) for start in range(0, len(ids), size)]
        if not (kept := [each for each in pieces if each.num_loss_tokens]):
            raise DroppedRow("with no token to keep")
        stats.keep(*kept)
        return kept

    def sequences(self, item: TokenSequence) -> dict[str, TokenSequence]:
        return {"context": item}

    def rearranges(self, training: bool) -> bool:
        return True

    def arrange(self, entries: Sequence[list[TokenSequence]], training: bool) -> Iterable[TokenSequence]:
        return chain.from_iterable(entries)

    def worth(self, entry: list[TokenSequence]) -> float:
        return sum(each.num_loss_tokens for each in entry)

    def _context(self, ids: list[int], row: Row) -> TokenSequence:
        kept = ~np.isin(ids, self.excluded)
        kept[0] = not self.args.exclude_special_tokens  # in most models its norm is far above all others
        return TokenSequence(np.array(ids, np.int32), kept, columns=row.source_columns)

    def _ids(self, row: Row) -> Work[list[int]]:
        text, field = self.text, self.args.dataset_text_field
        if "input_ids" in row:
            return token_ids_in(row, "input_ids", text.tokenizer).tolist()
        if column := next((name for name in (field, "messages") if name in row), None):
            content = text_in(row, column)
        elif "chosen" in row and "rejected" in row:
            prompt, chosen, _ = prompt_and_answers(row)
            return (yield from text.joined(prompt, chosen, row))[0].ids.tolist()
        elif "prompt" not in row:
            raise row.lacks(f"{field!r}, 'messages', 'prompt' or 'input_ids'", field, "messages")
        elif answer := next((name for name in ("completion", "chosen") if name in row), None):
            content = text.concatenated(text_in(row, "prompt"), text_in(row, answer))
        else:
            content = text_in(row, "prompt")
        found = yield from text.ids(content if isinstance(content, str) else text.render(content, row), row, True)
        return found.ids.tolist()
