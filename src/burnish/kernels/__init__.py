"""Log-probabilities, entropies and divergences that never hold all logits. They depend only on torch.

In all three functions, logits = softcap(logit_scale * (hidden @ weight.T + bias)) / temperature, the `suppressed`
tokens get no probability, and the results are fp32. Under autocast, the matmul runs as in `nn.Linear`.
"""

from burnish.utils import require_torch

require_torch()

from burnish.kernels.lm_head import chunked_divergence, chunked_logprobs_and_entropy, selective_log_softmax_and_entropy  # noqa: E402

__all__ = ["chunked_divergence", "chunked_logprobs_and_entropy", "selective_log_softmax_and_entropy"]
