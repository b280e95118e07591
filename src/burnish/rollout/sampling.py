"""What a sampler is asked and what it answers."""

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
        """Whether tokens are drawn from another distribution than the one that scores them."""
        return bool(self.top_k or self.top_p < 1 or self.min_p or self.repetition_penalty != 1)

    @property
    def head_options(self) -> dict[str, Any]:
        """The part that defines the policy, and so applies when a sample is scored too."""
        return {"temperature": self.temperature, "suppressed": self.suppressed}


@dataclass(frozen=True)
class SamplingRequest:
    prompt: NDArray[np.int32]
    seeds: Sequence[int]  # one a sample, which depends on nothing else
    max_tokens: int
    images: Sequence[ImageSpan] = ()
    source: Prompt | None = None  # for a server, which takes images only inside a chat


@dataclass(frozen=True)
class Completion:
    ids: NDArray[np.int32]  # with the end token, if it has one
    logprobs: NDArray[np.float32]  # under `Sampling.head_options`
    entropies: NDArray[np.float32]  # NaN from a server
    is_truncated: bool


class Sampler(Protocol):
    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        """Each request's samples, from the weights as they are now."""


class TokenSampler:
    """A sample's random numbers are fixed in advance by its seed, so its neighbours and the device do not matter."""

    def __init__(
        self, requests: Sequence[SamplingRequest], sampling: SamplingParams, device: torch.device, ranks: RankGroup
    ) -> None:
        """`ranks` compute one model together, and must go on with the same tokens whatever their rounding."""
        self._requests, self._sampling, self._ranks = requests, sampling, ranks
        self._owners = [request for request in requests for _ in request.seeds]
        self.steps = max(request.max_tokens for request in requests)
        bits = np.stack([np.random.PCG64(seed).random_raw(self.steps) for each in requests for seed in each.seeds])
        self._uniforms = torch.from_numpy((bits >> 40).astype(np.float32) / 2**24).to(device)
        self._tokens = torch.zeros_like(self._uniforms, dtype=torch.long)
        self._logprobs, self._entropies = torch.zeros_like(self._uniforms), torch.zeros_like(self._uniforms)
        self._lengths = torch.tensor([each.max_tokens for each in self._owners], device=device)
        self._end_ids = torch.tensor(sampling.eos_token_ids, dtype=torch.long, device=device)
        self._suppressed = torch.tensor(sampling.suppressed, dtype=torch.long, device=device)
        self._seen: Tensor | None = None

    def draw(self, logits: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """The next token of each of `rows`, and whether that row goes on. `logits` are fp32 and are used up."""
        sampling = self._sampling
        logits /= sampling.temperature
        if sampling.suppressed:
            logits.index_fill_(1, self._suppressed, torch.finfo(logits.dtype).min / 1e4)
        logprobs = logits.log_softmax(1)
        weights = logprobs.exp()
        self._entropies[rows, step] = -(weights * logprobs).nan_to_num_(nan=0.0).sum(1)
        if sampling.repetition_penalty != 1:
            weights = self._penalised(logits, rows).softmax(1)
        weights = _likeliest(weights, sampling)

        cumulative = weights.cumsum(1)
        goal = self._uniforms[rows, step, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, goal, right=True).clamp_(max=weights.shape[1] - 1)
        if weights.device.type != "cpu":  # where a parallel sum can rise, by rounding, at a token without weight
            tokens = torch.where(weights.gather(1, tokens) > 0, tokens, weights.argmax(1, keepdim=True))
        tokens = self._ranks.broadcast(tokens)
        self._logprobs[rows, step] = logprobs.gather(1, tokens)[:, 0]
        self._tokens[rows, step] = tokens = tokens[:, 0]
        if self._seen is not None:
            self._seen[rows, tokens] = True
        lengths = self._lengths[rows]
        ends = (tokens[:, None] == self._end_ids).any(1)
        self._lengths[rows] = lengths = torch.where(ends, lengths.clamp(max=step + 1), lengths)
        return tokens, lengths > step + 1

    def samples(self) -> list[list[Completion]]:
        tokens, logprobs, entropies = (each.cpu().numpy() for each in (self._tokens, self._logprobs, self._entropies))
        found = []
        for row, length in enumerate(self._lengths.tolist()):
            if np.isnan(logprobs[row, :length]).any():
                raise RunError("The model's logits are not finite, so it cannot be sampled. Try bf16 or fp32.")
            is_truncated = tokens[row, length - 1] not in self._sampling.eos_token_ids
            ids = tokens[row, :length].astype(np.int32)
            found.append(Completion(ids, logprobs[row, :length], entropies[row, :length], is_truncated))
        remaining = iter(found)
        return [[next(remaining) for _ in request.seeds] for request in self._requests]

    def _penalised(self, logits: Tensor, rows: Tensor) -> Tensor:
        if self._seen is None:
            self._seen = logits.new_zeros(len(self._owners), logits.shape[1], dtype=torch.bool)
            for row, request in enumerate(self._owners):
                self._seen[row, request.prompt.tolist()] = True
        penalty = self._sampling.repetition_penalty
        return torch.where(self._seen[rows], torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def _likeliest(weights: Tensor, sampling: SamplingParams) -> Tensor:
    """Top-k, top-p and min-p, in transformers' order. Together they set one floor a row."""
    if not (sampling.top_k or sampling.top_p < 1 or sampling.min_p):
        return weights
    if sampling.top_k == 1:  # of equals, greedy takes the first
        return torch.zeros_like(weights).scatter_(1, weights.argmax(1, keepdim=True), 1.0)
    floor = sampling.min_p * weights.amax(1, keepdim=True)
    if sampling.top_k or sampling.top_p < 1:
        ranked = weights.topk(min(sampling.top_k or weights.shape[1], weights.shape[1])).values
        cumulative = ranked.cumsum(1)
        last = (cumulative < sampling.top_p * cumulative[:, -1:]).sum(1, keepdim=True)
        floor = floor.maximum(ranked.gather(1, last.clamp_(max=ranked.shape[1] - 1)))
    return weights.masked_fill_(weights < floor, 0)
