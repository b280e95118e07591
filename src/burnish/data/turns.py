"""Masks that train the assistant's turns alone, with any chat template."""

import re
from dataclasses import replace

import numpy as np

from burnish.data.chat import Chat
from burnish.data.rows import BadRowError, Row
from burnish.data.sequence import TokenSequence, common_prefix
from burnish.data.tokenization import Text, TextTokenizer, Work

_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")


def is_weighted(chat: Text) -> bool:
    """Whether it has OpenAI's `weight`, which is 0 on an answer that is only context."""
    weights = [] if isinstance(chat, str) else [each["weight"] for each in chat if each.get("weight") is not None]
    if any(each not in (0, 1) for each in weights):
        raise BadRowError("a message's 'weight' must be 0 or 1")
    return bool(weights)


def assistant_turns(preprocessor: TextTokenizer, chat: Chat, row: Row, first: int = 0) -> Work[list[TokenSequence]]:
    """Sequences that train each answer from message `first` on once, in the context the model would see.

    That is one sequence, unless the template rewrites earlier turns, as by removing their reasoning.
    """
    if first == 0 and not is_weighted(chat) and _MARKER.search(str(preprocessor.tokenizer.chat_template)):
        marked = preprocessor.render(chat, row, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        return [preprocessor.framed(marked["input_ids"], marked["assistant_masks"], row)]
    sequences: list[TokenSequence] = []
    for index in range(first, len(chat)):
        if chat[index]["role"] != "assistant" or chat[index].get("weight") == 0:
            continue
        turn = yield from preprocessor.completed(chat[:index], [chat[index]], row)
        if sequences and common_prefix(sequences[-1].ids, turn.ids) == len(sequences[-1]):
            earlier = sequences.pop()
            turn = replace(turn, loss_mask=turn.loss_mask | np.pad(earlier.loss_mask, (0, len(turn) - len(earlier))))
        sequences.append(turn)
    return sequences
