"""Importance weights, which correct a loss for a sampler that is not exactly the trained policy."""

import math

import torch
from torch import Tensor

from burnish.config import AsyncGRPOConfig
from burnish.config.online import SamplingConfig
from burnish.models import TokenBatch
from burnish.utils.terms import MAX, MIN, Term, metric

WeightsAndMetrics = tuple[Tensor, dict[str, Term]]
_MIN_REST = 1e-3  # A smaller probability, as the difference of two sums, is mostly rounding.


def importance_weights(batch: TokenBatch, logprobs: Tensor, args: SamplingConfig, corrects: bool) -> WeightsAndMetrics:
    """Return weights [targets] that correct for the sampler's numerics, or ones without `corrects`, and their metrics.

    `logprobs` [targets] are the trainer's, from the weights with which the completions were sampled.
    """
    gaps = (logprobs.detach() - batch.extras["sampling_per_token_logps"]).nan_to_num(0.0)  # NaN was not sampled.
    terms = {"sampling/sampling_logp_difference/mean": metric(gaps.abs(), per="computed_tokens")}
    if not corrects:
        return torch.ones_like(gaps), terms
    is_by_sequence = args.vllm_importance_sampling_mode.startswith("sequence")
    ratios = (batch.sum_by_sequence(gaps)[batch.sequence_ids] if is_by_sequence else gaps).exp()
    weights = bounded_ratios(ratios, args)
    return weights, terms | {
        "sampling/sampling_logp_difference/max": metric(gaps.abs().max(), per=MAX),
        "sampling/importance_sampling_ratio/min": metric(weights.min(), per=MIN),
        "sampling/importance_sampling_ratio/mean": metric(weights, per="computed_tokens"),
        "sampling/importance_sampling_ratio/max": metric(weights.max(), per=MAX),
        "sampling/raw_importance_sampling_ratio/min": metric(ratios.min(), per=MIN),
        "sampling/raw_importance_sampling_ratio/mean": metric(ratios, per="computed_tokens"),
        "sampling/raw_importance_sampling_ratio/max": metric(ratios.max(), per=MAX),
        "sampling/frac_modified_importance_sampling_ratio": metric(weights != ratios, per="computed_tokens"),
    }


def bounded_ratios(ratios: Tensor, args: SamplingConfig) -> Tensor:
    """Return the importance ratios with those outside the bounds masked or truncated."""
    low, high = args.vllm_importance_sampling_clip_min or 0.0, args.vllm_importance_sampling_clip_max or math.inf
    weights = ratios.clamp(low, high)
    return torch.where(weights == ratios, ratios, 0) if args.vllm_importance_sampling_mode.endswith("mask") else weights


def expected_score(logprobs: Tensor, sampler_probs: Tensor, args: AsyncGRPOConfig) -> Tensor:
    """Return [targets], whose gradient is the mean of a token's importance-weighted gradient under the sampler.

    Unbounded weights make that mean 0. Bounds do not, and then any constant in the advantages would pull the policy
    toward the sampler. Both arguments are [targets, tokens]. All other tokens are taken to have one common ratio.
    """
    with torch.no_grad():
        probs, tiny = logprobs.exp() * (sampler_probs > 0), torch.finfo(sampler_probs.dtype).tiny
        listed = sampler_probs * bounded_ratios(probs / sampler_probs.clamp(min=tiny), args)
        policy_rest, sampler_rest = (
            (1 - each.sum(1, keepdim=True)).clamp(min=_MIN_REST) for each in (probs, sampler_probs)
        )
        rest = policy_rest / sampler_rest
        # The gradients of all log-probs, each times its probability, add up to 0. That gives the sum over the rest.
        weights = listed - bounded_ratios(rest, args) / rest * probs
    return (weights * logprobs).sum(1)
