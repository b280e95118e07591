"""Sources of activations, such as a language model that reads text, and the order in which a run takes them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from burnish.data.sequence import TokenSequence
from burnish.sae.extractor import ActivationExtractor, Contexts
from burnish.utils import InputError
from burnish.utils.fingerprint import fingerprint, weights_fingerprint
from burnish.utils.seeds import permutation
from burnish.utils.transfers import to_device

Indices = NDArray[np.int64]


class ActivationSource(ABC):
    """Activations that are read in chunks, such as the tokens of one context. Its length is its number of tokens."""

    is_mixed = False  # It is true if every chunk is one token, so that shuffling the chunks shuffles the tokens.

    def __init__(self, lengths: Indices) -> None:
        self.lengths = lengths  # the number of tokens in every chunk
        self.chunks = np.arange(len(lengths))  # the chunks that are left after a `split`

    @abstractmethod
    def _read(self, chunks: Indices) -> dict[str, Tensor]: ...

    @abstractmethod
    def digest(self) -> str:
        """Return a fingerprint of the activations, by which a resumed run recognizes its data."""

    def __len__(self) -> int:
        return int(self.lengths[self.chunks].sum())

    def read(self, chunks: Indices) -> dict[str, Tensor]:
        """Return the chunks' activations by hook, as [tokens, width]."""
        activations = self._read(chunks)
        for hook, values in activations.items():
            if not torch.stack(values.aminmax()).isfinite().all():
                count = int((~values.isfinite()).any(1).sum())
                raise InputError(f"{count:,} of {len(values):,} activations at {hook} are not finite.")
        return activations

    def split(self, tokens: int) -> tuple[Self, Self]:
        """Return a source of the fewest leading chunks that hold `tokens`, and a source of the rest."""
        count = int(np.searchsorted(self.lengths[self.chunks[:tokens]].cumsum(), tokens)) + 1
        first, rest = copy(self), copy(self)
        first.chunks, rest.chunks = np.split(self.chunks, [count])
        return first, rest

    def sample(self, tokens: int, seed: int) -> tuple[Self, Self]:
        """Return what `split` does, but of random chunks. Both sources keep the order of the data."""
        shuffled = copy(self)
        shuffled.chunks = self.chunks[permutation(len(self.chunks), seed, "held out")]
        first, rest = shuffled.split(tokens)
        first.chunks, rest.chunks = np.sort(first.chunks), np.sort(rest.chunks)
        return first, rest

    def pieces(self, tokens: int) -> Iterator[Self]:
        """Yield consecutive sources of about `tokens` tokens."""
        rest = self
        while len(rest.chunks):
            first, rest = rest.split(tokens)
            yield first


class TextActivations(ActivationSource):
    """Activations that a model computes whenever they are read. A chunk is one context."""

    def __init__(self, extractor: ActivationExtractor, contexts: Contexts, hooks: Sequence[str]) -> None:
        super().__init__(np.array([context.num_loss_tokens for context in contexts]))
        self.extractor, self._contexts, self.hooks = extractor, contexts, hooks

    @property
    def contexts(self) -> list[TokenSequence]:
        """The contexts that are left after a `split`."""
        return [self._contexts[chunk] for chunk in self.chunks.tolist()]

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        return self.extractor.activations([self._contexts[chunk] for chunk in chunks], self.hooks)

    def digest(self) -> str:
        return fingerprint([self.contexts, self.extractor.fingerprint])


class TensorActivations(ActivationSource):
    """Activations that the user passed in, as one tensor of [..., width] for every hook."""

    is_mixed = True

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        for tensor in tensors.values():
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dim() >= 2 and tensor.numel()):
                raise InputError("activations must be a tensor of floats with the shape [tokens, width].")
        self._tensors = {name: tensor.detach().flatten(0, -2) for name, tensor in tensors.items()}
        count, *others = set(map(len, self._tensors.values()))
        if others:
            raise InputError("The activations of all hooks must have the same number of tokens.")
        super().__init__(np.ones(count, np.int64))
        for piece in self.pieces(1 << 14):  # Reading finds a bad value before training starts.
            piece.read(piece.chunks)

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        return {
            name: tensor.index_select(0, to_device(chunks, tensor.device)) for name, tensor in self._tensors.items()
        }

    def digest(self) -> str:
        return weights_fingerprint(self._tensors.values())


class ActivationStream:
    """Repeats a source's tokens without end. If it shuffles, the chunks have a new order in every epoch."""

    def __init__(self, source: ActivationSource, seed: int, shuffles: bool) -> None:
        self._source, self._seed, self._shuffles = source, seed, shuffles
        self._tokens = len(source)
        self._epoch = lru_cache(maxsize=2)(self._epoch_order)

    def read(self, start: int, stop: int) -> dict[str, Tensor]:
        """Return the tokens `start:stop` of the stream by hook, as [tokens, width]."""
        parts, skipped = [], 0
        for epoch in range(start // self._tokens, (stop - 1) // self._tokens + 1):
            chunks, ends = self._epoch(epoch)
            low, high = start - epoch * self._tokens, stop - epoch * self._tokens
            first = int(np.searchsorted(ends, low, side="right"))
            skipped += max(low - (int(ends[first - 1]) if first else 0), 0)
            parts.append(chunks[first : np.searchsorted(ends, high) + 1])
        activations = self._source.read(np.concatenate(parts))
        return {hook: values[skipped : skipped + stop - start] for hook, values in activations.items()}

    def _epoch_order(self, epoch: int) -> tuple[Indices, Indices]:
        chunks = self._source.chunks
        chunks = chunks[permutation(len(chunks), self._seed, "order", epoch)] if self._shuffles else chunks
        return chunks, self._source.lengths[chunks].cumsum()
