"""`SequenceState`, one sample on its way through the engine."""

import math
from collections.abc import Sequence

import numpy as np

from burnish.kernels.paged import PAGE_SIZE, empty_slots
from burnish.rollout.draw import random_bits
from burnish.rollout.requests import Completion, SamplingParams, SamplingRequest
from burnish.rollout.states import Snapshot
from burnish.utils.terms import DivergenceError


class SequenceState:
    """A prompt, and the turns that have been sampled or appended after it.

    The prompt's last token is the input of the first decoding step, so the tokens before it are the shared ones.
    """

    def __init__(self, request: SamplingRequest, seed: int, pauses: bool = False) -> None:
        self.seed, self.pauses, self.turns = seed, pauses, 0
        self.position_offset = 0  # how far images shift the positions after them, as in Qwen-VL
        self.shared_tokens = len(request.prompt) - 1
        self.pages: list[int] = []
        self.cached_tokens = 0  # Their keys and values are in the pages, or will be when the device gets there.
        self.slot = 0  # its place among the running sequences
        self.states: Snapshot | None = None  # the mixers' after the cached tokens, while it is paused
        self.begin_turn(request)

    def begin_turn(self, request: SamplingRequest) -> None:
        """Go on after the request's prompt, which begins with the tokens that are cached."""
        self.request, self.turns = request, self.turns + 1
        self.tokens: list[int] = request.prompt.tolist()
        self.max_length = len(self.tokens) + request.max_tokens
        self.completion: Completion | None = None  # that of this turn, once it has ended
        self._ids: list[int] = []
        self._scores: list[Sequence[float]] = []
        self._bits = random_bits(self.seed, request.drawn, request.max_tokens)

    @property
    def next_bits(self) -> int:
        """Return the random number for the token after the first one that is not cached."""
        return int(self._bits[self.cached_tokens + 1 - self.max_length])

    def record(self, drawn: Sequence[float], params: SamplingParams) -> None:
        """Append a token, given as a column of `TokenSampler.draw`. Set `completion` if it ends the turn."""
        if math.isnan(drawn[1]):
            problem = "The model's logits are not finite, so it cannot be sampled"
            raise DivergenceError(f"{problem}. Try a lower learning_rate, or bf16 or fp32.")
        self.tokens.append(int(drawn[0]))
        self._ids.append(int(drawn[0]))
        self._scores.append(drawn[1:])
        if params.on_token is not None:
            params.on_token(self._ids)
        if (is_finished := params.is_finished(self._ids)) or len(self.tokens) == self.max_length:
            scores = np.array(self._scores, np.float32)
            ids, top_logprobs = np.hsplit(scores[:, 2:], 2)
            top = (ids.astype(np.int32), top_logprobs) if params.top_logprobs else (None, None)
            logprobs, entropies = scores[:, :2].T.copy()
            self.completion = Completion(np.array(self._ids, np.int32), logprobs, entropies, not is_finished, *top)

    def slot_of(self, position: int) -> int:
        """Return where a token that is not shared lies along the pages."""
        return position + int(empty_slots(self.shared_tokens))

    def cache_slots(self, stop: int) -> np.ndarray:
        """Return where the first `stop` tokens are in the cache, as page * PAGE_SIZE + offset."""
        slots = np.arange(stop)
        slots[self.shared_tokens :] += empty_slots(self.shared_tokens)
        return np.array(self.pages, np.int64)[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE

    def pages_for(self, tokens: int) -> int:
        """Return the number of pages that hold so many tokens, which are more than the shared ones."""
        return self.slot_of(tokens - 1) // PAGE_SIZE + 1
