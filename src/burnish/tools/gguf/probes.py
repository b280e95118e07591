"""The chats and texts on which a file is compared with the trained model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.data.chat import ChatTemplate
from burnish.data.messages import Chat
from burnish.data.tokenization import adds_bos

_SYSTEM = "Answer in one sentence."
_TURNS = (  # The last text of each is the answer, on which probabilities are compared.
    ("Why is the sky blue?", "Air scatters blue light more than red light, so blue reaches us from every direction."),
    ("Hi!", "Hello.", "What's 12 * 12?", "It is 144, because 12 times 10 is 120 and 12 times 2 is 24."),
    ("Add two numbers in Python.", "Use a function:\n\ndef add(first, second):\n    return first + second"),
)
# Pre-tokenizers disagree on digits, contractions, capitals, punctuation and line breaks.
_SPLITS = (
    "I'm sure they'll say it's 1234567 or 3.14, but DON'T ask McDonald's iPhone (v2024).\n\n"
    'A list:\n- a/b, x_y=f(z);\n- "café" and naïve, 日本語 🙂...\nThe end!'
)
UNUSUAL_TEXTS = {
    "runs of whitespace": "a  b   c\t\td \n \n\n\n        e\r\n",
    "combining accents and ligatures": "cafe\u0301 \ufb01n \uff21\u00b2",
    "other scripts": "ПриВет, ΑΘήνα, ÉCOLE, مرحبا ١٢٣٤, नमस्ते, 안녕, สวัสดี",
    "a leading space": " a",
}


class Probe(NamedTuple):
    """A text, with the chat from which it was rendered."""

    text: str
    chat: Chat | None = None  # Plain text has none.


def prompts(tokenizer: Tokenizer) -> list[Probe]:
    """Return prompts that llama.cpp must render and tokenize exactly: chats if the tokenizer has a template."""
    turns = [*(texts[:-1] for texts in _TURNS), (_SPLITS,), (*_TURNS[1], "Thanks.")]
    return list(_chats(tokenizer, turns, add_generation_prompt=True)) or [Probe(" ".join(texts)) for texts in turns]


def answered(tokenizer: Tokenizer) -> list[Probe]:
    """Return texts that end in an answer."""
    return list(_chats(tokenizer, _TURNS)) or [Probe(" ".join(texts)) for texts in _TURNS]


def as_chat(*texts: str, system: str | None = None) -> Chat:
    """Return a chat in which the user and the assistant say these texts in turn."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def trained_ids(tokenizer: Tokenizer, probe: Probe) -> list[int]:
    """Return the ids that training gives a text. A chat has a BOS only if its template writes one."""
    ids = tokenizer.encode(probe.text, add_special_tokens=False)
    return [tokenizer.bos_token_id, *ids] if probe.chat is None and adds_bos(tokenizer) else ids


def _chats(tokenizer: Tokenizer, turns: Sequence[tuple[str, ...]], **options: bool) -> Iterator[Probe]:
    """A chat of several turns has a system message, unless the template refuses that."""
    if tokenizer.chat_template is None:
        return
    template = ChatTemplate(tokenizer)
    for texts in turns:
        for system in (_SYSTEM, None) if len(texts) in (3, 4) else (None,):
            if text := template.try_apply(chat := as_chat(*texts, system=system), None, **options):
                yield Probe(text, chat)
                break
