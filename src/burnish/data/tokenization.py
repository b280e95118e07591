"""From strings and chats to token ids."""

from collections.abc import Generator, Mapping, Sequence
from functools import cached_property
from importlib.metadata import version
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from burnish.data.chat import IMAGE, MARK, Chat, Template
from burnish.data.images import ImageTokenizer, LazyImage
from burnish.data.rows import LONGEST_ROW, TOO_LONG, BadRowError, Row, kind_of
from burnish.data.sequence import ImageSpan, TokenSequence, common_prefix
from burnish.utils.errors import first_line
from burnish.utils.fingerprint import fingerprint

Text = str | Chat
_Sequence = TypeVar("_Sequence", bound=Text)
Result = TypeVar("Result")
Work = Generator[tuple[str, bool], list[int], Result]  # asks for the ids of a text, with special tokens or without


def text_in(row: Row, column: str) -> Text:
    """A column that must hold a string or a chat."""
    value = row[column]
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise BadRowError(f"{column!r} must be text or a list of messages, not {kind_of(value)}")
    for number, message in enumerate(value, start=1):
        where = f"message {number} of {column!r}"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise BadRowError(f"{where} must be an object with a 'role' and a 'content'")
        content = message.get("content")
        if not isinstance(content, str | list) and not (content is None and message.get("tool_calls")):
            raise BadRowError(f"the 'content' of {where} must be text, not {kind_of(content)}")
    return [{**message, "content": _content(message.get("content"))} for message in value]


def shared_start(first: _Sequence, second: _Sequence) -> _Sequence:
    """The characters or messages with which both begin."""
    pairs = enumerate(zip(first, second, strict=False))
    length = next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
    return first[:length]  # type: ignore[return-value]


def without_images(text: Text) -> Text:
    def words(content: Any) -> str:
        return content if isinstance(content, str) else "".join(each.get("text", "") for each in content)

    return text if isinstance(text, str) else [{**each, "content": words(each["content"])} for each in text]


def _content(content: Any) -> Any:
    """One string, unless it has images."""
    if not isinstance(content, list):
        return content or ""
    parts = [each if each == IMAGE else each.get("text") if isinstance(each, Mapping) else None for each in content]
    if not all(isinstance(each, str) or each == IMAGE for each in parts):
        raise BadRowError("a message has a part that is neither text nor an image")
    if IMAGE not in parts:
        return "".join(map(str, parts))
    return [each if each == IMAGE else {"type": "text", "text": each} for each in parts]


class TextTokenizer:
    """Its methods that tokenize are generators, which ask `together` for ids. So many rows share one call."""

    def __init__(self, processing_class: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self._framing = (
            ImageTokenizer(processing_class)
            if hasattr(processing_class, "image_token") and processing_class is not tokenizer
            else None
        )
        self.placeholder = None if self._framing is None else self._framing.placeholder
        self.render = Template(tokenizer, template_options, self.placeholder).render
        self._start, self._end, self._end_text = (
            tokenizer.bos_token_id,
            tokenizer.eos_token_id,
            tokenizer.eos_token or "",
        )
        self._video = getattr(processing_class, "video_token", None) if self._framing else None

    @cached_property
    def key(self) -> str | None:
        """A digest of all that decides the ids; None if that includes the date or Python code."""
        tokenizer = self.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer") or "strftime_now" in str(tokenizer.chat_template):
            return None
        parts = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
        return fingerprint([*parts, tokenizer.split_special_tokens, self.placeholder, version("transformers")])

    def together(self, works: Sequence[Work[Any]]) -> list[Any]:
        """The result of each."""
        results: list[Any] = [None] * len(works)
        answers: dict[int, Any] = dict.fromkeys(range(len(works)))
        while answers:
            asked: tuple[dict[int, str], ...] = ({}, {})  # without and with the tokenizer's special tokens
            for index, answer in answers.items():
                try:
                    text, adds_special = works[index].send(answer)
                    asked[adds_special][index] = text
                except StopIteration as stop:
                    results[index] = stop.value
            answers = {}
            for adds_special, texts in filter(itemgetter(1), zip((False, True), asked, strict=True)):
                options = {"add_special_tokens": adds_special, "return_attention_mask": False, "verbose": False}
                answers |= zip(texts, self.tokenizer(list(texts.values()), **options)["input_ids"], strict=True)
        return results

    def ids(self, text: str, row: Row, rendered: bool = False) -> Work[TokenSequence]:
        """A chat template writes its own special tokens; other text gets the tokenizer's, but never twice."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRowError("it holds half of a surrogate pair, which is not text") from None
        if len(text) > LONGEST_ROW:
            raise BadRowError(TOO_LONG)
        if self._video is not None and self._video in text:
            raise BadRowError(f"it holds {self._video}, but videos are not supported")
        if self.placeholder and row.lazy_images:
            before, _, after = self._frame(row.lazy_images[0])
            text = text.replace(self.placeholder, before + self.placeholder + after)
        ids = yield text, not rendered
        if not rendered and ids[:2] == [self._start] * 2:
            del ids[0]
        if not rendered and ids[-2:] == [self._end] * 2:
            del ids[-1]
        return self.framed(ids, np.zeros(len(ids), np.bool_), row)

    def framed(self, ids: Sequence[int], trained: Any, row: Row) -> TokenSequence:
        """With each placeholder grown to the tokens of its image. A text may end before the row's last images."""
        if self._framing is None:
            return TokenSequence.of(ids, trained, columns=row.source_columns)
        token = self.tokenizer.convert_tokens_to_ids(self.placeholder)
        grown, mask, spans = list[int](), list[bool](), list[ImageSpan]()
        for each, is_trained in zip(ids, trained, strict=True):
            part = [each]
            if each == token:
                if len(spans) == len(row.lazy_images):
                    raise BadRowError(f"it has more placeholders ({self.placeholder}) than its {len(spans)} images")
                part = self._frame(row.lazy_images[len(spans)])[1]
                spans.append(ImageSpan(len(grown), len(grown) + len(part), row.lazy_images[len(spans)]))
            grown += part
            mask += [is_trained] * len(part)
        return TokenSequence.of(grown, mask, spans, row.source_columns)

    def ended(self, text: str) -> str:
        return text if text.endswith(self._end_text) else text + self._end_text

    def prompt(self, prompt: Text, row: Row) -> Work[TokenSequence]:
        """The tokens after which a model is to write."""
        if not isinstance(prompt, str):
            return (yield from self.ids(self._opening(prompt, row), row, rendered=True))
        found = yield from self.ids(prompt, row)
        is_added = len(found) > 1 and found.ids[-1] == self._end and self.ended(prompt) != prompt
        return found[:-1] if is_added else found

    def whole(self, text: Text, row: Row) -> Work[TokenSequence]:
        if isinstance(text, str):
            return (yield from self.ids(self.ended(text), row)).with_loss_from(0)
        return (yield from self.ids(self.render(text, row), row, rendered=True)).with_loss_from(0)

    def completed(self, prompt: Text, completion: Text, row: Row) -> Work[TokenSequence]:
        found, start = yield from self.joined(prompt, completion, row)
        return found.with_loss_from(start)

    def joined(self, prompt: Text, completion: Text, row: Row) -> Work[tuple[TokenSequence, int]]:
        """Both tokenized together, and the place of the first token that differs from the prompt's own."""
        whole = self.concatenated(prompt, completion)
        if isinstance(whole, str):
            before, after = (yield from self.prompt(prompt, row)), (yield from self.ids(self.ended(whole), row))
        else:
            texts = self._before_and_after(whole, len(prompt), row)
            before, after = (yield from self.ids(texts[0], row, True)), (yield from self.ids(texts[1], row, True))
        return after, common_prefix(before.ids, after.ids)

    def concatenated(self, prompt: Text, completion: Text) -> Text:
        if isinstance(prompt, str) and isinstance(completion, str):
            return prompt + completion
        if isinstance(prompt, str) or isinstance(completion, str):
            raise BadRowError("its prompt and its answer must both be text or both be lists of messages")
        if not completion:
            raise BadRowError("its answer has no messages")
        return prompt + completion

    def _opening(self, prompt: Chat, row: Row) -> str:
        if prompt and prompt[-1]["role"] == "assistant":
            return self.render(prompt, row, continue_final_message=True)
        return self.render(prompt, row, add_generation_prompt=True)

    def _before_and_after(self, chat: Chat, start: int, row: Row) -> tuple[str, str]:
        """The text of a chat's prompt, and that of the prompt with the answer, which is from `start` on."""
        prompt, after = chat[:start], self.render(chat, row)
        if prompt:
            before = self.render(prompt, row, add_generation_prompt=True)
            if after.startswith(before):
                return before, after
            history = shared_start(before, self.render(prompt, row))
            if after.startswith(history):
                return before, after
        # The template rewrites the prompt once an answer follows, so find the answer by standing in for it.
        stand_in = self.render([*prompt, {"role": chat[start]["role"], "content": MARK}], row)
        lead = shared_start(stand_in.rpartition(MARK)[0], after)
        before = before if prompt else lead
        return before, before + after[len(lead) :]

    def _frame(self, picture: LazyImage) -> tuple[str, list[int], str]:
        """The ids from its first special token to its last, and the text around, which may merge with the row's."""
        assert self._framing is not None
        try:
            ids = self._framing.frame(picture.size).ids
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise BadRowError(f"the processor refuses its image of {picture.size}: {first_line(error)}") from None
        special = [index for index, each in enumerate(ids) if each in self._special] or [0, len(ids) - 1]
        first, stop = special[0], special[-1] + 1
        return self.tokenizer.decode(ids[:first]), ids[first:stop], self.tokenizer.decode(ids[stop:])

    @cached_property
    def _special(self) -> set[int]:
        return {index for index, each in self.tokenizer.added_tokens_decoder.items() if each.content.strip()}
