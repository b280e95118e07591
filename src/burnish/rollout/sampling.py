"""What a sampler is asked and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from burnish.core.tokens import Span
from burnish.data.prompts import Prompt


@dataclass(frozen=True)
class Sampling:
    end_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    suppressed: tuple[int, ...] = ()
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def is_narrowed(self) -> bool:
        """Whether tokens are drawn from another distribution than the one that scores them."""
        return bool(self.top_k or self.top_p < 1 or self.min_p or self.repetition_penalty != 1)

    @property
    def head_options(self) -> dict[str, Any]:
        """The part that defines the policy, and so applies when a sample is scored too."""
        return {"temperature": self.temperature, "suppressed": self.suppressed}


@dataclass(frozen=True)
class Request:
    prompt: NDArray[np.int32]
    seeds: Sequence[int]  # one a sample, which depends on nothing else
    max_tokens: int
    images: Sequence[Span] = ()
    source: Prompt | None = None  # for a server, which takes images only inside a chat


@dataclass(frozen=True)
class Sample:
    ids: NDArray[np.int32]  # with the end token, if it has one
    logprobs: NDArray[np.float32]  # under `Sampling.head_options`
    entropies: NDArray[np.float32]  # NaN from a server
    is_truncated: bool


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """Each request's samples, from the weights as they are now."""
