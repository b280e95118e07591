"""Weights that correct for samples from a server, whose numerics are not quite the trainer's."""

import math

import torch
from torch import Tensor

from burnish.config.online import SamplingConfig
from burnish.models.batch import TokenBatch
from burnish.utils.terms import MAX, MIN, Term, metric


def importance(
    batch: TokenBatch, logprobs: Tensor, args: SamplingConfig, corrects: bool
) -> tuple[Tensor, dict[str, Term]]:
    """A weight for each trained token, from the trainer's log-probs at the time of sampling, and the metrics."""
    gaps = (logprobs.detach() - batch.extras["sampler_logprobs"]).nan_to_num(0.0)  # NaN: it was not sampled
    terms = {"sampling/sampling_logp_difference/mean": metric(gaps.abs(), per="computed_tokens")}
    if not corrects:
        return torch.ones_like(gaps), terms
    level, _, treatment = args.vllm_importance_sampling_mode.partition("_")
    ratios = (batch.sum_by_sequence(gaps)[batch.sequence_ids] if level == "sequence" else gaps).exp()
    low, high = args.vllm_importance_sampling_clip_min or 0.0, args.vllm_importance_sampling_clip_max or math.inf
    weights = ratios.clamp(low, high)
    weights = torch.where(weights == ratios, ratios, 0) if treatment == "mask" else weights
    return weights, terms | {
        "sampling/sampling_logp_difference/max": metric(gaps.abs().max(), per=MAX),
        "sampling/importance_sampling_ratio/min": metric(weights.min(), per=MIN),
        "sampling/importance_sampling_ratio/mean": metric(weights, per="computed_tokens"),
        "sampling/importance_sampling_ratio/max": metric(weights.max(), per=MAX),
        "sampling/frac_modified_importance_sampling_ratio": metric(weights != ratios, per="computed_tokens"),
    }
