"""Log-probabilities, entropies and divergences that never hold all logits. They need torch alone."""

from burnish.utils.imports import require_torch

require_torch()

from burnish.kernels.functional import (  # noqa: E402
    chunked_divergence,
    chunked_logprobs_and_entropy,
    selective_log_softmax_and_entropy,
)

__all__ = ["chunked_divergence", "chunked_logprobs_and_entropy", "selective_log_softmax_and_entropy"]
