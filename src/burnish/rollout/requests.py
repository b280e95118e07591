"""What a sampler is asked for and what it returns."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from burnish.data.prompts import Prompt
from burnish.data.sequence import ImageSpan
from burnish.distributed import RankGroup


@dataclass(frozen=True)
class StopStrings:
    """Texts that end a completion. As in transformers, the token that completes one is kept whole."""

    strings: tuple[str, ...]
    decode: Callable[[list[int]], str]

    def is_reached(self, ids: list[int]) -> bool:
        """Return whether the last tokens of a completion hold one of the strings."""
        longest = max(len(string.encode()) for string in self.strings)
        tail = self.decode(ids[-longest - 1 :])  # A token has at least one byte, and a decoder may strip the first.
        return any(string in tail for string in self.strings)


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are drawn, with the meanings that these names have in vLLM."""

    eos_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    suppressed: tuple[int, ...] = ()
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: StopStrings | None = None
    top_logprobs: int = 0  # A completion also reports this many of the likeliest tokens at each position.
    on_token: Callable[[list[int]], None] | None = None  # The built-in sampler calls it with a turn's tokens so far.

    @property
    def truncates_distribution(self) -> bool:
        """Return whether tokens are drawn from another distribution than the one that scores them."""
        return bool(self.top_k or self.top_p < 1 or self.min_p or self.repetition_penalty != 1)

    @property
    def head_options(self) -> dict[str, Any]:
        """Return the keyword arguments that define the policy, and so also apply when a completion is scored."""
        return {"temperature": self.temperature, "suppressed": self.suppressed}

    def is_finished(self, ids: list[int]) -> bool:
        """Return whether a completion has ended with an EOS token or a stop string."""
        return ids[-1] in self.eos_token_ids or (self.stop is not None and self.stop.is_reached(ids))


@dataclass(frozen=True)
class SamplingRequest:
    """A prompt that a sampler is to complete, once for each seed."""

    prompt: NDArray[np.int32]
    seeds: Sequence[int]  # One for each completion.
    max_tokens: int
    images: Sequence[ImageSpan] = ()
    source: Prompt | None = None  # Errors name its row, and a server takes images only inside its chat.
    drawn: int = 0  # The seeds have given so many tokens in earlier turns.


@dataclass(frozen=True)
class Completion:
    """The tokens that were sampled after one prompt. Its arrays are [tokens]."""

    ids: NDArray[np.int32]  # These include the EOS token, if there is one.
    logprobs: NDArray[np.float32]  # Computed with `SamplingParams.head_options`.
    entropies: NDArray[np.float32]  # NaN if a server sampled.
    is_truncated: bool
    top_ids: NDArray[np.int32] | None = None  # [tokens, top_logprobs], if those were asked for
    top_logprobs: NDArray[np.float32] | None = None

    def select(self, mask: NDArray[np.bool_]) -> "Completion":
        """Return the tokens that `mask` marks."""
        arrays: dict[str, Any] = {name: each[mask] for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return replace(self, **arrays)

    @classmethod
    def joined(cls, turns: Sequence["Completion"]) -> "Completion":
        """Return the tokens of several turns, one after the other."""
        arrays = {name: [vars(turn)[name] for turn in turns] for name in vars(turns[0]) if name != "is_truncated"}
        joined = {name: np.concatenate(parts) for name, parts in arrays.items() if parts[0] is not None}
        return cls(**joined, is_truncated=turns[-1].is_truncated)


class Turns(Protocol):
    """Samples one turn at a time for episodes, each of which has a key. The weights must not change meanwhile."""

    needs_fixed_batches: bool  # whether a turn's tokens depend on what else is submitted at the time

    @property
    def is_idle(self) -> bool:
        """Return whether every turn that was submitted has been returned."""

    def submit(self, key: Hashable, request: SamplingRequest) -> None:
        """Queue a turn with one seed."""

    def release(self, key: Hashable) -> None:
        """Free what is kept for an episode's next turn."""

    def step(self) -> list[tuple[Hashable, Completion]]:
        """Do a little work, and return the turns that have ended."""


class Sampler(Protocol):
    """What generates completions: the built-in sampler, or a vLLM server."""

    ranks: RankGroup  # They decode the same sequences together.

    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        """Return each request's completions under the current weights. All ranks call this together."""

    def push_weights(self, sampling: SamplingParams) -> None:
        """Let `turns` sample with the current weights. All ranks call this together."""

    def share(self, count: int) -> slice:
        """Return the prompts whose episodes this rank plays."""

    def turns(
        self, first: Sequence[SamplingRequest], sampling: SamplingParams, go_on: bool
    ) -> AbstractContextManager[Turns]:
        """Yield a sampler for episodes whose `first` turns are these. With `go_on`, they may have more."""
