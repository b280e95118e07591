"""The preprocessor that cuts rows into the contexts from which activations are taken."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from burnish.config.sae import CaptureConfig
from burnish.data.batching import Task
from burnish.data.messages import get_text
from burnish.data.preference import prompt_and_answers
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import DroppedRow, Row
from burnish.data.sequence import TokenSequence
from burnish.data.sft import get_token_ids
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import ProcessingClass


class ContextPreprocessor(Preprocessor[list[TokenSequence]]):
    """Cuts rows into contexts of at most `context_size` tokens.

    No context spans two rows. A context's `loss_mask` marks the positions whose activations are kept.
    """

    cache_fields = ("context_size", "prepend_bos", "exclude_special_tokens")

    def __init__(self, tokenizer: ProcessingClass, args: CaptureConfig) -> None:
        super().__init__(tokenizer, args)
        self._bos = [tokenizer.bos_token_id] if args.prepend_bos and tokenizer.bos_token_id is not None else []
        special = {tokenizer.bos_token_id, tokenizer.pad_token_id} - {None}
        self.excluded = sorted(special) if args.exclude_special_tokens else []

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[list[TokenSequence]]:
        ids = yield from self._tokenize(row)
        size = self.args.context_size - len(self._bos)
        contexts = []
        for start in range(1 if self._bos and ids[:1].tolist() == self._bos else 0, len(ids), size):
            context = np.array(self._bos + ids[start : start + size].tolist(), np.int32)
            mask = ~np.isin(context, self.excluded)
            mask[0] = not self.args.exclude_special_tokens  # in most models the first norm is far above all others
            if mask.any():
                contexts.append(TokenSequence(context, mask, columns=row.source_columns))
        if not contexts:
            raise DroppedRow("with no token to keep")
        stats.record_kept(list(map(len, contexts)))
        return contexts

    def sequences(self, example: TokenSequence) -> dict[str, TokenSequence]:
        return {"context": example}

    def rearranges(self, training: bool) -> bool:
        return True

    def arrange(self, entries: Sequence[list[TokenSequence]], training: bool) -> Iterable[TokenSequence]:
        return chain.from_iterable(entries)

    def min_examples(self, entry: list[TokenSequence]) -> float:
        return sum(context.num_loss_tokens for context in entry)

    def _tokenize(self, row: Row) -> Task[np.ndarray]:
        field = self.args.dataset_text_field
        if "input_ids" in row:
            return get_token_ids(row, "input_ids", len(self.text.tokenizer))
        if field in row or "messages" in row:
            content = get_text(row, field if field in row else "messages")
        elif "chosen" in row and "rejected" in row:
            prompt, chosen, _ = prompt_and_answers(row)
            return (yield from self.masks.completion(prompt, chosen, row))[0].ids
        elif "prompt" not in row:
            raise row.missing_column_error(f"{field!r}, 'messages', 'prompt' or 'input_ids'", field, "messages")
        elif completions := [name for name in ("completion", "chosen") if name in row]:
            content = self.text.concatenated(get_text(row, "prompt"), get_text(row, completions[0]))
        else:
            content = get_text(row, "prompt")
        if isinstance(content, str):
            self.text.checks.report_control_tokens_in_text(content, row)
        text = content if isinstance(content, str) else self.text.render(content, row)
        return (yield from self.text.tokenize(text, row, rendered=True)).ids
