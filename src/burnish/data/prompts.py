"""Rows that a model is to answer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.config.online import SamplingConfig
from burnish.core.tokens import TokenSequence
from burnish.data.census import Census
from burnish.data.rows import BadRow, Row
from burnish.data.text import Text, TextEncoder, text_in


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    text: Text
    ids: NDArray[np.int32]
    row: Row  # its other columns go to the reward functions
    answered: TokenSequence | None = None  # with the dataset's own completion


class PromptEncoder:
    """A `prompt`, or `messages`, whose last turn is the completion if it is the assistant's."""

    def __init__(self, tokenizer: Any, args: SamplingConfig, limit: int | None = None, answers: bool = False) -> None:
        self._text = TextEncoder(tokenizer, args.chat_template_kwargs)
        self._new_tokens, self._limit, self._needs_answers = args.max_completion_length, limit, answers

    def __call__(self, rows: Iterable[Row], census: Census, training: bool) -> list[Prompt]:
        prompts = []
        for row in rows:
            with row.blamed():
                text, completion = self._parts(row)
                if not (ids := self._text.prompt(text, row)):
                    raise BadRow("its prompt is empty")
                whole = None if completion is None else self._text.completed(text, completion, row)
            kept = ids[-(self._limit or len(ids)) :]
            answered = None if whole is None else whole[: len(ids) + self._new_tokens]
            prompts.append(Prompt(text, np.array(kept, np.int32), row, answered))
            census.keep([*kept, 0], answered or ())  # with room for one new token
            census.notes["truncated"] += len(kept) < len(ids) or len(answered or ()) < len(whole or ())
        return prompts

    def _parts(self, row: Row) -> tuple[Text, Text | None]:
        if "prompt" in row or "messages" not in row:
            return text_in(row, "prompt"), text_in(row, "completion") if self._needs_answers else None
        chat = text_in(row, "messages")
        if isinstance(chat, str):
            raise BadRow("'messages' must be a list of messages, not text")
        end = len(chat) - (bool(chat) and chat[-1]["role"] == "assistant")
        return chat[:end], chat[end:] if self._needs_answers else None
