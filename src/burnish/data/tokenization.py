"""Turns strings and chats into token sequences with loss masks."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from importlib.metadata import version
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from burnish.data.batching import Ids, Request, Result, Task, run_tasks
from burnish.data.chat import ChatTemplate
from burnish.data.checks import RenderChecks, report_missing
from burnish.data.conversation import Conversation
from burnish.data.images import ImageTokenizer, LazyImage
from burnish.data.messages import Chat, Text, prompt_options
from burnish.data.rows import MAX_ROW_CHARS, TOO_LONG, BadRowError, Row
from burnish.data.sequence import ImageSpan, TokenSequence
from burnish.utils import first_line
from burnish.utils.fingerprint import fingerprint

ProcessingClass: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
_SURROGATE = re.compile("[\ud800-\udfff]")


class TextTokenizer:
    """Turns strings and chats into `TokenSequence`s.

    Its methods return a `Task` instead of calling the tokenizer, so that many rows can share one batched call.
    """

    def __init__(self, processing_class: ProcessingClass, template_options: Mapping[str, object] | None = None) -> None:
        self.tokenizer = tokenizer_of(processing_class)
        takes_images = hasattr(processing_class, "image_token") and processing_class is not self.tokenizer
        self._image_tokenizer = ImageTokenizer(processing_class) if takes_images else None
        self.image_token = str(processing_class.image_token) if takes_images else None
        self._video_token = getattr(processing_class, "video_token", None) if takes_images else None
        self.template = ChatTemplate(self.tokenizer, template_options, self.image_token or "")
        self.checks = RenderChecks(self.template)
        self._bos_id, self._eos_id = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        self._eos = self.tokenizer.eos_token or ""

    @cached_property
    def cache_key(self) -> str | None:
        """A digest of everything that decides the ids, or None if that includes the date or Python code."""
        tokenizer = self.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer") or "strftime_now" in str(tokenizer.chat_template):
            return None
        parts = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
        return fingerprint([*parts, tokenizer.split_special_tokens, self.image_token, version("transformers")])

    def run_tasks(self, tasks: Iterable[Task[Result]]) -> list[Result]:
        """Run the tasks side by side, and return their results."""
        return list(run_tasks(self.tokenizer, tasks))

    def conversation(self, chat: Chat, row: Row) -> Conversation:
        """Return a row's chat in the template's form, and report its control tokens."""
        conversation = Conversation.of(chat, row, self.template)
        self.checks.report_control_tokens(conversation)
        return conversation

    def render(self, chat: Chat, row: Row, **options: bool) -> str:
        """Return a chat's text as the template has it, and report what that lacks."""
        conversation = self.conversation(chat, row)
        messages, as_prompt = conversation.messages, options.get("add_generation_prompt", False)
        text = conversation.render(messages, **options)
        report_missing(row, self.checks.missing(conversation, messages, text, as_prompt))
        return text

    def ids(self, text: str, row: Row, add_special_tokens: bool = False) -> Task[Ids]:
        """Return a text's ids, in which an image is one placeholder."""
        if len(text) > MAX_ROW_CHARS:
            raise BadRowError(TOO_LONG)
        if not text.isascii() and _SURROGATE.search(text):
            raise BadRowError("it holds half of a surrogate pair, which is not text")
        if self._video_token is not None and self._video_token in text:
            raise BadRowError(f"it holds {self._video_token}, but videos are not supported")
        return (yield Request(self.frame_images(text, row), add_special_tokens))

    def frame_images(self, text: str, row: Row) -> str:
        """Return a text with what the processor writes around each image, such as line breaks."""
        if not (self.image_token and row.lazy_images):
            return text
        before, _, after = self.image_tokens(row.lazy_images[0])
        return text.replace(self.image_token, before + self.image_token + after)

    def tokenize(self, text: str, row: Row, rendered: bool = False) -> Task[TokenSequence]:
        """Return a text's tokens with no loss. Unless a template `rendered` it, it gets special tokens, never twice."""
        if not rendered:
            self.checks.report_control_tokens_in_text(text, row)
        ids = yield from self.ids(text, row, not rendered)
        if not rendered and ids[:2].tolist() == [self._bos_id] * 2:
            ids = ids[1:]
        if not rendered and ids[-2:].tolist() == [self._eos_id] * 2:
            ids = ids[:-1]
        return self.sequence(ids, np.zeros(len(ids), np.bool_), row)

    def encode_prompt(self, prompt: Text, row: Row) -> Task[TokenSequence]:
        """Return the tokens after which the model is to generate."""
        if not isinstance(prompt, str):
            text = self.render(prompt, row, **prompt_options(prompt))
            return (yield from self.tokenize(text, row, rendered=True))
        sequence = yield from self.tokenize(prompt, row)
        eos_was_added = len(sequence) > 1 and sequence.ids[-1] == self._eos_id and not prompt.endswith(self._eos)
        return sequence[:-1] if eos_was_added else sequence

    def whole(self, text: Text, row: Row) -> Task[TokenSequence]:
        """Return a string that ends in EOS, or a rendered chat, with the loss on all of it."""
        rendered = text.removesuffix(self._eos) + self._eos if isinstance(text, str) else self.render(text, row)
        return (yield from self.tokenize(rendered, row, rendered=not isinstance(text, str))).with_loss_from(0)

    def concatenated(self, prompt: Text, completion: Text) -> Text:
        """Return a prompt followed by its completion."""
        if isinstance(prompt, str) and isinstance(completion, str):
            return prompt + completion
        if isinstance(prompt, str) or isinstance(completion, str):
            raise BadRowError("its prompt and its answer must both be text or both be lists of messages")
        if not completion:
            raise BadRowError("its answer has no messages")
        return prompt + completion

    def sequence(self, ids: Ids, loss_mask: NDArray[np.bool_], row: Row) -> TokenSequence:
        """Replace every placeholder with the tokens of its image. A text may end before the row's last images."""
        spans: list[ImageSpan] = []
        if self.image_token is not None:
            growth = 0
            for position in np.flatnonzero(np.equal(ids, self.tokenizer.convert_tokens_to_ids(self.image_token))):
                if len(spans) == len(row.lazy_images):
                    raise BadRowError(f"it has more placeholders ({self.image_token}) than its {len(spans)} images")
                start, image = int(position) + growth, row.lazy_images[len(spans)]
                _, tokens, _ = self.image_tokens(image)
                ids = np.concatenate([ids[:start], np.array(tokens, np.int32), ids[start + 1 :]])
                loss_mask = np.insert(loss_mask, start, np.zeros(len(tokens) - 1, np.bool_))
                spans.append(ImageSpan(start, start + len(tokens), image))
                growth += len(tokens) - 1
        return TokenSequence.of(ids, loss_mask, spans, row.source_columns)

    def image_tokens(self, image: LazyImage) -> tuple[str, list[int], str]:
        """Return an image's ids from its first special token to its last, between the text that surrounds them."""
        assert self._image_tokenizer is not None
        try:
            ids = self._image_tokenizer.frame(image.size).ids
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise BadRowError(f"the processor refuses its image of {image.size}: {first_line(error)}") from None
        special = [index for index, token in enumerate(ids) if token in self._special_ids] or [0, len(ids) - 1]
        start, stop = special[0], special[-1] + 1
        return self.tokenizer.decode(ids[:start]), ids[start:stop], self.tokenizer.decode(ids[stop:])

    @cached_property
    def _special_ids(self) -> set[int]:
        return {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()}


def tokenizer_of(processing_class: ProcessingClass) -> PreTrainedTokenizerBase:
    """Return a processor's tokenizer, or a tokenizer itself."""
    return getattr(processing_class, "tokenizer", processing_class)


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer puts its BOS token before a text."""
    return tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
