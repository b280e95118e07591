"""The messages of a chat: their spellings in the common formats, their checks, and their parts."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from burnish.data.rows import BadRowError, Row, json_type_name

Message = dict[str, Any]
Chat = list[Message]
Text = str | Chat
IMAGE_PART = {"type": "image"}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK, END_THINK = "<think>", "</think>"
USUAL_ROLES = ("system", "user", "assistant")
_ASSISTANT_NAMES = ("gpt", "chatgpt", "model", "bot", "bing", "bard", "ai", "chatbot")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(_ASSISTANT_NAMES, "assistant")
_ROLES = {name: name for name in (*USUAL_ROLES, "developer", "tool")} | _SHAREGPT_ROLES
_ROLES |= {"function": "tool", "tool_response": "tool", "observation": "observation"}  # Some templates have that role.
KNOWN_ROLES = frozenset((*_ROLES.values(), "ipython"))
# Some templates read these fields of a message. Any other is taken for metadata.
EXTRA_FIELDS = ("tools", "functions", "function_calls", "tool_responses", "tool_plan", "reasoning_details", "documents")
_SHAREGPT_FIELDS = ("weight", "loss_weight", "tool_calls", "function_call", *REASONING_FIELDS, *EXTRA_FIELDS)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_ROLES = ("function_call", "tool_call")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)


def is_plain(message: object) -> bool:
    """Return whether a message has a usual role and a text, and nothing else."""
    if type(message) is not dict or len(message) != 2:
        return False
    return message.get("role") in USUAL_ROLES and type(message.get("content")) is str


def from_sharegpt(message: object) -> object:
    """Return a message of ShareGPT's as one of OpenAI's, and any other as it is."""
    if not isinstance(message, Mapping) or not isinstance(message.get("from"), str) or "role" in message:
        return message
    speaker = message["from"].lower()
    others = {key: message[key] for key in _SHAREGPT_FIELDS if message.get(key) is not None}
    if speaker == "function_call":
        return {"role": "assistant", "content": "", **others, "tool_calls": _calls(message.get("value", ""))}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value"), **others}


def standardize(message: object) -> object:
    """Return a message under today's names of roles and fields. Anything malformed is left for `get_text`."""
    if is_plain(message) or not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return message
    name = message["role"].strip().lower()
    result = {**message, "role": _ROLES.get(name, message["role"])}
    if name in _CALL_ROLES:
        result |= {"role": "assistant", "content": "", "tool_calls": message.get("content")}
    if message.get("function_call") and not message.get("tool_calls"):
        result["tool_calls"] = result.pop("function_call")
    if result.get("tool_calls"):
        result["tool_calls"] = _calls(result["tool_calls"])
    if result["role"] == "tool" and not _is_content(result.get("content")):
        result["content"] = json.dumps(result.get("content"), ensure_ascii=False, default=str)
    if isinstance(result.get("content"), list):
        _lift_parts(result)
    if message.get("refusal") and not result.get("content"):
        result["content"] = result.pop("refusal")
    if "loss_weight" in message and result["role"] == "assistant":  # LLaMA-Factory's name
        result["weight"] = result.pop("loss_weight")
    return result


def _calls(calls: object) -> list[object]:
    """Return tool calls as OpenAI wraps them."""
    calls = parse_json(calls, "its tool call") if isinstance(calls, str) else calls
    listed: Sequence[Any] = calls if isinstance(calls, list | tuple) else [calls]
    if not all(isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping) for call in listed):
        raise BadRowError("a tool call must be an object with a 'name' and 'arguments'")
    wrapped = (call if "function" in call else {"type": "function", "function": call} for call in listed)
    return [call if "arguments" in call["function"] else _with_arguments(call) for call in wrapped]


def _with_arguments(call: Message) -> Message:
    """Llama, LangChain and Anthropic have other keys for the arguments."""
    function = call["function"]
    if others := [key for key in function if key not in ("name", "id", "type", "index", *_ARGUMENT_KEYS)]:
        raise BadRowError(f"a tool call has {others[0]!r}, but no 'arguments'")
    arguments: object = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), {})
    rest = {key: value for key, value in function.items() if key not in _ARGUMENT_KEYS}
    return {**call, "function": rest | {"arguments": arguments}}


def _is_content(value: object) -> bool:
    """Return whether a tool's result is text or a list of parts, rather than the object that the tool returned."""
    if isinstance(value, list) and value:
        return all(isinstance(part, Mapping) and part.get("type") in ("text", "image", "image_url") for part in value)
    return isinstance(value, str | None)


def _lift_parts(message: Message) -> None:
    """Move the parts of a content that are reasoning or tool calls to the message's own fields."""
    parts = []
    for part in message["content"]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in ("thinking", "reasoning"):
            text = "".join(strings(_part_value(part, kind), "type"))  # Mistral nests parts in it.
            message["reasoning_content"] = (message.get("reasoning_content") or "") + text
        elif kind == "tool_call":
            message["tool_calls"] = [*(message.get("tool_calls") or ()), *_calls(_part_value(part, kind))]
        elif kind in ("text", "image_url") and "value" in part:  # LLaMA-Factory's name
            parts.append({"type": kind, kind: _part_value(part, kind)})
        else:
            parts.append({"type": "text", "text": part} if isinstance(part, str) else part)
    message["content"] = parts


def _part_value(part: Mapping[str, object], kind: str) -> object:
    return next((part[key] for key in (kind, "text", "value") if part.get(key) is not None), None)


def looks_like_chat(value: object) -> bool:
    """Return whether a value is a list of messages written as text, as a table's cell holds it."""
    return isinstance(value, str) and _CHAT_AS_TEXT.match(value) is not None


def parse_json(text: str, subject: str) -> object:
    """Parse JSON that a row holds as text. `subject` begins the error message."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))  # pandas writes a list in a cell as Python does.
    raise BadRowError(f"{subject} is not valid JSON")


def get_text(row: Row, column: str) -> Text:
    """Return a column that must hold a string or a chat. A message's content is one string unless it has images."""
    value = row[column]
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise BadRowError(f"{column!r} must be text or a list of messages, not {json_type_name(value)}")
    return [message if is_plain(message) else _check(message, at, column) for at, message in enumerate(value, start=1)]


def _check(message: object, number: int, column: str) -> Message:
    where = f"message {number} of {column!r}"
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise BadRowError(f"{where} must be an object with a 'role' and a 'content'")
    for field in REASONING_FIELDS:
        if message.get(field) and not isinstance(message[field], str):
            raise BadRowError(f"the {field!r} of {where} must be text, not {json_type_name(message[field])}")
    content, has_other_parts = message.get("content"), any(map(message.get, ("tool_calls", *REASONING_FIELDS)))
    if not isinstance(content, str | list) and not (content is None and has_other_parts):
        raise BadRowError(f"the 'content' of {where} must be text, not {json_type_name(content)}")
    return {**message, "content": _join_parts(content or "")}


def _join_parts(content: str | list[Any]) -> str | list[object]:
    if isinstance(content, str):
        return content
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in content if part != IMAGE_PART]
    if not all(isinstance(text, str) for text in texts):
        raise BadRowError("a message has a part that is neither text nor an image")
    if IMAGE_PART not in content:
        return "".join(map(str, texts))
    return [part if part == IMAGE_PART else {"type": "text", "text": part["text"]} for part in content]


def content_text(message: Message) -> str:
    """Return a message's content without its images."""
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def reasoning_field(message: Message) -> str:
    """Return the reasoning that a message has beside its content."""
    return "\n\n".join(dict.fromkeys(filter(None, map(message.get, REASONING_FIELDS))))


def split_reasoning(content: str) -> tuple[str, str]:
    """Return the reasoning that a content has between think tags, and the answer after it."""
    reasoning, _, answer = content.rpartition(END_THINK)
    return reasoning.strip().removeprefix(THINK).strip(), answer.lstrip("\n")


def strings(value: object, *skipped_keys: str) -> Iterator[str]:
    """Yield the texts that are nested anywhere in a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from strings([item for key, item in value.items() if key not in skipped_keys], *skipped_keys)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from strings(item, *skipped_keys)


def without_images(text: Text) -> Text:
    """Return a string as it is, and a chat with only the text of its messages."""
    return text if isinstance(text, str) else [{**message, "content": content_text(message)} for message in text]


def has_zero_weight(text: Text) -> bool:
    """Return whether a chat has a message that is marked as not to be trained."""
    return not isinstance(text, str) and any(message.get("weight") == 0 for message in text)


def has_weights(text: Text) -> bool:
    """Return whether a chat uses OpenAI's `weight`, which is 0 on an assistant message that is only context."""
    weights = [] if isinstance(text, str) else [turn["weight"] for turn in text if turn.get("weight") is not None]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRowError("a message's 'weight' must be 0 or 1")
    return bool(weights)


def assistant_indices(chat: Chat, first: int = 0) -> list[int]:
    """Return the places of the assistant's messages from index `first` on."""
    return [index for index in range(first, len(chat)) if chat[index]["role"] == "assistant"]


def split_last_answer(chat: Chat) -> tuple[Chat, Chat]:
    """Return a chat as a prompt and a completion, which is its last message if that is the assistant's."""
    end = -1 if chat and chat[-1]["role"] == "assistant" else len(chat)
    return chat[:end], chat[end:]


def prompt_options(prompt: Chat) -> dict[str, bool]:
    """Return the template's option that lets the model answer next, or go on with an answer that has been begun."""
    is_begun = bool(prompt) and prompt[-1]["role"] == "assistant"
    return {"continue_final_message" if is_begun else "add_generation_prompt": True}
