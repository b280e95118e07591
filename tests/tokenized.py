"""Rows as a run would tokenize them."""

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
