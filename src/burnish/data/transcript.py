"""The text of an episode: what a turn's tokens say, and which tokens come between it and the next turn."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from burnish.data.chat import SENTINEL, any_of, probe_message, shared_length
from burnish.data.control_tokens import ControlTokens
from burnish.data.conversation import Conversation
from burnish.data.images import LazyImage, attach_images
from burnish.data.messages import (
    END_THINK,
    IMAGE_PART,
    REASONING_FIELDS,
    THINK,
    Chat,
    Message,
    prompt_options,
    reasoning_field,
    split_last_answer,
)
from burnish.data.response_templates import PARSE_ERRORS, ResponseFormat
from burnish.data.rows import BadRowError, Row
from burnish.data.sequence import TokenSequence
from burnish.data.tokenization import TextTokenizer

_RESULT = f"{SENTINEL}result"
_PREFIX_TOKENS = 4096  # The parser needs a prompt only from its last header on.


class Content(NamedTuple):
    """What a tool or an environment has returned, in the form that a template renders safely."""

    value: str | list[Message]
    images: tuple[LazyImage, ...] = ()


class Continuation(NamedTuple):
    """The tokens that come between one turn of an episode and the next."""

    results: TokenSequence  # the results and the template's text around them
    context: TokenSequence | None  # all that the next turn follows, if the template has rewritten what came before


class ToolChat:
    """What all the episodes of a run need to read turns and to render results."""

    def __init__(self, text: TextTokenizer, eos_ids: Collection[int]) -> None:
        self.text, self.template, self.tokenizer = text, text.template, text.tokenizer
        self.control_tokens, self.eos_ids = ControlTokens(self.tokenizer), eos_ids
        self.turn_ends = any_of(self.tokenizer.convert_ids_to_tokens(self.template.stop_token_ids))
        self.knows_reasoning = any(word in self.template.source for word in ("think", "THINK", "reasoning"))

    def parse(self, ids: list[int], prefix: list[int], tools: Sequence[object]) -> tuple[Message, bool]:
        """Return a turn as a message, and whether it holds a call that cannot be read."""
        try:
            message = self.tokenizer.parse_response(ids, prefix=prefix[-_PREFIX_TOKENS:], tools=list(tools))
            for call in message.get("tool_calls") or ():
                function = call.get("function", call)
                if not isinstance(function["name"], str):
                    raise TypeError("The name of a tool must be a string.")
                function["arguments"] = {} if function.get("arguments") is None else function["arguments"]
            json.dumps(message, ensure_ascii=False, default=str).encode()  # JSON can escape half a surrogate pair.
        except PARSE_ERRORS:
            content = self.tokenizer.decode(ids, skip_special_tokens=True)
            return {"role": "assistant", "content": content}, self._call_marker in self.tokenizer.decode(ids)
        content = message.get("content") or ""
        if ids and ids[-1] in self.eos_ids and isinstance(content, str):
            content = content.removesuffix(self.tokenizer.decode(ids[-1:]))
        has_unread_call = bool(self._call_marker) and self._call_marker in str(content)
        return {"role": "assistant"} | message | {"content": content}, has_unread_call

    def content(self, value: object) -> Content:
        """Return text, or a list of text and image parts, with its control tokens escaped."""
        if not is_multipart(value):
            return Content(self.control_tokens.escape(str(value)))
        assert isinstance(value, list)
        texts = [""]  # Neighbors are joined first, since each could hold half of a control token.
        for part in value:
            texts[-1:] = [texts[-1] + part["text"]] if part["type"] == "text" else [texts[-1], ""]
        if len(texts) == 1:
            return self.content(texts[0])
        images = [part["image"] for part in value if part["type"] == "image"]
        row = attach_images(
            Row({"prompt": [probe_message("user")], "images": images}, ""), self.text.image_token, False, ""
        )
        parts = [{"type": "text", "text": self.control_tokens.escape(text)} for text in texts]
        joined = [each for part in parts for each in (IMAGE_PART, part) if each.get("text") != ""]
        return Content(joined[1:], row.lazy_images)

    def encode(self, text: str, row: Row, is_start: bool) -> TokenSequence:
        """Return the tokens of rendered text whose images are those of `row`."""
        ids = np.array(self.control_tokens.encode(self.text.frame_images(text, row), is_start), np.int32)
        return self.text.sequence(ids, np.zeros(len(ids), np.bool_), row)

    @cached_property
    def _call_marker(self) -> str:
        return ResponseFormat(self.template).call_marker


def is_multipart(value: object) -> bool:
    """Return whether a value is a list of text parts and of PIL images, as a chat has them. No file is ever opened."""
    kinds = {"text": str, "image": Image.Image}

    def is_part(part: Any) -> bool:
        kind = part.get("type") if isinstance(part, Mapping) else None
        return isinstance(kind, str) and kind in kinds and isinstance(part.get(kind), kinds[kind])

    return isinstance(value, list) and bool(value) and all(map(is_part, value))


def text_of(value: Any) -> str:
    """Return what a tool has returned as text, without its images."""
    return "".join(part.get("text", "") for part in value) if is_multipart(value) else str(value)


def append_content(content: str | list[Message], more: str | list[Message]) -> str | list[Message]:
    """Return a message's content followed by more. Two strings stay a string."""
    if isinstance(content, str) and isinstance(more, str):
        return content + more
    parts = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in (content, more))
    return [part for some in parts for part in some]


class Transcript:
    """One episode as its template renders it. `row` has the episode's tools and the images of `prompt`."""

    def __init__(self, chat: ToolChat, prompt: Chat, row: Row) -> None:
        self._chat, self._conversation = chat, Conversation.of(prompt, row, chat.template)
        messages = self._conversation.messages
        self._text: str = self._conversation.render(messages, **prompt_options(messages))
        self._messages, _ = split_last_answer(messages)  # The parser makes a begun answer a part of the first turn.

    def tokens(self) -> TokenSequence:
        """Return the context of the next turn as the template has it."""
        return self._chat.encode(self._text, self._conversation.row, is_start=True)

    def advance(
        self, turn: Message, ids: Sequence[int], results: Sequence[tuple[str, Content]], may_rewrite: bool
    ) -> Continuation | None:
        """Add a turn with its `ids`, and its results with their tools' names. Return None if the template refuses.

        The sampled tokens stay in the context unless the template drops or changes text. That it would space a call's
        JSON differently does not count.
        """
        chat, conversation = self._chat, self._conversation
        turn = chat.control_tokens.escape_spelled(turn, set(ids).difference(chat.eos_ids))
        images = tuple(image for _, content in results for image in content.images)
        for call, replies in self._forms(turn, results):
            with suppress(BadRowError):
                messages = [*self._messages, chat.template.adapt(call)]
                probe, text = (
                    conversation.render([*messages, *map(chat.template.adapt, tail)], add_generation_prompt=True)
                    for tail in ([reply | {"content": _RESULT} for reply in replies], replies)
                )
                if _RESULT not in probe:
                    continue
                start, result = shared_length(self._text, text), probe.index(_RESULT)
                end = self._end_of_turn(text[: min(result, shared_length(probe, text))], start, ids[-1])
                is_appended = end is not None and start == len(self._text) and _has_text_of(turn, text[start:])
                results_text = text[self._end_of_text(messages, text) if end is None else end :]
                tokens = chat.encode(results_text, replace(conversation.row, lazy_images=images), is_start=False)
                row = replace(conversation.row, lazy_images=conversation.row.lazy_images + images)
                self._conversation, self._text = replace(conversation, row=row), text
                self._messages = [*messages, *map(chat.template.adapt, replies)]
                return Continuation(tokens, self.tokens() if may_rewrite and not is_appended else None)
        return None

    def _end_of_turn(self, text: str, start: int, last_token: int) -> int | None:
        """Return where the template's text goes on after the sampled tokens. `text` ends before the first result."""
        chat = self._chat
        has_ended, last = last_token in chat.eos_ids, chat.tokenizer.decode([last_token])
        if has_ended and (found := text.rfind(last, start)) >= 0:
            return found + len(last)
        ends = [match.end() if has_ended else match.start() for match in chat.turn_ends.finditer(text, start)]
        return ends[-1] if ends else None

    def _end_of_text(self, messages: Chat, text: str) -> int:
        """Return where `text` leaves that of `messages`, or the start of the tag in which it does."""
        shared = text[: shared_length(self._conversation.render(messages).rstrip(), text)]
        return len(re.sub(r"<[^<>\s]*\Z", "", shared))

    def _forms(self, turn: Message, results: Sequence[tuple[str, Content]]) -> Iterator[tuple[Message, Chat]]:
        """Yield the messages as they are, then with ids, and last with a plain call in place of the model's."""
        escape = self._chat.control_tokens.escape
        replies = [{"role": "tool", "name": escape(name), "content": content.value} for name, content in results]
        if (reasoning := reasoning_field(turn)) and not self._chat.knows_reasoning:
            turn = {key: value for key, value in turn.items() if key not in REASONING_FIELDS}
            turn["content"] = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{turn['content']}"
        yield turn, replies
        ids = [f"a{len(self._messages):04}{index:04}" for index in range(len(replies))]  # as Mistral's must be
        replies = [reply | {"tool_call_id": id_} for reply, id_ in zip(replies, ids, strict=True)]
        plain = [{"type": "function", "function": {"name": reply["name"], "arguments": {}}} for reply in replies]
        for calls in filter(None, (turn.get("tool_calls"), plain, plain[:1])):
            yield turn | {"tool_calls": [call | {"id": id_} for call, id_ in zip(calls, ids, strict=False)]}, replies


def _has_text_of(turn: Message, rendered: str) -> bool:
    """Return whether a turn's content and reasoning are in `rendered`, whatever their spacing."""
    texts = re.split(f"{THINK}|{END_THINK}", f"{reasoning_field(turn)}{THINK}{turn['content']}")
    squeezed = "".join(rendered.split())
    return all("".join(text.split()) in squeezed for text in texts)
