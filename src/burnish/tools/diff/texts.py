"""The rows of a diff: a random sample of them, as contexts to score and as prompts to answer."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from burnish.config.inference import EvalConfig
from burnish.config.sae import CaptureConfig, DiffConfig
from burnish.data.batching import Task
from burnish.data.contexts import ContextPreprocessor
from burnish.data.evaluation import EvalPreprocessor, as_question, find_texts
from burnish.data.prompts import Prompt, PromptPreprocessor
from burnish.data.rows import DroppedRow, Row, RowReport
from burnish.data.sequence import TokenSequence
from burnish.data.sources import as_mixture, open_source
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import adds_bos
from burnish.models.tokenizer import Tokenizer
from burnish.utils import InputError, logger, plural
from burnish.utils.seeds import derive_seed, permutation

Item = TypeVar("Item")
_MAX_ROWS, _FIRST_ROWS = 10_000, 3


class _Contexts(ContextPreprocessor):
    """A context's `loss_mask` marks the tokens whose prediction is scored."""

    def __init__(self, tokenizer: Tokenizer, args: CaptureConfig, whole: bool) -> None:
        super().__init__(tokenizer, args)
        settings = EvalConfig(columns=args.columns, dataset_text_field=args.dataset_text_field)
        self._references = None if whole else EvalPreprocessor(tokenizer, settings, None)

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[list[TokenSequence]]:
        has_mask = "input_ids" in row and any(name in row for name in ("labels", "completion_mask", "assistant_masks"))
        if self._references is None or not (has_mask or find_texts(row, self._text_field).get("prompt")):
            return [context.with_loss_from(1) for context in (yield from super().encode(row, stats, training))]
        try:
            references = (yield from self._references.encode(row, stats, training)).references
        except DroppedRow:  # It has only a prompt.
            stats.kept += 1
            return []
        size = self.args.context_size
        windows = (each[start : start + size] for each in references for start in range(0, len(each), size))
        return [TokenSequence.of(window.ids, window.loss_mask) for window in windows if window.loss_mask[1:].any()]


class _PromptFinder(PromptPreprocessor):
    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[Prompt]:
        if not (texts := find_texts(row, self._text_field)).get("prompt"):
            raise DroppedRow("without a prompt")
        return (yield from super().encode(as_question(row, texts), stats, training))


class RowSample:
    """A random sample of a dataset's rows, or the first rows of a stream. `role` is its name in messages."""

    problem = ""  # the error of the first prompt that cannot be used

    def __init__(self, dataset: object, role: str, tokenizer: Tokenizer, args: DiffConfig) -> None:
        self._role, self._tokenizer, self._args = role, tokenizer, args
        settings = EvalConfig(columns=args.columns, dataset_text_field=args.dataset_text_field, skip_bad_rows=True)
        self._prompt_finder = _PromptFinder(tokenizer, settings)
        names, order = self._prompt_finder.formats.names, random.Random(derive_seed(args.seed, role))
        sources = [open_source(part, role, "train", names, args.encoding) for part in as_mixture(dataset).datasets]
        parts = (each.rows if each.is_local or not each.is_stream else islice(each.rows, _MAX_ROWS) for each in sources)
        rows = (replace(row, values=copy(row.values)) for row in chain.from_iterable(parts))  # It may be reused.
        sample = heapq.nsmallest(_MAX_ROWS, enumerate(rows), key=lambda row: order.random() * (row[0] >= _FIRST_ROWS))
        self._rows = [row for _, row in sorted(sample, key=lambda row: row[0])]
        if not self._rows:
            raise InputError(f"{sources[0].name} has no rows.")

    def first_prompts(self) -> list[np.ndarray]:
        """Return those of the dataset's first rows, which a user will recognize."""
        prompts = self._prompt_finder.entries(_fresh(self._rows[:_FIRST_ROWS]), DatasetStats(""), False)
        return [prompt.ids for prompt in prompts if len(prompt.ids) < self._args.context_size]

    def prompts(self) -> tuple[list[Prompt], float]:
        """Return the distinct prompts that fit a context, shuffled, and the share of the rows that have a prompt."""
        prompts = list(self._prompt_finder.entries(_fresh(self._rows), stats := DatasetStats(""), False))
        self.problem = stats.bad[0] if stats.bad else ""
        if prompts and stats.skipped:
            logger.warning(f"No answer is sampled for {plural(stats.skipped, 'row')}. The first is {self.problem}")
        found = {each.ids.tobytes(): each for each in self._shuffled(prompts)}
        kept = [prompt for prompt in found.values() if len(prompt.ids) < self._args.context_size]
        if len(kept) < len(found):
            problem = f"{plural(len(found) - len(kept), 'prompt')} of {len(found):,} cannot be answered"
            logger.warning(f"{problem} within context_size={self._args.context_size}, nor searched for triggers.")
        return kept, len(prompts) / len(self._rows)

    def contexts(self, tokens: int, whole: bool) -> list[TokenSequence]:
        """Return about `tokens` tokens of distinct contexts. Unless they are scored `whole`, prompts are not."""
        names = ("context_size", "skip_bad_rows", "dataset_text_field", "columns")
        settings = {name: getattr(self._args, name) for name in names}
        capture = CaptureConfig(prepend_bos=adds_bos(self._tokenizer), **settings)
        stats = DatasetStats(self._role)
        entries = list(_Contexts(self._tokenizer, capture, whole).entries(_fresh(self._rows), stats, False))
        stats.report()
        distinct: dict[bytes, TokenSequence] = {}
        for context in self._shuffled(list(chain.from_iterable(entries))):
            if tokens > 0 and distinct.setdefault(context.ids.tobytes(), context) is context:
                tokens -= len(context)
        return list(distinct.values())

    def _shuffled(self, items: Sequence[Item]) -> list[Item]:
        return [items[index] for index in permutation(len(items), self._args.seed, self._role).tolist()]


def _fresh(rows: Iterable[Row]) -> Iterator[Row]:
    return (replace(row, report=RowReport()) for row in rows)


def count_tokens(contexts: Sequence[TokenSequence]) -> int:
    """Return the number of tokens in all the contexts."""
    return sum(map(len, contexts))
