"""Drawing a token for each row of logits, in few passes over the vocabulary and without waiting for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from burnish.distributed import RankGroup
from burnish.rollout.requests import SamplingParams
from burnish.utils.transfers import to_device

_BITS = 24  # of a random number, which fp32 holds exactly
_BLOCK = 256  # A draw first picks one of the vocabulary's blocks, and then a token in it.
_LIKELIEST = 1024  # These tokens usually hold top_p's mass, and a CPU finds them far faster than it sorts all.


def random_bits(seed: int, start: int, count: int) -> np.ndarray:
    """Return the random numbers of a sample's tokens from `start` on. They depend on nothing else."""
    return np.random.PCG64(seed).advance(start).random_raw(count) >> (64 - _BITS)


class TokenSampler:
    """Turns logits and random numbers into tokens. For a repetition penalty, it remembers the tokens in each slot."""

    def __init__(
        self, params: SamplingParams, slots: int, vocab_size: int, device: torch.device, tp: RankGroup
    ) -> None:
        self._params, self._tp = params, tp
        is_penalized = params.repetition_penalty != 1
        self._seen = torch.zeros(slots, vocab_size, dtype=torch.bool, device=device) if is_penalized else None

    def begin(self, slot: int, tokens: Sequence[int]) -> None:
        """Give a slot to a sequence that has these tokens so far."""
        if self._seen is not None:
            self._seen[slot].zero_().index_fill_(0, to_device(np.array(tokens), self._seen.device), True)

    def draw(self, logits: Tensor, slots: Tensor, bits: Tensor) -> Tensor:
        """Return [3, rows] in fp32: the tokens, their log-probabilities, and the entropies.

        With `top_logprobs`, the ids of the likeliest tokens follow, and then their log-probabilities.
        `logits` [rows, vocabulary] are fp32, include the temperature and the suppression, and are overwritten.
        """
        weights = probs = logits.softmax(1)
        if self._seen is not None:
            penalty, seen = self._params.repetition_penalty, self._seen[slots, : logits.shape[1]]
            weights = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits).softmax(1)
        if self._params.top_k == 1:  # Greedy decoding takes the first of equally likely tokens.
            tokens = weights.argmax(1, keepdim=True)
        else:
            tokens = _find_quantiles(_truncate(weights, self._params), bits[:, None] * 2.0**-_BITS)
        tokens = self._tp.broadcast(tokens)  # Tensor-parallel ranks must agree, whatever their rounding.
        if self._seen is not None:
            self._seen.view(-1).index_fill_(0, slots * self._seen.shape[1] + tokens[:, 0], True)
        largest, chosen = logits.amax(1, keepdim=True), logits.gather(1, tokens)
        logsumexp = largest - probs.amax(1, keepdim=True).log()
        top = []
        if self._params.top_logprobs:
            values, ids = logits.topk(min(self._params.top_logprobs, logits.shape[1]))
            top = [ids.float(), values - logsumexp]
        entropies = (logsumexp - logits.mul_(probs).sum(1, keepdim=True)).clamp_(min=0)
        return torch.cat([tokens.float(), chosen - logsumexp, entropies, *top], dim=1).T.contiguous()


def _find_quantiles(weights: Tensor, fractions: Tensor) -> Tensor:
    """Return the column at which each row's running sum passes that fraction of its total. Both are [rows, 1]."""
    width = weights.shape[1]
    whole = width - width % _BLOCK
    blocks = weights[:, :whole].view(len(weights), whole // _BLOCK, _BLOCK).sum(2)
    blocks = torch.cat([blocks, weights[:, whole:].sum(1, keepdim=True)], dim=1)
    block, remainder = _search(blocks, fractions * blocks.sum(1, keepdim=True))
    columns = block * _BLOCK + torch.arange(_BLOCK, device=weights.device)
    inside, _ = _search(weights.gather(1, columns.clamp(max=width - 1)) * (columns < width), remainder)
    return columns.gather(1, inside).clamp_(max=width - 1)


def _search(weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column at which the running sum passes the target, and what is left of the target before it."""
    sums = weights.cumsum(1)
    found = torch.searchsorted(sums, targets, right=True).clamp_(max=weights.shape[1] - 1)
    # By rounding, a target can pass the total, and a parallel sum can rise at a weight of 0.
    found = torch.where(weights.gather(1, found) > 0, found, weights.argmax(1, keepdim=True))
    return found, targets - (sums - weights).gather(1, found)


def _truncate(probs: Tensor, params: SamplingParams) -> Tensor:
    """Apply top-k, top-p and min-p in transformers' order. Together they set one threshold for each row."""
    if not (params.top_k or params.top_p < 1 or params.min_p):
        return probs
    threshold = params.min_p * probs.amax(1, keepdim=True)
    if params.top_k or params.top_p < 1:
        count = min(params.top_k or probs.shape[1], probs.shape[1])
        ranked = probs.topk(min(count, _LIKELIEST) if probs.is_cpu and not params.top_k else count).values
        mass = params.top_p * (ranked if params.top_k else probs).sum(1, keepdim=True)
        if ranked.shape[1] < count and (ranked.sum(1, keepdim=True) < mass).any():
            ranked = probs.sort(descending=True).values
        last_kept = (ranked.cumsum(1) < mass).sum(1, keepdim=True) if params.top_p < 1 else None
        last = ranked[:, -1:] if last_kept is None else ranked.gather(1, last_kept.clamp_(max=ranked.shape[1] - 1))
        threshold = threshold.maximum(last)
    return probs.masked_fill(probs < threshold, 0)
