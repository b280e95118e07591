"""Weights that correct for samples from a server, whose numerics are not quite the trainer's."""

import math

import torch
from torch import Tensor

from burnish.config.online import SamplingConfig
from burnish.core.method import HIGHEST, LOWEST, Term, logged
from burnish.lm.batch import TokenBatch


def importance(
    batch: TokenBatch, logprobs: Tensor, args: SamplingConfig, corrects: bool
) -> tuple[Tensor, dict[str, Term]]:
    """A weight for each trained token, from the trainer's log-probs at the time of sampling, and the metrics."""
    gaps = (logprobs.detach() - batch.columns["sampler_logprobs"]).nan_to_num(0.0)  # NaN: it was not sampled
    terms = {"sampling/sampling_logp_difference/mean": logged(gaps.abs(), per="computed_tokens")}
    if not corrects:
        return torch.ones_like(gaps), terms
    level, _, treatment = args.vllm_importance_sampling_mode.partition("_")
    ratios = (batch.sum_by_sequence(gaps)[batch.owners] if level == "sequence" else gaps).exp()
    low, high = args.vllm_importance_sampling_clip_min or 0.0, args.vllm_importance_sampling_clip_max or math.inf
    weights = ratios.clamp(low, high)
    weights = torch.where(weights == ratios, ratios, 0) if treatment == "mask" else weights
    return weights, terms | {
        "sampling/sampling_logp_difference/max": logged(gaps.abs().max(), per=HIGHEST),
        "sampling/importance_sampling_ratio/min": logged(weights.min(), per=LOWEST),
        "sampling/importance_sampling_ratio/mean": logged(weights, per="computed_tokens"),
        "sampling/importance_sampling_ratio/max": logged(weights.max(), per=HIGHEST),
        "sampling/frac_modified_importance_sampling_ratio": logged(weights != ratios, per="computed_tokens"),
    }
