"""The interface of a sampler, and `TokenSampler`, which draws tokens from logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from burnish.data.prompts import Prompt
from burnish.data.sequence import ImageSpan
from burnish.distributed.world import RankGroup
from burnish.utils.errors import RunError


@dataclass(frozen=True)
class SamplingParams:
    eos_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    suppressed: tuple[int, ...] = ()
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def truncates_distribution(self) -> bool:
        """Return whether tokens are drawn from another distribution than the one that scores them."""
        return bool(self.top_k or self.top_p < 1 or self.min_p or self.repetition_penalty != 1)

    @property
    def head_options(self) -> dict[str, Any]:
        """Return the keyword arguments that define the policy, and so also apply when a completion is scored."""
        return {"temperature": self.temperature, "suppressed": self.suppressed}


@dataclass(frozen=True)
class SamplingRequest:
    prompt: NDArray[np.int32]
    seeds: Sequence[int]  # One for each completion.
    max_tokens: int
    images: Sequence[ImageSpan] = ()
    source: Prompt | None = None  # A server needs it, because it takes images only inside a chat.


@dataclass(frozen=True)
class Completion:
    ids: NDArray[np.int32]  # These include the EOS token, if there is one.
    logprobs: NDArray[np.float32]  # Computed with `SamplingParams.head_options`.
    entropies: NDArray[np.float32]  # NaN if a server sampled.
    is_truncated: bool


class Sampler(Protocol):
    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        """Return each request's completions under the current weights. All ranks call this together."""


class TokenSampler:
    """Draws tokens. A completion's seed fixes its random numbers in advance, whatever the batch and the device."""

    def __init__(
        self, requests: Sequence[SamplingRequest], params: SamplingParams, device: torch.device, tp_group: RankGroup
    ) -> None:
        self._params, self._tp_group = params, tp_group
        self._row_requests = [request for request in requests for _ in request.seeds]
        self.steps = max(request.max_tokens for request in requests)
        bits = [np.random.PCG64(seed).random_raw(self.steps) for request in requests for seed in request.seeds]
        self._uniforms = torch.from_numpy((np.stack(bits) >> 40).astype(np.float32) / 2**24).to(device)
        self._tokens = torch.zeros_like(self._uniforms, dtype=torch.long)
        self._logprobs, self._entropies = torch.zeros_like(self._uniforms), torch.zeros_like(self._uniforms)
        self._lengths = torch.tensor([request.max_tokens for request in self._row_requests], device=device)
        self._eos_ids = torch.tensor(params.eos_token_ids, dtype=torch.long, device=device)
        self._suppressed = torch.tensor(params.suppressed, dtype=torch.long, device=device)
        self._seen: Tensor | None = None

    def draw(self, logits: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Return the next token of each row and whether it is unfinished. Overwrite `logits`, fp32 [rows, vocab]."""
        logits /= self._params.temperature
        if self._params.suppressed:
            logits.index_fill_(1, self._suppressed, torch.finfo(logits.dtype).min / 1e4)
        logprobs = logits.log_softmax(1)
        probs = logprobs.exp()
        self._entropies[rows, step] = -(probs * logprobs).nan_to_num_(nan=0.0).sum(1)
        if self._params.repetition_penalty != 1:
            probs = self._penalize_repetition(logits, rows).softmax(1)
        probs = _truncate(probs, self._params)

        cumulative = probs.cumsum(1)
        quantiles = self._uniforms[rows, step, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, quantiles, right=True).clamp_(max=probs.shape[1] - 1)
        if probs.device.type != "cpu":  # A parallel cumsum can rise, by rounding, at a token of probability 0.
            tokens = torch.where(probs.gather(1, tokens) > 0, tokens, probs.argmax(1, keepdim=True))
        tokens = self._tp_group.broadcast(tokens)  # Tensor-parallel ranks must agree, whatever their rounding.
        self._logprobs[rows, step] = logprobs.gather(1, tokens)[:, 0]
        self._tokens[rows, step] = tokens = tokens[:, 0]
        if self._seen is not None:
            self._seen[rows, tokens] = True
        lengths = self._lengths[rows]
        is_eos = (tokens[:, None] == self._eos_ids).any(1)
        self._lengths[rows] = lengths = torch.where(is_eos, lengths.clamp(max=step + 1), lengths)
        return tokens, lengths > step + 1

    def completions(self) -> list[Completion]:
        """Return what was drawn: one completion for each seed of each request, in order."""
        tokens, logprobs, entropies = (table.cpu().numpy() for table in (self._tokens, self._logprobs, self._entropies))
        completions = []
        for row, length in enumerate(self._lengths.tolist()):
            if np.isnan(logprobs[row, :length]).any():
                raise RunError("The model's logits are not finite, so it cannot be sampled. Try bf16 or fp32.")
            ids = tokens[row, :length].astype(np.int32)
            is_truncated = ids[-1] not in self._params.eos_token_ids
            completions.append(Completion(ids, logprobs[row, :length], entropies[row, :length], is_truncated))
        return completions

    def _penalize_repetition(self, logits: Tensor, rows: Tensor) -> Tensor:
        if self._seen is None:
            self._seen = logits.new_zeros(len(self._row_requests), logits.shape[1], dtype=torch.bool)
            for row, request in enumerate(self._row_requests):
                self._seen[row, request.prompt.tolist()] = True
        penalty = self._params.repetition_penalty
        return torch.where(self._seen[rows], torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def _truncate(probs: Tensor, params: SamplingParams) -> Tensor:
    """Apply top-k, top-p and min-p in transformers' order. Together they set one threshold for each row."""
    if not (params.top_k or params.top_p < 1 or params.min_p):
        return probs
    if params.top_k == 1:  # Greedy decoding takes the first of equally likely tokens.
        return torch.zeros_like(probs).scatter_(1, probs.argmax(1, keepdim=True), 1.0)
    threshold = params.min_p * probs.amax(1, keepdim=True)
    if params.top_k or params.top_p < 1:
        ranked = probs.topk(min(params.top_k or probs.shape[1], probs.shape[1])).values
        cumulative = ranked.cumsum(1)
        last_kept = (cumulative < params.top_p * cumulative[:, -1:]).sum(1, keepdim=True)
        threshold = threshold.maximum(ranked.gather(1, last_kept.clamp_(max=ranked.shape[1] - 1)))
    return probs.masked_fill_(probs < threshold, 0)
