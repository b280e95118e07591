"""Finds the parts of a chat that its rendered text lacks, and text that would become a control token."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from burnish.data.chat import SENTINEL, ChatTemplate, any_of, probe_message, probe_tool
from burnish.data.conversation import Conversation
from burnish.data.messages import (
    END_THINK,
    EXTRA_FIELDS,
    THINK,
    Chat,
    Message,
    content_text,
    reasoning_field,
    split_reasoning,
    strings,
)
from burnish.data.rows import BadRowError, Row

REASONING, TOOL_CALLS, TOOLS = "reasoning", "tool calls", "tool definitions"
CONTROL_TOKEN = "becomes a control token"
_WRITTEN = (REASONING, "assistant text")
_CONTENT_NAMES = {"tool": "tool results", "developer": "system text"}
# A template may rewrite tags and whitespace, consume a flag such as /no_think, and escape these characters.
_REWRITTEN = re.compile(r"""<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|(?<!\S)/[a-z_]+(?!\S)|[\x00-\x1f"'\\<>&]""")
_MARKER = re.compile(rf"{SENTINEL}(\d+)")
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
_MAX_CACHED_SHAPES = 4096


class Part(NamedTuple):
    """One part of a chat, such as the reasoning of its third message."""

    message: int  # the index, or -1 for tool definitions and documents
    name: str  # as a warning has it


class _Shape(NamedTuple):
    """Which parts a message has."""

    role: str
    has_text: bool
    has_inline_reasoning: bool = False
    has_reasoning_field: bool = False
    num_calls: int = 0


def contains(text: str, part: str) -> bool:
    """Return whether a rendered text has `part`, though perhaps trimmed, escaped or with its tags rewritten."""
    if part in text:
        return True
    position = 0
    for piece in filter(None, map(str.strip, _REWRITTEN.split(part))):
        if (found := text.find(piece, position)) < 0:
            piece = json.dumps(piece)[1:-1]
            if (found := text.find(piece, position)) < 0:
                return False
        position = found + len(piece)
    return True


def parts(message: Message) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of a message's parts."""
    role, content = message["role"], content_text(message)
    if role == "assistant" and END_THINK in content:
        reasoning, content = split_reasoning(content)
        yield REASONING, reasoning
    yield _content_name(role), content
    if len(message) > 2:
        yield REASONING, reasoning_field(message)
        for call in message.get("tool_calls", ()):
            function = call["function"]
            yield from ((TOOL_CALLS, text) for text in strings([function.get("name"), function["arguments"]]))
        for field in message.keys() & EXTRA_FIELDS:
            yield from ((f"a message's {field!r}", text) for text in strings(message[field], "type", "id", "format"))


def _has_tools(text: str, tools: list[object]) -> bool:
    functions = (tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools)
    respelled = [function for function in functions if _to_json(function) not in text]  # Most templates write JSON.
    return all(contains(text, part) for part in _tool_texts(respelled))


def _tool_texts(value: object) -> Iterator[str]:
    """Yield the names and descriptions of tools and their parameters. A template may respell all else."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key == "properties" and isinstance(item, dict):
                yield from (name for name, schema in item.items() if schema is not None)
            if key in ("name", "description") and isinstance(item, str):
                yield item
            elif isinstance(item, dict | list):
                yield from _tool_texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _tool_texts(item)


def report_missing(row: Row, missing: Iterable[Part]) -> None:
    """Have the run say that the row lacks these parts."""
    row.report.warnings.update(f"the chat template leaves out {part.name}" for part in missing)


class RenderChecks:
    """Compares a chat with the text that a template has made of it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._bos, self._eos = template.tokenizer.bos_token or "", template.tokenizer.eos_token or ""
        self._dropped_by_shape: dict[object, frozenset[Part]] = {}

    def missing(self, conversation: Conversation, messages: Chat, text: str, as_prompt: bool = False) -> set[Part]:
        """Return the parts of `messages` that `text`, their rendering, lacks."""
        missing = set(self.dropped(conversation, messages, as_prompt))
        for index, message in enumerate(messages):
            missing.update(Part(index, name) for name, part in parts(message) if not contains(text, part))
        if conversation.tools and not _has_tools(text, conversation.tools):
            missing.add(Part(-1, TOOLS))
        documents = conversation.options.get("documents") or self._template.options.get("documents")
        if documents and not all(contains(text, part) for part in strings(documents)):
            missing.add(Part(-1, "documents"))
        return missing

    def missing_from_answer(self, conversation: Conversation, message: Message, text: str) -> set[str]:
        """Return the names of the parts that `text`, what the model is to write for a message, lacks."""
        missing = {name for name, part in parts(message) if not contains(text, part)}
        if "tool_calls" in message:
            missing |= self.dropped_from_answer(conversation, message) & {TOOL_CALLS}
        return missing

    def dropped_from_answer(self, conversation: Conversation, message: Message) -> set[str]:
        """Return the names of a message's parts that the template drops even when it is the last."""
        return {name for index, name in self.dropped(conversation, [probe_message("user"), message]) if index == 1}

    def dropped(self, conversation: Conversation, messages: Chat, as_prompt: bool = False) -> frozenset[Part]:
        """Return the parts that the template drops from any chat of this shape.

        A search for a part's own text can find it elsewhere by chance. This renders a marker in the place of each.
        """
        shapes, num_tools = tuple(map(_shape, messages)), len(conversation.tools or ())
        key = shapes, num_tools, as_prompt, conversation.options_key
        if key not in self._dropped_by_shape:
            if len(self._dropped_by_shape) == _MAX_CACHED_SHAPES:
                self._dropped_by_shape.clear()
            self._dropped_by_shape[key] = self._probe(conversation, shapes, num_tools, as_prompt)
        return self._dropped_by_shape[key]

    def _probe(
        self, conversation: Conversation, shapes: tuple[_Shape, ...], num_tools: int, as_prompt: bool
    ) -> frozenset[Part]:
        marked: list[Part] = []

        def marker(index: int, name: str) -> str:
            marked.append(Part(index, name))
            return f"{SENTINEL}{len(marked) - 1}x"

        def message(index: int, shape: _Shape) -> Message:
            content = f"{THINK}{marker(index, REASONING)}{END_THINK}" if shape.has_inline_reasoning else ""
            content += marker(index, _content_name(shape.role)) if shape.has_text else ""
            result = probe_message(shape.role, content, [marker(index, TOOL_CALLS) for _ in range(shape.num_calls)])
            return result | ({"reasoning_content": marker(index, REASONING)} if shape.has_reasoning_field else {})

        functions = [probe_tool(marker(-1, TOOLS), marker(-1, TOOLS)) for _ in range(num_tools)]
        tools: list[object] = [{"type": "function", "function": function} for function in functions]
        if num_tools and not any(isinstance(tool, dict) and "function" in tool for tool in conversation.tools or ()):
            tools = list(functions)
        try:
            chat = [self._template.adapt(message(index, shape)) for index, shape in enumerate(shapes)]
            text = replace(conversation, tools=tools or None).render(chat, add_generation_prompt=as_prompt)
        except BadRowError:  # The template checks more than the shape, so only the row's own text can tell.
            return frozenset()
        found = set(map(int, _MARKER.findall(text)))
        return frozenset(part for number, part in enumerate(marked) if number not in found)

    def report_control_tokens(self, conversation: Conversation) -> None:
        """Have the run say where a row's text spells a control token, which the tokenizer will take for one."""
        in_any_text, in_answers = self._control_tokens
        if not in_any_text.search(repr((conversation.messages, conversation.tools, conversation.options))):
            return
        texts = [(in_any_text, TOOLS, repr(conversation.tools))]
        texts.append((in_any_text, "documents", repr(conversation.options.get("documents"))))
        for message in conversation.messages:
            is_answer = message["role"] == "assistant"
            texts.append((in_any_text, TOOL_CALLS, repr([message.get("tool_calls"), message.get("name")])))
            for name, text in parts(message):
                texts.append((in_answers if is_answer and name in _WRITTEN else in_any_text, name, text))
        for pattern, name, text in texts:
            if match := pattern.search(text):
                conversation.row.report.warnings.add(f"{match[0]} in {name} {CONTROL_TOKEN}")

    def report_control_tokens_in_text(self, text: str, row: Row) -> None:
        """Have the run say where plain text spells a control token, unless it is a chat that is rendered already."""
        start = len(self._bos) if text.startswith(self._bos) else 0
        if match := self._control_tokens[0].search(text, start, len(text) - len(self._eos) * text.endswith(self._eos)):
            header = self._template.answer_header
            if not (header and header in text) and not row.lazy_images:
                row.report.warnings.add(f"{match[0]} in the text {CONTROL_TOKEN}")

    @cached_property
    def _control_tokens(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """The assistant writes markup such as think tags on purpose, but not what starts or ends a turn."""
        template = self._template
        added = template.tokenizer.added_tokens_decoder
        tokens = {token.content for token in added.values() if token.special or token.content in template.source}
        tokens -= {template.image_token}
        stops = {added[token].content for token in template.stop_token_ids}
        frame = template.generation_prompt.replace(THINK, "").replace(END_THINK, "")
        ends = (self._bos, self._eos, *stops)
        return any_of(list(tokens)), any_of([token for token in tokens if token in frame or token in ends])


def _content_name(role: str) -> str:
    return _CONTENT_NAMES.get(role) or f"{role} text"


def _shape(message: Message) -> _Shape:
    role, content = message["role"], content_text(message)
    if role != "assistant":
        return _Shape(role, bool(content.strip()))
    reasoning, content = split_reasoning(content)
    num_calls = len(message.get("tool_calls", ()))
    return _Shape(role, bool(content.strip()), bool(reasoning), bool(reasoning_field(message).strip()), num_calls)
