"""Turns strings and chats into token sequences with loss masks."""

import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from os.path import commonprefix
from typing import Any, TypeAlias, TypeVar

import numpy as np
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from burnish.data.chat import SENTINEL, Chat, ChatTemplate
from burnish.data.images import ImageTokenizer, LazyImage
from burnish.data.rows import MAX_ROW_CHARS, TOO_LONG, BadRowError, Row
from burnish.data.sequence import ImageSpan, TokenSequence, common_prefix
from burnish.utils import first_line
from burnish.utils.fingerprint import fingerprint

ProcessingClass: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
Text = str | Chat
Result = TypeVar("Result")
Task = Generator[tuple[str, bool], list[int], Result]  # yields (text, add_special_tokens) and is sent the text's ids
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


def without_images(text: Text) -> Text:
    """Return a string as it is, and a chat with only the text of its messages."""

    def join(content: str | list[dict[str, str]]) -> str:
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    return text if isinstance(text, str) else [{**message, "content": join(message["content"])} for message in text]


def has_weights(text: Text) -> bool:
    """Return whether a chat uses OpenAI's `weight`, which is 0 on an assistant message that is only context."""
    weights = [] if isinstance(text, str) else [turn["weight"] for turn in text if turn.get("weight") is not None]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRowError("a message's 'weight' must be 0 or 1")
    return bool(weights)


class TextTokenizer:
    """Its methods return a `Task` instead of calling the tokenizer, so that many rows can share one batched call."""

    def __init__(self, processing_class: ProcessingClass, template_options: Mapping[str, object] | None = None) -> None:
        self.tokenizer = getattr(processing_class, "tokenizer", processing_class)
        takes_images = hasattr(processing_class, "image_token") and processing_class is not self.tokenizer
        self._image_tokenizer = ImageTokenizer(processing_class) if takes_images else None
        self.image_token = str(processing_class.image_token) if takes_images else None
        self._video_token = getattr(processing_class, "video_token", None) if takes_images else None
        self.render = ChatTemplate(self.tokenizer, template_options or {}, self.image_token or "").render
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

    def together(self, tasks: Sequence[Task[Result]]) -> list[Result]:
        """Run the tasks side by side, tokenizing their texts in batches, and return their results."""
        results = {}
        replies: dict[int, Any] = dict.fromkeys(range(len(tasks)))
        while replies:
            requests: dict[bool, dict[int, str]] = {}
            for index, reply in replies.items():
                try:
                    text, add_special_tokens = tasks[index].send(reply)
                    requests.setdefault(add_special_tokens, {})[index] = text
                except StopIteration as stop:
                    results[index] = stop.value
            replies = {}
            for add_special_tokens, texts in sorted(requests.items()):
                options = {"add_special_tokens": add_special_tokens, "return_attention_mask": False, "verbose": False}
                replies |= zip(texts, self.tokenizer(list(texts.values()), **options)["input_ids"], strict=True)
        return [results[index] for index in range(len(tasks))]

    def tokenize(self, text: str, row: Row, rendered: bool = False) -> Task[TokenSequence]:
        """Return a text's tokens with no loss. Unless a template `rendered` it, it gets special tokens, never twice."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRowError("it holds half of a surrogate pair, which is not text") from None
        if len(text) > MAX_ROW_CHARS:
            raise BadRowError(TOO_LONG)
        if self._video_token is not None and self._video_token in text:
            raise BadRowError(f"it holds {self._video_token}, but videos are not supported")
        if self.image_token and row.lazy_images:
            before, _, after = self._image_tokens(row.lazy_images[0])
            text = text.replace(self.image_token, before + self.image_token + after)
        ids = yield text, not rendered
        if not rendered and ids[:2] == [self._bos_id] * 2:
            del ids[0]
        if not rendered and ids[-2:] == [self._eos_id] * 2:
            del ids[-1]
        return self._expand_images(ids, np.zeros(len(ids), np.bool_), row)

    def encode_prompt(self, prompt: Text, row: Row) -> Task[TokenSequence]:
        """Return the tokens after which the model is to generate."""
        if not isinstance(prompt, str):
            continues = bool(prompt) and prompt[-1]["role"] == "assistant"
            options = {"continue_final_message" if continues else "add_generation_prompt": True}
            return (yield from self.tokenize(self.render(prompt, row, **options), row, rendered=True))
        sequence = yield from self.tokenize(prompt, row)
        eos_was_added = len(sequence) > 1 and sequence.ids[-1] == self._eos_id and not prompt.endswith(self._eos)
        return sequence[:-1] if eos_was_added else sequence

    def whole(self, text: Text, row: Row) -> Task[TokenSequence]:
        """Return a string that ends in EOS, or a rendered chat, with the loss on all of it."""
        rendered = text.removesuffix(self._eos) + self._eos if isinstance(text, str) else self.render(text, row)
        return (yield from self.tokenize(rendered, row, rendered=not isinstance(text, str))).with_loss_from(0)

    def encode_completion(self, prompt: Text, completion: Text, row: Row) -> Task[tuple[TokenSequence, int]]:
        """Tokenize both together. Also return where the loss starts: at the first token that the prompt alone lacks."""
        full = self.concatenated(prompt, completion)
        if isinstance(full, str):
            prefix = yield from self.encode_prompt(prompt, row)
            sequence = yield from self.whole(full, row)
        else:
            prompt_text, full_text = self._render_turn(full, len(prompt), row)
            prefix = yield from self.tokenize(prompt_text, row, rendered=True)
            sequence = yield from self.tokenize(full_text, row, rendered=True)
        start = common_prefix(prefix.ids, sequence.ids)
        return sequence.with_loss_from(start), start

    def encode_assistant_turns(self, chat: Chat, row: Row, first: int = 0) -> Task[list[TokenSequence]]:
        """Return sequences that train every assistant message from index `first` on once, in its true context.

        That is one sequence, unless the template rewrites earlier turns, for instance by removing their reasoning.
        """
        if first == 0 and not has_weights(chat) and _GENERATION_TAG.search(str(self.tokenizer.chat_template)):
            encoded = self.render(chat, row, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
            return [self._expand_images(encoded["input_ids"], encoded["assistant_masks"], row)]
        sequences: list[TokenSequence] = []
        for index in range(first, len(chat)):
            if chat[index]["role"] == "assistant" and chat[index].get("weight") != 0:
                turn, _ = yield from self.encode_completion(chat[:index], [chat[index]], row)
                if sequences and common_prefix(sequences[-1].ids, turn.ids) == len(sequences[-1]):
                    earlier = sequences.pop().loss_mask
                    turn = replace(turn, loss_mask=turn.loss_mask | np.pad(earlier, (0, len(turn) - len(earlier))))
                sequences.append(turn)
        return sequences

    def concatenated(self, prompt: Text, completion: Text) -> Text:
        """Return a prompt followed by its completion."""
        if isinstance(prompt, str) and isinstance(completion, str):
            return prompt + completion
        if isinstance(prompt, str) or isinstance(completion, str):
            raise BadRowError("its prompt and its answer must both be text or both be lists of messages")
        if not completion:
            raise BadRowError("its answer has no messages")
        return prompt + completion

    def _render_turn(self, chat: Chat, start: int, row: Row) -> tuple[str, str]:
        """Return the text of the prompt `chat[:start]`, and the text of the prompt with its completion."""
        prompt = chat[:start]
        full = self.render(chat, row)
        if prompt:
            prefix = self.render(prompt, row, add_generation_prompt=True)
            if full.startswith(prefix) or full.startswith(commonprefix([prefix, self.render(prompt, row)])):  # noqa: RUF071
                return prefix, full
        # The template rewrites the prompt once a completion follows, so a sentinel finds where that starts.
        probe = self.render([*prompt, {"role": chat[start]["role"], "content": SENTINEL}], row)
        lead = commonprefix([probe.rpartition(SENTINEL)[0], full])  # noqa: RUF071
        prefix = prefix if prompt else lead
        return prefix, prefix + full[len(lead) :]

    def _expand_images(self, ids: list[int], loss_mask: np.ndarray | list[int], row: Row) -> TokenSequence:
        """Replace every placeholder with the tokens of its image. A text may end before the row's last images."""
        spans: list[ImageSpan] = []
        if self.image_token is not None:
            ids, loss_mask = list(ids), list(loss_mask)
            growth = 0
            for position in np.flatnonzero(np.equal(ids, self.tokenizer.convert_tokens_to_ids(self.image_token))):
                if len(spans) == len(row.lazy_images):
                    raise BadRowError(f"it has more placeholders ({self.image_token}) than its {len(spans)} images")
                start, image = int(position) + growth, row.lazy_images[len(spans)]
                _, tokens, _ = self._image_tokens(image)
                ids[start : start + 1] = tokens
                loss_mask[start : start + 1] = [False] * len(tokens)
                spans.append(ImageSpan(start, start + len(tokens), image))
                growth += len(tokens) - 1
        return TokenSequence.of(ids, loss_mask, spans, row.source_columns)

    def _image_tokens(self, image: LazyImage) -> tuple[str, list[int], str]:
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
