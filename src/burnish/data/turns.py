"""Masks that train the assistant's turns alone, with any chat template."""

import re

import numpy as np

from burnish.core.tokens import TokenSequence, common_prefix
from burnish.data.rows import Row
from burnish.data.text import Chat, TextEncoder

_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")


def assistant_turns(encoder: TextEncoder, chat: Chat, row: Row, first: int = 0) -> list[TokenSequence]:
    """Sequences that train each answer from message `first` on once, in the context the model would see.

    That is one sequence, unless the template rewrites earlier turns, as by removing their reasoning.
    """
    if first == 0 and _MARKER.search(str(encoder.tokenizer.chat_template)):
        marked = encoder.render(chat, row, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        return [TokenSequence.of(marked["input_ids"], marked["assistant_masks"])]
    sequences: list[TokenSequence] = []
    for index in range(first, len(chat)):
        if chat[index]["role"] != "assistant":
            continue
        turn = encoder.completed(chat[:index], [chat[index]], row)
        if sequences and common_prefix(sequences[-1].ids, turn.ids) == len(sequences[-1]):
            earlier = sequences.pop()
            turn = TokenSequence(turn.ids, turn.trained | np.pad(earlier.trained, (0, len(turn) - len(earlier))))
        sequences.append(turn)
    return sequences
