"""Remembers the ids of words, for tokenizers that end a token before every space that follows a word.

The tokenizer spends most of its time splitting a text and tracking offsets, and a large dataset has few new words.
"""

import json
import re
import string
from itertools import chain, product
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.normalizers import NFC
from transformers import TokenizersBackend

_CUT = re.compile(r"(?<=[!-~])(?= )")  # before a space that follows visible ASCII
_MAX_WORDS, _MAX_WORD_CHARS = 1 << 17, 48
_PROBE_TAILS = ("", "a", "A", "1", ".", "'s", " ", " a", "\n", "é", "中")
_caches: WeakKeyDictionary[TokenizersBackend, tuple[object, "WordCache | None"]] = WeakKeyDictionary()


class WordCache:
    """The token ids of the words that a tokenizer has seen."""

    def __init__(self) -> None:
        self._ids: dict[str, bytes] = {}

    @classmethod
    def of(cls, tokenizer: TokenizersBackend) -> "WordCache | None":
        """Return the tokenizer's cache, or None if a token might span two words."""
        backend = tokenizer.backend_tokenizer
        parts = (backend.get_vocab_size(), backend.normalizer, backend.pre_tokenizer)
        # A user can change any of these on a tokenizer that has a cache already.
        state = repr(parts), backend.encode_special_tokens, getattr(backend.model, "dropout", None)
        if tokenizer not in _caches or _caches[tokenizer][0] != state:
            _caches[tokenizer] = state, cls() if _splits_at_words(backend) else None
        return _caches[tokenizer][1]

    def encode(self, backend: Tokenizer, texts: list[str]) -> list[NDArray[np.int32]]:
        """Return the ids of each text, without special tokens."""
        if len(self._ids) > _MAX_WORDS:
            self._ids = {}
        known, words = self._ids, list(map(_CUT.split, texts))
        new = list(set(chain.from_iterable(words)).difference(known))
        encodings = backend.encode_batch_fast(new, add_special_tokens=False)
        known.update(zip(new, (np.array(encoding.ids, np.int32).tobytes() for encoding in encodings), strict=True))
        ids = [np.frombuffer(bytearray().join(map(known.__getitem__, text)), np.int32) for text in words]
        for word in new:
            if len(word) > _MAX_WORD_CHARS:
                del known[word]
        return ids


def _splits_at_words(backend: Tokenizer) -> bool:
    model, splitter = backend.model, backend.pre_tokenizer
    if type(model) is not BPE or model.dropout or splitter is None:
        return False
    if backend.normalizer is not None and type(backend.normalizer) is not NFC:
        return False
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or _CUT.search(token.content) for token in added):
        return False
    settings = json.loads(splitter.__getstate__())
    for step in settings.get("pretokenizers", [settings]):
        looks_back = re.search(r"\(\?<[=!]|(?<!\[)\^|\\[AbBG]", step.get("pattern", {}).get("Regex", ""))
        if step["type"] not in ("ByteLevel", "Split", "Digits") or step.get("add_prefix_space") or looks_back:
            return False

    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in splitter.pre_tokenize_str(text)]

    heads = (start + end for start, end in product(("", "a"), string.printable.strip()))
    return all(
        pieces(f"{head} {tail}") == pieces(head) + pieces(f" {tail}") for head, tail in product(heads, _PROBE_TAILS)
    )
