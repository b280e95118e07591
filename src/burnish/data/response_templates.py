"""Finds the `response_template` with which transformers parses what a chat template's models write.

No template is known by name. The chat template renders a made-up call, and the first format that parses it back wins.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from burnish.data.chat import SENTINEL, ChatTemplate, probe_message, probe_tool
from burnish.data.messages import END_THINK, THINK, Message
from burnish.utils import InputError, logger

Spec = dict[str, Any]
PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
_TOOL, _ARGUMENTS = "look_up", {"key": "New York, NY", "days": 3}
_REASONING_TAGS = ((THINK, END_THINK), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_ANALYSIS = "<|channel|>analysis"
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_NAME = r"(?P<name>[\w.\-]+)"
# A Python literal: a string, anything in balanced brackets, or a word.
_STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_LITERAL = rf"""{_STRING}|(?P<nested>[\[{{](?:{_STRING}|[^\[\]{{}}'"]|(?&nested))*[\]}}])|[^,)]+"""


def _calls(opening: str, closing: str, content: str = "json", **arguments: object) -> Spec:
    """Return the field of calls whose `opening` holds the name, and whose arguments come next."""
    field = {"open_pattern": opening, "close_pattern": rf"{closing}\s*", "repeats": True, "transform": _NAMED_CALL}
    return field | {"content": content} | ({"content_args": arguments} if arguments else {})


def _tagged_calls(opening: str, closing: str, argument: str) -> Spec:
    """The values stay text, which transformers casts to the types in the tool's schema."""
    return _calls(opening, closing, "xml-inline", tag_pattern=argument.replace("KEY", '(?P<key>[^<>"]+)'))


def _python_calls(first: str, last: str) -> Spec:
    value = {"name": "json", "args": {"allow_non_json": True, "string_delims": [["'", "'"]]}}
    following = r"(?=,?\s*[\w.\-]+\((?:\w+=|\)))"
    opening, closing = rf"(?:{first}|(?<={first}[\s\S]*\)\s*),?)\s*{_NAME}\(", rf"\)(?:{last}|{following})"
    return _calls(
        opening, closing, "xml-inline", tag_pattern=rf"(?P<key>\w+)=(?P<value>{_LITERAL})", value_parser=value
    )


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK = rf"<{_BAR}tool.%s{_BAR}>"
_FORMATS = (
    _tagged_calls(  # Qwen3-Coder, Qwen3.5 and Nemotron
        rf"\s*<tool_call>\s*<function={_NAME}>", "</tool_call>", r"<parameter=KEY>\n?(?P<value>.*?)\n?</parameter>"
    ),
    _tagged_calls(  # GLM
        rf"\s*<tool_call>{_NAME}", "</tool_call>", r"<arg_key>KEY</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    ),
    _tagged_calls(  # DeepSeek-V4 and MiniMax
        rf'(?:\s*<[^<>]*calls?>)?\s*<[^<>"]*invoke name="{_NAME}">',
        r"</[^<>]*invoke>(?:\s*</[^<>]*calls?>)?",
        r'parameter name="KEY"[^<>]*>(?P<value>.*?)</[^<>]*parameter>',
    ),
    _calls(  # DeepSeek-V3
        rf"(?:{_DEEPSEEK % 'calls.begin'})?{_DEEPSEEK % 'call.begin'}(?:function{_DEEPSEEK % 'sep'})?{_NAME}"
        rf"(?:{_DEEPSEEK % 'sep'}|\s*```json)",
        rf"(?:```)?{_DEEPSEEK % 'call.end'}(?:\s*{_DEEPSEEK % 'calls.end'})?",
    ),
    _calls(  # Gemma 4
        rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]
    ),
    _calls(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?:(?=\[TOOL_CALLS\])|ENDING)"),  # Mistral
    _calls(rf"\s*to=functions\.{_NAME}.*?<\|message\|>", r"<\|call\|>"),  # gpt-oss
    {  # LFM2, with the parser that newer versions of transformers have
        "open": "<|tool_call_start|>",
        "close_pattern": r"<\|tool_call_end\|>\s*",
        "content": "python-call-list",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        "transform_each": True,
    },
    _python_calls(r"<\|tool_call_start\|>\[", r"\]<\|tool_call_end\|>"),
    _python_calls("<function_calls>", "</function_calls>"),  # Olmo 3
)


class ResponseFormat:
    """How a chat template writes the assistant's turns."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        tool: Any = probe_tool(_TOOL, "?")
        tool["parameters"]["properties"]["days"] = {"type": "integer", "description": "?"}
        self._tools: list[object] = [template.adapt_tool(tool)]
        known = (tags for tags in _REASONING_TAGS if any(tag in template.source for tag in tags))
        # Models with Hermes's tags are taught to reason even where their template does not know of it.
        self._reasoning = next(known, _REASONING_TAGS[0] if "<tool_call>" in template.source else ())
        self._call = probe_message("assistant", "", ["?"])
        self._call["tool_calls"][0]["function"] = {"name": _TOOL, "arguments": _ARGUMENTS}

    @cached_property
    def response_template(self) -> Spec | None:
        """A template that parses this one's calls, if it has any, and its reasoning. None if there is no such."""
        if not self._template.renders_tool_use:
            return self._with_calls(None) if self.reasoning_end and self._header else None
        specs = map(self._with_calls, (*_FORMATS, *self._json_formats()))
        return next((spec for spec in specs if self.reads_calls(spec) and self._reads_answers(spec)), None)

    def reads_calls(self, spec: Spec) -> bool:
        """Return whether a `response_template` gets a call back from the text that the chat template makes of it."""
        with suppress(*PARSE_ERRORS):
            functions = [call.get("function", call) for call in self._parse(self._turn, spec)["tool_calls"]]
            return functions == [self._call["tool_calls"][0]["function"]]
        return False

    @property
    def reasoning_end(self) -> str:
        """The tag that ends the reasoning, or "" if the template knows none."""
        return "<|end|>" if _ANALYSIS in self._template.source else self._reasoning[1] if self._reasoning else ""

    def _reads_answers(self, spec: Spec) -> bool:
        return str(self._parse(self._answer.removeprefix(self._header), spec).get("content")).strip() == "!"

    @cached_property
    def call_marker(self) -> str:
        """The tag with which a call begins, or "" if it has none."""
        tags = re.findall(r"<[^<>\n=]{3,}>|\[[A-Z_]{4,}\]", self._turn.partition(_TOOL)[0])
        return next((tag for tag in tags if tag not in self._answer and tag not in self._reasoning), "")

    def _parse(self, turn: str, spec: Spec) -> Message:
        """A prompt has the closing tag with which a template begins a turn that has no reasoning."""
        start = re.match(rf"(\s*{re.escape(self._reasoning[1])})?" if self._reasoning else "", turn)
        prefix, turn = (self._header + start[0], turn[start.end() :]) if start else (self._header, turn)
        return self._tokenizer.parse_response(turn, spec, prefix=prefix, tools=self._tools)

    def _after_sentinel(self, *messages: Message, **options: object) -> str:
        text = self._template.try_apply([probe_message("user"), *messages], self._tools, **options)
        return text.rpartition(SENTINEL)[2]

    def _before_reasoning(self, text: str) -> str:
        return re.split("|".join(map(re.escape, self._reasoning)) or "(?!)", text)[0]

    @cached_property
    def _header(self) -> str:
        return self._before_reasoning(self._after_sentinel(add_generation_prompt=True))

    @cached_property
    def _answer(self) -> str:
        return self._after_sentinel(probe_message("assistant", "!"))

    @cached_property
    def _turn(self) -> str:
        return self._after_sentinel(self._call).removeprefix(self._header)

    @cached_property
    def _ending(self) -> str:
        template = self._template
        tokens = [*self._tokenizer.convert_ids_to_tokens(template.stop_token_ids), self._tokenizer.eos_token]
        texts = {
            text.strip() for text in (*tokens, template.answer_ending.written, template.call_ending.missing) if text
        }
        longest_first = sorted(texts - {""}, key=lambda text: (-len(text), text))
        return "(?:" + "|".join(map(re.escape, longest_first)) + ")"

    def _with_calls(self, calls: Spec | None) -> Spec:
        fields: dict[str, Spec] = {"content": {"close_pattern": rf"{self._ending}\s*"}}
        if calls is not None:
            fields["tool_calls"] = calls | {"close_pattern": calls["close_pattern"].replace("ENDING", self._ending)}
            fields["content"] |= {"content_args": {"strip": False}} if "tool_call>\n{" in self._turn else {}
        after_result = self._after_sentinel(self._call, probe_message("tool"), add_generation_prompt=True)
        headers = dict.fromkeys(filter(str.strip, (self._header, self._before_reasoning(after_result).lstrip('"'))))
        anchor, source = "|".join(map(re.escape, headers)), self._template.source
        if _ANALYSIS in source:  # In gpt-oss's format, each part of a turn is a message in a channel.
            fields["thinking"] = {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"}
            fields["content"] |= {"open": "<|channel|>final<|message|>"}
        elif self._reasoning:
            opening, closing = map(re.escape, self._reasoning)
            names = re.findall(r"(?<=[.'\"])(?:thinking|reasoning_content)\b(?! *\.)", source)
            field = {"open_pattern": rf"\s*{opening}", "close_pattern": rf"{closing}\s*"}
            fields[next(iter(names), "reasoning_content")] = field
            anchor = rf"(?:{anchor})(?:\s*{closing}\s*)?"  # That is how some templates turn reasoning off.
        return {"defaults": {"role": "assistant"}, "start_anchor_pattern": anchor, "fields": fields}

    def _json_formats(self) -> Iterator[Spec]:
        """Yield the format of calls that are one JSON object each, or a list of those, in whichever tags."""
        turn = self._turn.rpartition(self._reasoning[1])[2] if self._reasoning else self._turn
        for match in re.finditer(r"\[?\s*\{", turn):
            start = match.start() + len(match[0]) - len(match[0].lstrip())
            with suppress(ValueError, IndexError, StopIteration):
                value, end = json.JSONDecoder().raw_decode(turn, start)
                call, root = (value[0], ()) if isinstance(value, list) else (value, ("content",))
                name, arguments = next(_paths(call, _TOOL, root)), next(_paths(call, _ARGUMENTS, root))
                function = {"name": "{" + ".".join(name) + "}", "arguments": "{" + ".".join(arguments) + "}"}
                is_usual = (name, arguments) == (("content", "name"), ("content", "arguments"))
                opening, closing = turn[:start].strip(), re.split(self._ending, turn[end:])[0].strip()
                # Without a tag, only the keys tell a call from an answer in JSON.
                first, later = "|".join(map(re.escape, call)), re.escape(arguments[-1])
                keys = rf'(?=\[?\s*\{{\s*"(?:{first})"\s*:.*"{later}"\s*:)'
                next_call = f"(?={re.escape(opening)})|" if opening else ""
                yield {
                    "open_pattern": rf"\n?{re.escape(opening)}" if opening else keys,
                    "close_pattern": rf"(?:{re.escape(closing) or next_call + 'ENDING'})\s*",
                    "content": "json",
                    "transform": {"type": "function", "function": "{content}" if is_usual else function},
                    "transform_each" if isinstance(value, list) else "repeats": True,
                }


def ensure_response_template(template: ChatTemplate) -> None:
    """Refuse a chat template that cannot express tools, and give its tokenizer a way to parse calls if it has none."""
    advice = "Set chat_template_path to one that can, such as a Qwen model's"
    if template.tokenizer.chat_template is None:
        raise InputError(f"Tools need a chat template that can show them, but the tokenizer has none. {advice}.")
    if not template.renders_tool_use:
        raise InputError(f"The chat template cannot render a tool call and its result. {advice}.")
    if template.tokenizer.response_template is None:
        add_response_template(template)
    elif not ResponseFormat(template).reads_calls(template.tokenizer.response_template):
        problem = "The tokenizer's response_template does not parse a tool call as its chat template writes one"
        logger.warning(f"{problem}, so calls may go unnoticed. add_response_schema replaces it.")


def add_response_template(template: ChatTemplate) -> None:
    """Set the tokenizer's `response_template`."""
    has_template = template.tokenizer.chat_template is not None
    if not has_template or (spec := ResponseFormat(template).response_template) is None:
        problem = "burnish finds no way to parse the tool calls or the reasoning of this chat template"
        raise InputError(
            f"{problem}. Set tokenizer.response_template, as transformers' guide to response parsing says."
        )
    template.tokenizer.response_template, template.tokenizer.burnish_parses_responses = spec, True


def was_added(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer's `response_template` was asked for, and did not just come with the model."""
    return getattr(tokenizer, "burnish_parses_responses", False)


def _paths(value: object, wanted: object, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the keys that lead to `wanted` in nested objects."""
    if value == wanted:
        yield path
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _paths(part, wanted, (*path, key))
