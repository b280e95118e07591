"""Rows as contexts from which activations are taken."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from burnish.config.sae import CaptureConfig
from burnish.core.tokens import TokenSequence
from burnish.data.census import Census
from burnish.data.rows import Row
from burnish.data.supervised import token_ids_in
from burnish.data.text import TextEncoder, text_in


class ContextEncoder:
    """No context spans two rows. Its `trained` marks the positions whose activations are kept."""

    def __init__(self, tokenizer: Any, args: CaptureConfig) -> None:
        self._text, self._args = TextEncoder(tokenizer), args
        self._start = [tokenizer.bos_token_id] if args.prepend_bos and tokenizer.bos_token_id is not None else []
        special = {tokenizer.bos_token_id, tokenizer.pad_token_id} - {None}
        self.excluded = sorted(special) if args.exclude_special_tokens else []

    def __call__(self, rows: Iterable[Row], census: Census, training: bool) -> list[TokenSequence]:
        contexts = []
        size = self._args.context_size - len(self._start)
        for row in rows:
            with row.blamed():
                ids = self._ids(row)
            ids = ids[len(self._start) :] if ids[:1] == self._start else ids
            pieces = [self._context(self._start + ids[start : start + size]) for start in range(0, len(ids), size)]
            if kept := [each for each in pieces if each.trained_count]:
                contexts += kept
                census.keep(*kept)
            else:
                census.dropped["with no token to keep"] += 1
        return contexts

    def _context(self, ids: list[int]) -> TokenSequence:
        kept = ~np.isin(ids, self.excluded)
        kept[0] = not self._args.exclude_special_tokens  # in most models its norm is far above all others
        return TokenSequence(np.array(ids, np.int32), kept)

    def _ids(self, row: Row) -> list[int]:
        text, field = self._text, self._args.dataset_text_field
        if "input_ids" in row:
            return token_ids_in(row, "input_ids", text.tokenizer).tolist()
        if column := next((name for name in (field, "messages") if name in row), None):
            content = text_in(row, column)
        elif "prompt" not in row:
            raise row.lacks(f"{field!r}, 'messages', 'prompt' or 'input_ids'", field, "messages")
        elif answer := next((name for name in ("completion", "chosen") if name in row), None):
            content = text.concatenated(text_in(row, "prompt"), text_in(row, answer))
        else:
            content = text_in(row, "prompt")
        return text.ids(content if isinstance(content, str) else text.render(content, row), rendered=True)
