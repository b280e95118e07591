"""Renders chats. Short probe chats show in which form a template reads messages, and how it ends a turn."""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import product, takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from burnish.data.messages import (
    END_THINK,
    REASONING_FIELDS,
    THINK,
    USUAL_ROLES,
    Chat,
    Message,
    is_plain,
    reasoning_field,
    split_reasoning,
)
from burnish.data.plain_chats import PlainRenderer
from burnish.data.rows import BadRowError

SENTINEL = "zqxjvkwz"  # No template writes it, and none escapes or trims it.
QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "!"}
_CALL_ID = "a00000000"  # Mistral's templates insist on nine letters and digits.
_FALLBACK_ROLES = {"developer": "system", "observation": "tool"}
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, KeyError, AttributeError, IndexError)


def probe_message(role: str, content: str = SENTINEL, calls: Sequence[str] = ()) -> Message:
    """Return a made-up message, with one tool call for each argument in `calls`."""
    message: Message = {"role": role, "content": content}
    if calls:
        functions = [{"name": "f", "arguments": {"key": argument}} for argument in calls]
        message["tool_calls"] = [{"id": _CALL_ID, "type": "function", "function": function} for function in functions]
    return message | ({"tool_call_id": _CALL_ID, "name": "f"} if role == "tool" else {})


def probe_tool(name: str, description: str) -> dict[str, object]:
    """Return a made-up tool definition, without OpenAI's wrapper."""
    properties = {"key": {"type": "string", "description": description}}
    return {"name": name, "description": description, "parameters": {"type": "object", "properties": properties}}


class CallForm(NamedTuple):
    """How a template wants a message with tool calls."""

    as_text: bool  # whether the arguments are JSON text rather than an object
    null_content: bool  # whether the calls are rendered only if the content is None


class Ending(NamedTuple):
    """What a template writes after the assistant's last message, and what the turn then lacks to be over."""

    written: str = ""
    missing: str = ""


class ChatTemplate:
    """A tokenizer's chat template, with what probes have shown about the messages that it reads and writes."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, object] | None = None, image_token: str = ""
    ) -> None:
        self.tokenizer, self.image_token, self.options = tokenizer, image_token, dict(options or {})
        self.tools: Any = self.options.pop("tools", None)
        self.source = str(tokenizer.chat_template)
        self._plain = PlainRenderer(tokenizer)
        self._renders_role = cache(self._probe_role)

    def apply(self, chat: Chat, tools: list[object] | None = None, **options: object) -> Any:
        """Return what `apply_chat_template` does for adapted messages, by default a string."""
        options = {**self.options, **options}
        if self.needs_null_content(chat):
            return self._apply_with_null_content(chat, tools, options)
        if tools is None:
            return self._plain.apply(chat, options)
        return self.tokenizer.apply_chat_template(chat, tools=tools, **{"tokenize": False, **options})

    def needs_null_content(self, chat: Chat) -> bool:
        """Return whether the chat has tool calls that the template renders only beside a content of None."""
        has_calls = any("tool_calls" in message for message in chat)
        return has_calls and self._call_form is not None and self._call_form.null_content

    def _apply_with_null_content(self, chat: Chat, tools: list[object] | None, options: Mapping[str, object]) -> str:
        """`apply_chat_template` drops a content that is None, so this calls the function under it."""
        chat = [message | {"content": None} if "tool_calls" in message else message for message in chat]
        source, variables = self.tokenizer.get_chat_template(None, tools), self.tokenizer.special_tokens_map
        return render_jinja_template([chat], tools, chat_template=source, **{**variables, **options})[0][0]

    def adapt(self, message: Message) -> Message:
        """Return a message in the form that this template reads."""
        if not is_plain(message) or END_THINK in message["content"]:
            message = {key: value for key, value in message.items() if key != "tool_calls" or value}
            message["role"] = self._adapt_role(message["role"])
            if message["role"] == "assistant":
                message = self._adapt_reasoning(message)
            if "tool_calls" in message:
                if self._call_form is None:
                    raise BadRowError("the chat template leaves out its tool_calls. Set chat_template_path to another")
                message["tool_calls"] = [
                    _convert_arguments(call, self._call_form.as_text) for call in message["tool_calls"]
                ]
        return _as_parts(message) if self._needs_parts else message

    def adapt_tool(self, tool: object) -> object:
        """Wrap a bare function as OpenAI does, unless the template reads it as it is."""
        is_bare = isinstance(tool, Mapping) and "function" not in tool and "name" in tool
        return {"type": "function", "function": tool} if is_bare and not self._reads_bare_tools else tool

    def _adapt_role(self, role: str) -> str:
        if role in _FALLBACK_ROLES and role not in self.source:
            role = _FALLBACK_ROLES[role]
        if role not in USUAL_ROLES and not self._renders_role(role):
            raise BadRowError(f"the chat template leaves out a message whose role is {role!r}")
        return role

    def _adapt_reasoning(self, message: Message) -> Message:
        """Give the reasoning once: in the fields, or in the content if the template would drop those."""
        reasoning, content = reasoning_field(message), message["content"]
        if isinstance(content, str) and END_THINK in content:
            if not reasoning and not self._doubles_inline_reasoning:
                return message
            inline, content = split_reasoning(content)
            reasoning = inline if reasoning.strip() in inline else f"{reasoning}\n\n{inline}".strip()
            goes_inline = not self._reads_reasoning_field
        else:
            goes_inline = bool(reasoning) and isinstance(content, str) and self._reads_only_inline_reasoning
        if goes_inline:
            others = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
            return others | {"content": f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"}
        return message | {"content": content} | (dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {})

    # Probes

    def try_apply(self, chat: Chat, tools: list[object] | None = None, **options: object) -> str:
        """Render a probe chat. Return "" if the template refuses it."""
        with suppress(BadRowError, *TEMPLATE_ERRORS):
            adapted = [self.adapt(m) if "tool_calls" in m else self.with_parts(m) for m in chat]
            return self.apply(adapted, tools, **options)
        return ""

    def with_parts(self, message: Message) -> Message:
        """Return a message whose content is a list of parts, if the template reads only those."""
        return _as_parts(message) if self._needs_parts else message

    def _after_sentinel(self, *messages: Message, **options: object) -> str:
        _, sentinel, rest = self.try_apply([QUESTION, *messages], None, **options).rpartition(SENTINEL)
        return rest if sentinel else ""

    @cached_property
    def _needs_parts(self) -> bool:
        def renders(message: Message) -> bool:
            with suppress(*TEMPLATE_ERRORS):
                return SENTINEL in self.apply([message])
            return False

        return not renders(probe_message("user")) and renders(_as_parts(probe_message("user")))

    def _probe_role(self, role: str) -> bool:
        """A template that refuses the probe is given the row, and then says what is wrong with it."""
        message, call = probe_message(role), probe_message("assistant", "", ["!"])
        texts = [self.try_apply(chat) for chat in ([QUESTION, _ANSWER, message], [QUESTION, call, message])]
        return not any(texts) or SENTINEL in "".join(texts) or SENTINEL in self.try_apply([message, QUESTION])

    @cached_property
    def _call_form(self) -> CallForm | None:
        forms = []
        for null_content, as_text in product((False, True), repeat=2):
            message = self.with_parts(probe_message("assistant", "", [SENTINEL]))
            message["tool_calls"] = [_convert_arguments(call, as_text) for call in message["tool_calls"]]
            chat = [self.with_parts(QUESTION), message]
            with suppress(*TEMPLATE_ERRORS):
                if null_content:
                    text = self._apply_with_null_content(chat, None, self.options)
                else:
                    text = self.tokenizer.apply_chat_template(chat, tokenize=False, **self.options)
                if SENTINEL in text:  # An object that is printed, and not converted to JSON, has Python's quotes.
                    forms.append(("{'key':" in text, CallForm(as_text, null_content)))
        if forms:
            return min(forms, key=lambda form: form[0])[1]
        return CallForm(False, False) if "tool_calls" in self.source else None

    @cached_property
    def renders_tool_use(self) -> bool:
        """Whether a call's name, its argument's key and value, and its result all pass `apply_chat_template`."""
        name, key, value, result = words = [f"{SENTINEL}{number}" for number in range(4)]
        call = probe_message("assistant", "", [value])
        call["tool_calls"][0]["function"] = {"name": name, "arguments": {key: value}}
        text = self.try_apply([QUESTION, call, probe_message("tool", result)])
        return all(word in text for word in words) and not self.needs_null_content([call])

    @cached_property
    def _reads_bare_tools(self) -> bool:
        tool = probe_tool(SENTINEL, SENTINEL)
        bare, wrapped = (self.try_apply([QUESTION], [form]) for form in (tool, {"type": "function", "function": tool}))
        return bare.count(SENTINEL) >= wrapped.count(SENTINEL)

    @cached_property
    def _reads_reasoning_field(self) -> bool:
        return SENTINEL in self.try_apply([QUESTION, _ANSWER | dict.fromkeys(REASONING_FIELDS, SENTINEL)])

    @cached_property
    def _reads_only_inline_reasoning(self) -> bool:
        knows_tags = THINK in self.source or END_THINK in self.source
        return knows_tags and "reasoning_content" not in self.source and not self._reads_reasoning_field

    @cached_property
    def _doubles_inline_reasoning(self) -> bool:
        """Whether the template puts its own empty think block before one that the content has."""
        text = self.try_apply([probe_message("user"), probe_message("assistant", f"{THINK}?{END_THINK}!")])
        return self._reads_reasoning_field and text.rpartition(SENTINEL)[2].count(END_THINK) > 1

    @cached_property
    def generation_prompt(self) -> str:
        """All that follows the text of a last user message."""
        return self.try_apply([probe_message("user")], None, add_generation_prompt=True).rpartition(SENTINEL)[2]

    @cached_property
    def answer_header(self) -> str:
        """What stands between a question and its answer, both in a prompt and in a whole chat."""
        between = self.try_apply([probe_message("user"), _ANSWER]).rpartition(SENTINEL)[2]
        return between[: shared_length(between, self.generation_prompt)].strip()

    @cached_property
    def answer_ending(self) -> Ending:
        """How the template ends a chat whose last message is an answer."""
        answer = probe_message("assistant")
        if (written := self._after_sentinel(answer)).strip() or SENTINEL not in self.try_apply([QUESTION, answer]):
            return Ending(written)
        marker = self._leading_token(self._after_sentinel(answer, QUESTION).removeprefix(written))
        return Ending(written, marker or self.tokenizer.eos_token or "")

    @cached_property
    def call_ending(self) -> Ending:
        """How the template ends a chat whose last message is a tool call."""
        call, calls = probe_message("assistant", "", [SENTINEL]), probe_message("assistant", "", ["!", SENTINEL])
        written = self._after_sentinel(call)
        if self.answer_ending.missing:
            marker = self._leading_token(self._after_sentinel(call, probe_message("tool", "!")).removeprefix(written))
            return Ending(written, marker or self.answer_ending.missing)
        after_two = self._after_sentinel(calls)  # Some templates close the turn only from the second call on.
        return Ending(written, after_two[len(written) :] if written and after_two.startswith(written) else "")

    @cached_property
    def next_header(self) -> str:
        """The start of another answer, which some templates write after the last one even when it is not asked for."""
        written, token = self.answer_ending.written, self._leading_token(self.answer_ending.written)
        header = written[len(token) :]
        return header if token and re.search(r"\w", self._token_pattern.sub("", header)) else ""

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The tokens with which the assistant ends an answer or its tool calls."""
        answer, call = ("".join(end).removesuffix(self.next_header) for end in (self.answer_ending, self.call_ending))
        tokens = self._token_pattern.findall(answer)
        earlier = self._token_pattern.findall(self._after_sentinel(probe_message("assistant"), QUESTION))
        # Of several tokens, the turn ends with the last that an earlier answer has too. Any after it end the chat.
        shared = [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(tokens, earlier, strict=False))]
        stops, call_tokens = shared[-1:] or tokens[-1:], self._token_pattern.findall(call)
        if call_tokens and call.rstrip().endswith(call_tokens[-1]) and not set(stops) & set(call_tokens):
            stops.append(call_tokens[-1])
        return self.tokenizer.convert_tokens_to_ids(stops)

    def _leading_token(self, text: str) -> str:
        match = self._token_pattern.match(text.lstrip()) or re.match(r"<\|\w+\|>", text.lstrip())
        return text[: len(text) - len(text.lstrip())] + match[0] if match else ""

    @cached_property
    def _token_pattern(self) -> re.Pattern[str]:
        return any_of([token.content for token in self.tokenizer.added_tokens_decoder.values()])


def stop_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens with which the chat template ends an assistant's turn."""
    return [] if tokenizer.chat_template is None else ChatTemplate(tokenizer).stop_token_ids


def shared_length(first: str, second: str) -> int:
    """Return how many leading characters two texts share."""
    if second.startswith(first):
        return len(first)
    return bisect_left(range(len(first)), True, key=lambda index: not second.startswith(first[: index + 1]))


def any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern for the tokens that are not whitespace. It takes the longest, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(filter(str.strip, tokens), key=len, reverse=True))) or "(?!)")


def _as_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _convert_arguments(call: Message, as_text: bool) -> Message:
    """Arguments that are not an object in JSON stay as they are."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = parsed if isinstance(parsed := json.loads(arguments), dict) else arguments
    if as_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}
