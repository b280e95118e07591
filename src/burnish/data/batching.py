"""Calls the tokenizer for many rows at once, with a bound on the text of a call, since its memory follows that."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from burnish.data.word_cache import WordCache


class Request(NamedTuple):
    """A text that a `Task` needs tokenized."""

    text: str
    add_special_tokens: bool = False
    held_chars: int = 0  # what else the task keeps in memory, so that fewer others run beside it


Result = TypeVar("Result")
Ids = NDArray[np.int32]
Task = Generator[Request, Ids, Result]  # yields requests, and is sent their ids
_BATCH_ROWS = 256
_CACHED_TEXTS = 64  # Fewer in a call do not pay for setting up a `WordCache`.
_BATCH_CHARS = 1 << 19
_CHUNK_CHARS = 1 << 16  # A text of more than a batch is tokenized in such chunks.
_OVERLAP = 512  # characters on either side of a cut


def run_tasks(tokenizer: PreTrainedTokenizerBase, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
    """Run tasks side by side, tokenizing their texts in batches, and yield their results in order."""
    running: list[Task[Result]] = []
    requests: dict[int, Request] = {}
    results: dict[int, Result] = {}

    def advance(index: int, ids: Ids | None) -> int:
        try:
            requests[index] = next(running[index]) if ids is None else running[index].send(ids)
        except StopIteration as stop:
            results[index] = stop.value
            return 0
        return len(requests[index].text) + requests[index].held_chars

    def finish() -> Iterator[Result]:
        while requests:
            for adds in (False, True):
                indices = [index for index, request in requests.items() if request.add_special_tokens == adds]
                replies = _tokenize(tokenizer, [requests.pop(index).text for index in indices], adds)
                for index, ids in zip(indices, replies, strict=True):
                    advance(index, ids)
        yield from (results.pop(index) for index in range(len(running)))
        running.clear()

    size = 0
    for task in tasks:
        running.append(task)
        size += advance(len(running) - 1, None)
        if len(running) == _BATCH_ROWS or size >= _BATCH_CHARS:
            yield from finish()
            size = 0
    yield from finish()


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], add_special_tokens: bool) -> Iterator[Ids]:
    batch: list[str] = []
    size = 0
    for text in texts:
        if size + len(text) > 2 * _BATCH_CHARS or len(text) > _BATCH_CHARS:
            yield from _call(tokenizer, batch, add_special_tokens)
            batch, size = [], 0
        if len(text) > _BATCH_CHARS:
            yield _tokenize_long(tokenizer, text, add_special_tokens)
        else:
            batch.append(text)
            size += len(text)
    yield from _call(tokenizer, batch, add_special_tokens)


def _call(tokenizer: PreTrainedTokenizerBase, texts: list[str], add_special_tokens: bool = False) -> list[Ids]:
    options = {"add_special_tokens": add_special_tokens, "return_attention_mask": False, "verbose": False}
    if len(texts) < 2 or not _only_calls_backend(tokenizer):
        return [np.array(ids, np.int32) for ids in tokenizer(texts, **options)["input_ids"]] if texts else []
    # transformers also computes offsets, which take a fifth of the time. Its call resets padding and truncation.
    tokenizer("", **options)
    if len(texts) >= _CACHED_TEXTS and (cache := WordCache.of(tokenizer)) is not None:
        bare = cache.encode(tokenizer.backend_tokenizer, texts)
        if not add_special_tokens:
            return bare
        before, after = (np.array(ids, np.int32) for ids in _special_tokens(tokenizer))
        return [np.concatenate([before, ids, after]) for ids in bare]
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    return [np.array(encoding.ids, np.int32) for encoding in encodings]


def _only_calls_backend(tokenizer: PreTrainedTokenizerBase) -> bool:
    return all(
        getattr(type(tokenizer), name) is getattr(TokenizersBackend, name) for name in ("__call__", "_encode_plus")
    )


def _tokenize_long(tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool) -> Ids:
    """Each chunk is tokenized after the end of the one before, so that its first token is not that of a new text."""
    found = (_find_cut(tokenizer, text, start) for start in range(_CHUNK_CHARS, len(text) - _OVERLAP, _CHUNK_CHARS))
    cuts = [(0, 0, np.zeros(0, np.int32)), *filter(None, found)]
    texts = (text[start:stop] for (start, _, _), (_, stop, _) in pairwise([*cuts, (0, len(text), None)]))
    pieces: list[Ids] = []
    for (_, _, overlap), ids in zip(cuts, chain.from_iterable(_in_calls(tokenizer, texts)), strict=True):
        if pieces and not np.array_equal(pieces[-1][-4:], overlap[-4:]):  # The tokens depend on text further back.
            return _call(tokenizer, [text], add_special_tokens)[0]
        pieces.append(ids[len(overlap) :])
    before, after = _special_tokens(tokenizer) if add_special_tokens else ([], [])
    return np.concatenate([np.array(before, np.int32), *pieces, np.array(after, np.int32)])


def _in_calls(tokenizer: PreTrainedTokenizerBase, texts: Iterator[str]) -> Iterator[list[Ids]]:
    while batch := list(islice(texts, _BATCH_CHARS // _CHUNK_CHARS)):
        yield _call(tokenizer, batch)


def _find_cut(tokenizer: PreTrainedTokenizerBase, text: str, near: int) -> tuple[int, int, Ids] | None:
    """Return where an overlap starts, a place after it that no token crosses, and the overlap's ids."""
    start = max(text.find(" ", near - _OVERLAP, near - _OVERLAP // 2), near - _OVERLAP)
    (around,) = _call(tokenizer, [text[start : near + _OVERLAP]])
    for cut in range(near, near + _OVERLAP // 4):
        (overlap,) = _call(tokenizer, [text[start:cut]])
        if np.array_equal(around[: len(overlap)], overlap):
            return start, cut, overlap
    return None


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[Sequence[int], Sequence[int]]:
    """Return the tokens that the tokenizer adds before and after a text."""
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = framed.index(bare[0])
    return framed[:start], framed[start + len(bare) :]
