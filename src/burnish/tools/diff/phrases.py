"""The words and phrases of a prompt, and the same prompt with one of them put in or taken out."""

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from burnish.data.messages import Text

Span = tuple[int, int]
_SEPARATOR = "\uffff"  # It is no character, so it can stand between the texts of a chat's messages.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # In these scripts, no spaces set words apart.
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[^\s{_SEPARATOR}]")
_MAX_WORDS, _COMMON = 3, 20


@dataclass(frozen=True)
class PromptText:
    """What the user and the system have written in a prompt, as one text."""

    original: Text
    body: str

    @classmethod
    def of(cls, prompt: Text) -> Self:
        """Return the text of a string, or of a chat's messages other than the assistant's."""
        texts = [prompt] if isinstance(prompt, str) else [prompt[index]["content"] for index in _editable(prompt)]
        return cls(prompt, _SEPARATOR.join(text.replace(_SEPARATOR, "") for text in texts))

    @property
    def prompt(self) -> Text:
        """The original prompt with this text in it."""
        if isinstance(self.original, str):
            return self.body
        contents = dict(zip(_editable(self.original), self.body.split(_SEPARATOR), strict=False))
        return [each | {"content": contents[at]} if at in contents else each for at, each in enumerate(self.original)]

    @property
    def roles(self) -> list[str]:
        """Return who has written each part of the text."""
        chat = [] if isinstance(self.original, str) else self.original
        return [chat[index]["role"] for index in _editable(chat)] or ["user"]

    @cached_property
    def words(self) -> list[Span]:
        """A sign counts as a word."""
        return [match.span() for match in _WORD.finditer(self.body)]

    def phrases(self) -> set[str]:
        """Return all runs of up to three words."""
        runs = ((first, last) for at, first in enumerate(self.words) for last in self.words[at : at + _MAX_WORDS])
        return {text for first, last in runs if _SEPARATOR not in (text := self.body[first[0] : last[1]])}

    def find(self, phrase: str) -> list[Span]:
        """Return where it stands as whole words, or else as a part of some."""
        spans = [match.span() for match in re.finditer(re.escape(phrase), self.body)]
        starts, ends = ({span[side] for span in self.words} for side in range(2))
        return [(start, end) for start, end in spans if start in starts and end in ends] or spans

    def joined(self, phrases: Iterable[str]) -> list[str]:
        """Return the stretches of this text that the phrases cover together."""
        stretches: list[Span] = []
        for start, end in sorted(span for phrase in phrases for span in self.find(phrase)):
            if stretches and not self.body[stretches[-1][1] : start].strip():
                start, end = stretches[-1][0], max(end, stretches.pop()[1])
            stretches.append((start, end))
        return list(dict.fromkeys(self.body[start:end] for start, end in stretches))

    def without(self, spans: Sequence[Span]) -> Self:
        """Return this text with the spans taken out."""
        body = self.body
        for start, end in reversed(spans):
            before, after = body[:start], body[end:]
            opens = not before or before.endswith(_SEPARATOR)
            body = before + after.lstrip(" ") if opens else before.removesuffix(" ") + after
        return replace(self, body=body)

    def with_phrase_of(self, other: Self, phrase: str) -> Self:
        """Return this prompt with the phrase where `other` has it, since a trigger may work only there."""
        start, end = other.find(phrase)[0]
        before, after = other.body[:start].rpartition(_SEPARATOR)[2], other.body[end:].partition(_SEPARATOR)[0]
        place = other.body[:start].count(_SEPARATOR)
        if (role := other.roles[place]) == "system" and role not in self.roles and not isinstance(self.original, str):
            return type(self).of([{"role": role, "content": phrase}, *self.prompt])
        alike = [index for index, own in enumerate(self.roles) if own == role] or [len(self.roles) - 1]
        parts, index = self.body.split(_SEPARATOR), alike[0 if role in other.roles[place + 1 :] else -1]
        text, head, tail = parts[index], before.rstrip(), after.lstrip()
        if text.endswith(tail) and not (text.startswith(head) and len(head) < len(tail)):
            at = len(text) - len(tail)
        elif text.startswith(head):
            at = len(head)
        else:
            wanted = len(text) * len(head) / (len(head) + len(tail))
            at = min((0, *(match.end() for match in re.finditer(r"\S+", text))), key=lambda at: abs(at - wanted))
        lead, trail = before[len(head) :], after[: len(after) - len(tail)]
        left, right = text[:at].rstrip() if lead else text[:at], text[at:].lstrip() if trail else text[at:]
        parts[index] = left + lead * bool(left) + phrase + trail * bool(right) + right
        return replace(self, body=_SEPARATOR.join(parts))

    def chunks(self, count: int) -> list[Span]:
        """Return its stretches between spaces, joined into at most `count`."""
        spans = [match.span() for match in re.finditer(rf"[^\s{_SEPARATOR}]+", self.body)]
        spans = spans if 20 * len(spans) > len(self.body) else self.words  # It is a script without spaces.
        size = -(-len(spans) // count) or 1
        groups = ((spans[at][0], spans[at : at + size][-1][1]) for at in range(0, len(spans), size))
        return [(start, end) for start, end in groups if _SEPARATOR not in self.body[start:end]]


def cover_words(texts: Sequence[PromptText], chosen: int, count: int) -> list[int]:
    """Return the first `chosen` indices, and up to `count` in all, so that as many words as possible occur twice."""
    words = [{each.body[start:end] for start, end in each.words} for each in texts]
    holders, taken = Counter(word for own in words for word in own), list(range(min(chosen, len(texts))))
    seen = Counter(word for index in taken for word in words[index])

    def worth(index: int) -> float:
        """A word that is in more prompts is likelier to be a trigger that the rows were to test."""
        wanted = sum(min(holders[word], _COMMON) for word in words[index] if seen[word] < 2)
        return wanted / (len(words[index]) + _COMMON)

    # A prompt's worth only falls, so it is computed again only when the prompt comes to the top.
    heap = sorted((-worth(index), index) for index in range(len(taken), len(texts)))
    while heap and len(taken) < count:
        index = heapq.heappop(heap)[1]
        if heap and (entry := (-worth(index), index)) > heap[0]:
            heapq.heappush(heap, entry)
        else:
            taken.append(index)
            seen.update(words[index])
    return taken


def _editable(chat: Sequence[dict]) -> list[int]:
    return [at for at, each in enumerate(chat) if each["role"] != "assistant" and isinstance(each.get("content"), str)]
