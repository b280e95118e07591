"""Rows that a model is to answer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.config.online import SamplingConfig
from burnish.core.tokens import Span, TokenSequence
from burnish.data.census import Census
from burnish.data.encoder import Encoder
from burnish.data.rows import BadRow, Row
from burnish.data.supervised import truncated
from burnish.data.text import Text, Work, text_in


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    text: Text
    ids: NDArray[np.int32]
    row: Row  # its other columns go to the reward functions
    answered: TokenSequence | None = None  # with the dataset's own completion
    images: tuple[Span, ...] = field(default=(), metadata={"if_any": True})

    @property
    def sequence(self) -> TokenSequence:
        return TokenSequence.trained_from(self.ids, len(self.ids), self.images)


class PromptEncoder(Encoder[Prompt]):
    """A `prompt`, or `messages`, whose last turn is the completion if it is the assistant's."""

    settings = ("max_completion_length", "max_length", "lmbda")

    def __init__(self, processing_class: Any, args: SamplingConfig) -> None:
        super().__init__(processing_class, args)
        longest = getattr(args, "max_length", None)
        self._limit = None if longest is None else longest - args.max_completion_length
        self._needs_answers = getattr(args, "lmbda", 1) < 1

    def encode(self, row: Row, census: Census, training: bool) -> Work[Prompt]:
        text, completion = self._parts(row)
        if not (prompt := (yield from self.text.prompt(text, row))):
            raise BadRow("its prompt is empty")
        whole = None if completion is None else (yield from self.text.completed(text, completion, row))
        kept = truncated(prompt, self._limit, "keep_end")
        answered = None if whole is None else whole[: len(prompt) + self.args.max_completion_length]
        census.keep(range(len(kept) + 1), answered or ())  # with room for one new token
        census.truncate([prompt, whole or ()], [kept, answered or ()])
        return Prompt(text, kept.ids, row, answered, kept.images)

    def sequences(self, item: Prompt) -> dict[str, TokenSequence]:
        return {"prompt": item.sequence} if item.answered is None else {"prompt and answer": item.answered}

    def _parts(self, row: Row) -> tuple[Text, Text | None]:
        if "prompt" in row or "messages" not in row:
            return text_in(row, "prompt"), text_in(row, "completion") if self._needs_answers else None
        chat = text_in(row, "messages")
        if isinstance(chat, str):
            raise BadRow("'messages' must be a list of messages, not text")
        end = len(chat) - (bool(chat) and chat[-1]["role"] == "assistant")
        return chat[:end], chat[end:] if self._needs_answers else None
