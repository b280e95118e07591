"""Rows as a run would tokenize them."""

from itertools import groupby

import numpy as np

import burnish
from burnish.data.loading import load_examples
from burnish.data.sft import SFTPreprocessor

import tiny

TOKENIZER = tiny.tokenizer()


def loaded(source, preprocessor=SFTPreprocessor, config=burnish.SFTConfig, tokenizer=TOKENIZER, **fields):
    return load_examples(source, "rows", preprocessor(tokenizer, config(**fields)), True)


def tokens(source, **options):
    examples = loaded(source, **options).items
    return [
        (part.ids.tolist(), part.loss_mask.tolist()) for item in examples for part in getattr(item, "sequences", item)
    ]


def texts(items):
    return [TOKENIZER.decode(item[0].ids.tolist(), skip_special_tokens=True) for item in items]


def trained_spans(sequence, tokenizer):
    """Return the text before each stretch of trained tokens, and that of the stretch."""
    spans = np.flatnonzero(np.diff(sequence.loss_mask, prepend=False, append=False)).reshape(-1, 2)
    return [
        (tokenizer.decode(sequence.ids[:start]), tokenizer.decode(sequence.ids[start:stop])) for start, stop in spans
    ]


def bracketed(sequences, tokenizer):
    """Return the sequences' texts between bars, with the trained stretches in [brackets]."""

    def text(sequence):
        runs = groupby(zip(sequence.ids.tolist(), sequence.loss_mask, strict=True), key=lambda pair: pair[1])
        return "".join(("[{}]" if on else "{}").format(tokenizer.decode([t for t, _ in run])) for on, run in runs)

    return " | ".join(map(text, sequences))
