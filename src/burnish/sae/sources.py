"""Where activations come from: a model on text, or ready tensors. Either is a list of chunks of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from burnish.core.errors import InputError
from burnish.core.fingerprint import fingerprint, weights_fingerprint
from burnish.core.seeds import permutation
from burnish.core.tokens import TokenSequence
from burnish.sae.subject import Subject

Indices = NDArray[np.int64]


class Source(ABC):
    is_mixed = False  # whether a shuffle of the chunks is a shuffle of the tokens

    def __init__(self, lengths: Indices) -> None:
        self.lengths = lengths
        self.chunks = np.arange(len(lengths))  # those that belong to this source

    @abstractmethod
    def _read(self, chunks: Indices) -> dict[str, Tensor]: ...

    @abstractmethod
    def digest(self) -> str: ...

    def __len__(self) -> int:
        return int(self.lengths[self.chunks].sum())

    def read(self, chunks: Indices) -> dict[str, Tensor]:
        """By hook, [tokens, width]."""
        found = self._read(chunks)
        for hook, values in found.items():
            if not all(each.isfinite() for each in values.aminmax()):
                count = int((~values.isfinite()).any(1).sum())
                raise InputError(f"{count:,} of {len(values):,} activations at {hook} are not finite.")
        return found

    def split(self, tokens: int) -> tuple[Self, Self]:
        """The fewest leading chunks that have `tokens`, and the rest."""
        first, rest = copy(self), copy(self)
        first.chunks, rest.chunks = np.split(self.chunks, [self._count(self.chunks, tokens)])
        return first, rest

    def pieces(self, tokens: int) -> Iterator[Self]:
        rest = self
        while len(rest.chunks):
            first, rest = rest.split(tokens)
            yield first

    def _count(self, chunks: Indices, tokens: int) -> int:
        return int(np.searchsorted(self.lengths[chunks[:tokens]].cumsum(), tokens)) + 1


class TextSource(Source):
    def __init__(self, subject: Subject, contexts: Sequence[TokenSequence], hooks: Sequence[str]) -> None:
        super().__init__(np.array([each.trained_count for each in contexts]))
        self.subject, self._contexts, self._hooks = subject, contexts, hooks

    @property
    def contexts(self) -> list[TokenSequence]:
        return [self._contexts[each] for each in self.chunks.tolist()]

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        return self.subject.activations([self._contexts[each] for each in chunks], self._hooks)

    def digest(self) -> str:
        return fingerprint([self.contexts, self.subject.fingerprint])


class TensorSource(Source):
    is_mixed = True

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        for each in tensors.values():
            if not (isinstance(each, Tensor) and each.is_floating_point() and each.dim() >= 2 and each.numel()):
                raise InputError("activations must be a tensor of floats with the shape [tokens, width].")
        self._tensors = {name: each.detach().flatten(0, -2) for name, each in tensors.items()}
        count, *others = {len(each) for each in self._tensors.values()}
        if others:
            raise InputError("The activations of all hooks must have the same number of tokens.")
        super().__init__(np.ones(count, np.int64))
        for piece in self.pieces(1 << 14):  # so that a bad value is found before training
            piece.read(piece.chunks)

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        return {
            name: each.index_select(0, torch.from_numpy(chunks).to(each.device)) for name, each in self._tensors.items()
        }

    def digest(self) -> str:
        return weights_fingerprint(self._tensors.values())


class Stream:
    """A source's tokens without end, its chunks in a new order in each epoch."""

    def __init__(self, source: Source, seed: int, shuffles: bool) -> None:
        self._source, self._seed, self._shuffles, self._tokens = source, seed, shuffles, len(source)
        self._epoch = lru_cache(maxsize=2)(self._order)

    def read(self, start: int, stop: int) -> dict[str, Tensor]:
        parts, skipped = [], 0
        for epoch in range(start // self._tokens, (stop - 1) // self._tokens + 1):
            chunks, ends = self._epoch(epoch)
            low, high = start - epoch * self._tokens, stop - epoch * self._tokens
            first = int(np.searchsorted(ends, low, side="right"))
            skipped += max(low - (int(ends[first - 1]) if first else 0), 0)
            parts.append(chunks[first : np.searchsorted(ends, high) + 1])
        found = self._source.read(np.concatenate(parts))
        return {hook: values[skipped : skipped + stop - start] for hook, values in found.items()}

    def _order(self, epoch: int) -> tuple[Indices, Indices]:
        chunks = self._source.chunks
        chunks = chunks[permutation(len(chunks), self._seed, "order", epoch)] if self._shuffles else chunks
        return chunks, self._source.lengths[chunks].cumsum()
