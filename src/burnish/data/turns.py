"""Renders an assistant's turn as it happens at inference: the generation prompt, then what the model has to write."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from burnish.data.chat import SENTINEL, ChatTemplate, shared_length
from burnish.data.checks import contains
from burnish.data.conversation import Conversation
from burnish.data.messages import END_THINK, THINK, Chat, Message, content_text, reasoning_field, split_reasoning
from burnish.utils.lazy import LazySequence

_OPEN_REASONING = re.compile(r"([<\[])([\w:]*(?:think|thought|reason)\w*[>\]])(\s*)$", re.IGNORECASE)
_EMPTY_REASONING = re.compile(rf"({THINK}\s*)?{END_THINK}\s*$")
_EMPTY_BLOCK = re.compile(rf"\s*{THINK}\s*{END_THINK}\s*")
_DOUBLED_REASONING = re.compile(rf"{END_THINK}\s*{THINK}")
_UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)$")
_TAIL = 64  # characters, more than any tag has
_WINDOW = 12  # messages


class Turn(NamedTuple):
    """One message of the assistant, as text, after the prompt that it has at inference."""

    prompt: str  # It ends with the generation prompt.
    text: str  # the prompt with the completion
    context_length: int = 0  # how many of the prompt's last characters are messages since the assistant's last one

    @property
    def completion(self) -> str:
        """The text that the model is to write."""
        return self.text[shared_length(self.prompt, self.text) :]


def missing_ending(template: ChatTemplate, message: Message, text: str) -> str:
    """Return what a text that ends with `message` lacks for the assistant's turn to be over."""
    if message["role"] != "assistant":
        return ""
    missing = (template.call_ending if "tool_calls" in message else template.answer_ending).missing
    return "" if text.endswith(missing) else missing


def render_turn(conversation: Conversation, prompt: Chat, completion: Chat) -> Turn:
    """Return a prompt and a completion that continues it, where a template alone may give neither."""
    template, first = conversation.template, completion[0]
    if prompt:
        prefix = conversation.render(prompt, add_generation_prompt=True)
        empty = isinstance(first["content"], str) and _EMPTY_BLOCK.match(first["content"])
        if empty and _EMPTY_REASONING.search(prefix, len(prefix) - _TAIL):  # With thinking off, the prompt has it.
            completion = [first | {"content": first["content"][empty.end() :]}, *completion[1:]]
            conversation.row.report.is_corrected = True
        rendered = conversation.render(prompt + completion)
    else:
        rendered = conversation.render(completion)
        probe = conversation.render([template.adapt({"role": first["role"], "content": SENTINEL})])
        prefix = rendered[: shared_length(probe.rpartition(SENTINEL)[0], rendered)]
    text = _after_prompt(conversation, prompt, prefix, completion, rendered)
    if (last := completion[-1])["role"] == "assistant":
        text = _restore_content(conversation, prompt, prefix, completion, text)
        text = text.removesuffix(template.next_header) + missing_ending(template, last, text)
    if first["role"] == "assistant":
        if not text.startswith(prefix):
            text = _continue_prefill(conversation, prompt, prefix, completion, text)
        text = _close_reasoning(prefix, text)
    if text != rendered or first["role"] != "assistant":
        conversation.row.report.is_corrected = True
    return Turn(prefix, text)


def _after_prompt(conversation: Conversation, prompt: Chat, prefix: str, completion: Chat, text: str) -> str:
    """Return `text` with the earlier messages as `prefix` has them. Templates rewrite those once an answer follows.

    From the prefix `Q, think + call, result, A:` and the text `Q, call, result, A: Cold`, it makes
    `Q, think + call, result, A: Cold`. The seam is found by rendering both with a sentinel in the last message.
    """
    if text.startswith(prefix.removesuffix(conversation.template.generation_prompt)):
        return text
    marked = [conversation.template.adapt(_with_sentinel(message)) for message in prompt]
    _, found, text_tail = conversation.render(marked + completion).rpartition(SENTINEL)
    prefix_tail = conversation.render(marked, add_generation_prompt=True).rpartition(SENTINEL)[2]
    # What directly follows the sentinel, such as the quotation mark of an argument, may not follow the real value.
    length = shared_length(prefix_tail[::-1], prefix[: -len(prefix_tail) - 1 : -1])
    own = prefix_tail[: len(prefix_tail) - length]
    if not found or not text_tail.startswith(own) or (own and "tool_calls" not in prompt[-1]):
        return text
    return prefix[: len(prefix) - length] + text_tail[len(own) :]


def _with_sentinel(message: Message) -> Message:
    if "tool_calls" not in message:
        return message | {"content": SENTINEL}
    calls = [call | {"function": call["function"] | {"arguments": {"key": SENTINEL}}} for call in message["tool_calls"]]
    return message | {"content": SENTINEL if content_text(message) else "", "tool_calls": calls}


def _restore_content(conversation: Conversation, prompt: Chat, prefix: str, completion: Chat, text: str) -> str:
    """Put back what a template strips from an answer, because it takes every answer for an earlier one."""
    *others, last = completion
    content, start = content_text(last), _answer_start(prefix, text)
    is_doubled = END_THINK in content and _DOUBLED_REASONING.search(text, start - _TAIL)
    if contains(text[start:], content) and not is_doubled:
        return text
    placeholder = SENTINEL.upper()
    blank = [*others, conversation.template.adapt(last | {"content": placeholder})]
    blank_text = _after_prompt(conversation, prompt, prefix, blank, conversation.render(prompt + blank))
    before, found, after = blank_text.rpartition(placeholder)
    if found and END_THINK in content and (empty := _EMPTY_REASONING.search(before, len(before) - _TAIL)):
        before = before[: empty.start()] + ("" if THINK in content else THINK)
    return before + content + after if found else text


def _continue_prefill(conversation: Conversation, prompt: Chat, prefix: str, completion: Chat, text: str) -> str:
    """Join a generation prompt that begins the answer and an answer that begins otherwise.

    From the prefix `A: <think>` and the text `A: Cold`, it makes `A: <think>Cold`.
    """
    start = _answer_start(prefix, text)
    prefill, answer, first = prefix[start:], text[start:], completion[0]
    if opened := _OPEN_REASONING.search(prefill):
        return prefix + answer.lstrip().removeprefix(opened[1] + opened[2]).lstrip()
    if not prefill.strip():
        return prefix + answer
    if reasoning_field(first).strip() or split_reasoning(content_text(first))[0]:
        if contains(answer, reasoning_field(first) or split_reasoning(content_text(first))[0]):
            advice = "so set chat_template_kwargs to turn thinking on"
            conversation.row.report.warnings.add(f"the answer has reasoning that its generation prompt skips, {advice}")
            return text
        return prefix + answer
    # If the prefill opens the reasoning in other words, the template knows how to close it.
    thinking = [conversation.template.adapt(first | {"reasoning_content": SENTINEL.upper()}), *completion[1:]]
    probe = _after_prompt(conversation, prompt, prefix, thinking, conversation.render(prompt + thinking))
    return probe.replace(SENTINEL.upper(), "") if probe.startswith(prefix + SENTINEL.upper()) else prefix + answer


def _close_reasoning(prefix: str, text: str) -> str:
    """End the reasoning that a generation prompt opens, if the answer does not."""
    opened = _OPEN_REASONING.search(prefix, len(prefix) - _TAIL)
    if opened is None or not text.startswith(prefix):
        return text
    bracket, name, space = opened.groups()
    closing, answer = f"{bracket}/{name}", text[len(prefix) :]
    return text if closing in answer else prefix + closing + 2 * space + answer


def _answer_start(prefix: str, text: str) -> int:
    """Return where two texts part, moved back to the start of a tag or a word that they only begin alike."""
    start = shared_length(prefix, text)
    if start < len(prefix) and (unfinished := _UNFINISHED_TAG.search(prefix, max(start - _TAIL, 0), start)):
        start = unfinished.start()
    while 0 < start < len(prefix) and prefix[start - 1 : start + 1].isalpha():
        start -= 1
    return start


def render_turns(conversation: Conversation, indices: Sequence[int], with_context: bool = False) -> Sequence[Turn]:
    """Render each of the messages at `indices` after those before it.

    Rendering every prompt in full takes quadratic time. So a long chat is rendered through a window of its latest
    messages, behind the text of the earlier ones. The last prompt, rendered in full, shows whether that was right.
    """
    messages = conversation.messages

    def render(prompt: Chat, index: int) -> Turn:
        turn = render_turn(conversation, prompt, [messages[index]])
        return turn._replace(context_length=context_length(conversation, prompt, turn.prompt)) if with_context else turn

    def through_window() -> Iterator[Turn]:
        head: Chat = []
        start, history, stub = 0, "", ""  # In the window's text, `stub` stands where the whole chat has `history`.
        for number, index in enumerate(indices):
            prompt, text, context = render(head + messages[start:index], index)
            if not (prompt.startswith(stub) and text.startswith(stub)):
                return
            whole = history + prompt[len(stub) :]
            yield Turn(whole, history + text[len(stub) :], context)
            if index - start > _WINDOW and number > 1 and indices[-1] - index > _WINDOW // 2:
                start = indices[number - 2]
                head = _window_head(messages, start)
                short = conversation.render(head + messages[start:index], add_generation_prompt=True)
                shared = shared_length(short[::-1], whole[: -len(short) - 1 : -1])
                stub, history = short[: len(short) - shared], whole[: len(whole) - shared]

    in_full = (render(messages[:index], index) for index in indices)
    if not indices or indices[-1] <= 2 * _WINDOW:
        return list(in_full)
    last_prompt = conversation.render(messages[: indices[-1]], add_generation_prompt=True)
    turns = _compact(through_window(), last_prompt)
    return turns if len(turns) == len(indices) and turns[-1].prompt == last_prompt else _compact(in_full, last_prompt)


def _compact(turns: Iterable[Turn], base: str) -> Sequence[Turn]:
    """Keep of each turn only what follows the start that it shares with `base`."""
    tails = []
    for prompt, text, context in turns:
        start = min(shared_length(prompt, base), shared_length(prompt, text))
        tails.append((start, Turn(prompt[start:], text[start:], context)))

    def get(index: int) -> Turn:
        start, (prompt, text, context) = tails[index]
        return Turn(base[:start] + prompt, base[:start] + text, context)

    return LazySequence(len(tails), get)


def _window_head(messages: Chat, start: int) -> Chat:
    """Return the system message and the question to which the message at `start` belongs."""
    question = next(([messages[at]] for at in range(start - 1, -1, -1) if messages[at]["role"] == "user"), [])
    return [messages[0], *question] if messages[0]["role"] in ("system", "developer") else question


def context_length(conversation: Conversation, prompt: Chat, text: str, add_generation_prompt: bool = True) -> int:
    """Return how many of the last characters of `text`, a rendered prompt, follow the assistant's last message."""
    index = next((at for at in range(len(prompt), 0, -1) if prompt[at - 1]["role"] == "assistant"), 0)
    if index in (0, len(prompt)):
        return 0 if index else len(text)
    marked = conversation.template.adapt(prompt[index] | {"content": SENTINEL + content_text(prompt[index]).lstrip()})
    chat = [*prompt[:index], marked, *prompt[index + 1 :]]
    _, found, rest = conversation.render(chat, add_generation_prompt=add_generation_prompt).rpartition(SENTINEL)
    return len(rest) if found and text.endswith(rest) else 0
