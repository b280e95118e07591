"""Writes Ollama's Modelfile. Its Go template is derived from what the Jinja template writes around probe messages."""

import re
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.data.chat import SENTINEL, ChatTemplate
from burnish.tools.gguf.probes import as_chat
from burnish.tools.gguf.vocabulary import Vocabulary

_SYSTEM, _TURNS = f"{SENTINEL}s", [f"{SENTINEL}{index}" for index in range(5)]


@dataclass
class _Layout:
    """The text around the messages of a chat. `render` and `as_go` do the same with it."""

    start: str
    before_answer: str
    after_answer: str
    end: str
    before_system: str = ""
    after_system: str | None = None  # It is None if there is no place for a system message.
    system_is_last: bool = False  # Mistral's templates put it in the last question.

    def render(self, turns: list[str], system: str | None) -> str:
        if system and self.after_system is not None:
            index = len(turns) - 1 if self.system_is_last else 0
            turns = [*turns[:index], system + self.after_system + turns[index], *turns[index + 1 :]]
        between = [self.before_answer, self.after_answer] * (len(turns) // 2) + [self.end]
        start = self.before_system if system and self.after_system is not None else self.start
        return start + "".join(turn + text for turn, text in zip(turns, between, strict=True))

    def as_go(self) -> str:
        start, system = _go(self.start), ""
        if self.after_system is not None:
            start = "{{ if .System }}" + _go(self.before_system) + "{{ else }}" + start + "{{ end }}"
            is_its_turn = "(eq (len (slice $.Messages $i)) 1)" if self.system_is_last else "(not $role)"
            system = "{{ if and $.System " + is_its_turn + " }}{{ $.System }}" + _go(self.after_system) + "{{ end }}"
        question = "{{ if $role }}" + _go(self.after_answer) + "{{ end }}" + system
        return (
            start + '{{ $role := "" }}{{ range $i, $message := .Messages }}{{ if ne .Role "system" }}'
            '{{ if eq .Role "assistant" }}' + _go(self.before_answer) + "{{ else }}" + question + "{{ end }}"
            "{{ .Content }}{{ $role = .Role }}{{ end }}{{ end }}"
            '{{ if ne $role "assistant" }}' + _go(self.end) + "{{ end }}"
        )  # fmt: skip


def _go(text: str) -> str:
    """Return an action that writes `text`. Nothing in it can end the string, the action or the Modelfile's line."""
    plain = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = "".join(plain.get(char) or (char if char.isprintable() else rf"\U{ord(char):08x}") for char in text)
    return '{{ "' + escaped + '" }}' if text else ""


def _derive(template: ChatTemplate, vocabulary: Vocabulary) -> tuple[_Layout | None, list[str]]:
    """Return the layout, and what it renders differently from the trained template."""

    def trained(turns: list[str], system: str | None = None) -> str:
        text = template.try_apply(as_chat(*turns, system=system), None, add_generation_prompt=True)
        return text and vocabulary.lead + text.removeprefix(vocabulary.bos)  # Ollama adds the BOS too.

    def around(turns: list[str], system: str | None = None) -> list[str]:
        return re.split(f"{SENTINEL}.", trained(turns, system))

    if len(single := around(_TURNS[:1])) != 2:
        return None, []
    (start, end), several = single, around(_TURNS[:3])
    before_answer, after_answer = several[1:3] if len(several) == 4 else (end, start)
    layout = _Layout(start, before_answer, after_answer, end)
    if len(with_system := around(_TURNS[:1], _SYSTEM)) == 3:
        layout.before_system, layout.after_system = with_system[:2]
        text = trained(_TURNS[:3], _SYSTEM)
        layout.system_is_last = text.find(_SYSTEM) > text.find(_TURNS[0])
    cases = {
        "chats of several turns": (_TURNS, None),
        "system messages": (_TURNS if trained(_TURNS) == layout.render(_TURNS, None) else _TURNS[:1], _SYSTEM),
        "whitespace around a message": ([f" {SENTINEL}\n"], None),
        "reasoning in earlier answers": (["?", "<think>\n?\n</think>\n\n!", "?"], None),
    }
    limits = [label for label, case in cases.items() if trained(*case) != layout.render(*case)]
    limits += [
        label for word, label in (("tool", "tools"), ("strftime_now", "today's date")) if word in template.source
    ]
    return layout, limits


def modelfile(file_name: str, tokenizer: Tokenizer, vocabulary: Vocabulary) -> tuple[str, list[str]]:
    """Return the text of the Modelfile, and notes on what it cannot express."""
    lines, notes = [f'FROM "./{file_name}"' if " " in file_name else f"FROM ./{file_name}"], []
    layout, limits = _derive(ChatTemplate(tokenizer), vocabulary) if tokenizer.chat_template else (None, [])
    if tokenizer.chat_template is None:
        notes.append("The model has no chat template, so give it plain text.")
    elif layout is None:
        notes.append("The chat template has no form in Go, so Ollama passes prompts on as they are. Write a TEMPLATE.")
    elif limits:
        notes.append(f"Ollama's TEMPLATE does not render these as the trained template does: {', '.join(limits)}.")
    lines += [f"# {note}" for note in notes]
    lines.append('TEMPLATE """' + (layout.as_go() if layout else "{{ .Prompt }}") + '"""')
    # A Modelfile has no escapes. The file itself ends an answer at a token that is not listed here.
    added = (text for token, text in vocabulary.stop_tokens.items() if token in tokenizer.added_tokens_decoder)
    stops = [text for text in added if text.isprintable() and '"' not in text]
    return "\n".join([*lines, *(f'PARAMETER stop "{text}"' for text in stops), ""]), notes
