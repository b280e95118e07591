"""The preprocessor for prompts that a model is to complete."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from burnish.data.batching import Task
from burnish.data.messages import Text, get_text, split_last_answer
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import BadRowError, Row
from burnish.data.sequence import ImageSpan, TokenSequence
from burnish.data.stats import DatasetStats


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """An example of an online method: a row, and the tokens after which the model generates."""

    text: Text
    ids: NDArray[np.int32]  # [length]
    row: Row  # its other columns go to the reward functions
    with_answer: TokenSequence | None = None  # the prompt with the dataset's own completion, for distillation
    images: tuple[ImageSpan, ...] = field(default=(), metadata={"if_any": True})

    @property
    def sequence(self) -> TokenSequence:
        """The prompt's tokens, with no loss on any of them."""
        return TokenSequence.from_ids(self.ids, len(self.ids), self.images, self.row.source_columns)


class PromptPreprocessor(Preprocessor[Prompt]):
    """Reads a `prompt`, or `messages`, whose last turn is the completion if it is the assistant's."""

    cache_fields = ("max_completion_length", "max_length", "lmbda")

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[Prompt]:
        text, completion = self._prompt_and_completion(row)
        prompt = yield from self.text.encode_prompt(text, row)
        if not prompt:
            raise BadRowError("its prompt is empty")
        full = None if completion is None else (yield from self.masks.completion(text, completion, row))[0]
        max_length = getattr(self.args, "max_length", None)
        kept = prompt.truncate(max_length and max_length - self.args.max_completion_length, "keep_end")
        completed = None if full is None else full[: len(prompt) + self.args.max_completion_length]
        lengths = [len(kept) + 1, len(completed or ())]  # with room for one new token
        stats.record_kept(lengths, [prompt, full or ()], [kept, completed or ()])
        return Prompt(text, kept.ids, row, completed, kept.images)

    def sequences(self, example: Prompt) -> dict[str, TokenSequence]:
        return {"prompt and answer": example.with_answer} if example.with_answer else {"prompt": example.sequence}

    def _prompt_and_completion(self, row: Row) -> tuple[Text, Text | None]:
        needs_completion = getattr(self.args, "lmbda", 1) < 1  # distillation then trains on it in some steps
        if "prompt" in row or "messages" not in row:
            return get_text(row, "prompt"), get_text(row, "completion") if needs_completion else None
        chat = get_text(row, "messages")
        if isinstance(chat, str):
            raise BadRowError("'messages' must be a list of messages, not text")
        prompt, completion = split_last_answer(chat)
        return prompt, completion if needs_completion else None
