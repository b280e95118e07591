"""Rows that a model is to answer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.config.online import SamplingConfig
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import BadRowError, Row
from burnish.data.sequence import ImageSpan, TokenSequence
from burnish.data.sft import truncated
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import Text, Work, text_in


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    text: Text
    ids: NDArray[np.int32]
    row: Row  # its other columns go to the reward functions
    with_answer: TokenSequence | None = None  # with the dataset's own completion
    images: tuple[ImageSpan, ...] = field(default=(), metadata={"if_any": True})

    @property
    def sequence(self) -> TokenSequence:
        return TokenSequence.from_ids(self.ids, len(self.ids), self.images, self.row.source_columns)


class PromptPreprocessor(Preprocessor[Prompt]):
    """A `prompt`, or `messages`, whose last turn is the completion if it is the assistant's."""

    settings = ("max_completion_length", "max_length", "lmbda")

    def __init__(self, processing_class: Any, args: SamplingConfig, keep_columns: bool = False) -> None:
        super().__init__(processing_class, args, keep_columns)
        longest = getattr(args, "max_length", None)
        self._limit = None if longest is None else longest - args.max_completion_length
        self._needs_answers = getattr(args, "lmbda", 1) < 1

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Work[Prompt]:
        text, completion = self._parts(row)
        if not (prompt := (yield from self.text.prompt(text, row))):
            raise BadRowError("its prompt is empty")
        whole = None if completion is None else (yield from self.text.completed(text, completion, row))
        kept = truncated(prompt, self._limit, "keep_end")
        answered = None if whole is None else whole[: len(prompt) + self.args.max_completion_length]
        stats.keep(range(len(kept) + 1), answered or ())  # with room for one new token
        stats.truncate([prompt, whole or ()], [kept, answered or ()])
        return Prompt(text, kept.ids, row, answered, kept.images)

    def sequences(self, item: Prompt) -> dict[str, TokenSequence]:
        return {"prompt": item.sequence} if item.with_answer is None else {"prompt and answer": item.with_answer}

    def _parts(self, row: Row) -> tuple[Text, Text | None]:
        if "prompt" in row or "messages" not in row:
            return text_in(row, "prompt"), text_in(row, "completion") if self._needs_answers else None
        chat = text_in(row, "messages")
        if isinstance(chat, str):
            raise BadRowError("'messages' must be a list of messages, not text")
        end = len(chat) - (bool(chat) and chat[-1]["role"] == "assistant")
        return chat[:end], chat[end:] if self._needs_answers else None
