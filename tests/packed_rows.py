"""Packed rows, and the dense attention that every kernel must equal on them."""

import torch

from burnish.data.sequence import TokenSequence
from burnish.models.batch import TokenBatch


def packed(lists, device="cpu"):
    return TokenBatch.of([TokenSequence.from_ids(ids, 1) for ids in lists], torch.device(device))


def forest(device="cpu"):
    prompt = list(range(150))
    return packed([[7] * 30, prompt + [1] * 220, prompt + [2] * 5, [*prompt[:60], 9], [5], [8] * 140], device)


def is_within(window, queries, keys):
    size, is_chunked = window or (10**6, False)
    return queries // size == keys // size if is_chunked else queries - keys < size


def softmax(scores, sinks):
    """`scores` is [heads, queries, keys]."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.to(scores)[:, None, None].expand(*scores.shape[:2], 1)], -1).softmax(-1)[..., :-1]


def dense(batch, query, key, value, params):
    """Each sequence on its own, with a full mask, in float64."""
    outputs = []
    for segment in batch.segments:
        q, k, v = (segment.sequence(tensor).double().transpose(0, 1) for tensor in (query, key, value))
        k, v = (tensor.repeat_interleave(len(q) // len(tensor), 0) for tensor in (k, v))
        scores = q @ k.mT * params.scale
        if params.softcap:
            scores = params.softcap * (scores / params.softcap).tanh()
        keys, queries = torch.arange(q.shape[1]), torch.arange(q.shape[1])[:, None]
        scores = scores.masked_fill((keys > queries) | ~is_within(params.window, queries, keys), -torch.inf)
        outputs.append((softmax(scores, params.sinks) @ v).transpose(0, 1)[segment.context :])
    return torch.cat(outputs).float()
