"""The functions of `trl.trainer.utils` that users' collators and losses call."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from burnish.scripts.model import get_peft_config, get_quantization_config
from burnish.utils import InputError

__all__ = ["disable_dropout_in_model", "entropy_from_logits", "pad", "selective_log_softmax"]
__all__ += ["get_peft_config", "get_quantization_config"]


def pad(
    tensors: Sequence[Tensor], padding_value: int = 0, padding_side: str = "right",
    pad_to_multiple_of: int | None = None,
) -> Tensor:  # fmt: skip
    """Stack tensors of different shapes. `padding_side` and `pad_to_multiple_of` apply to their first dimension."""
    if padding_side not in ("left", "right"):
        raise InputError(f"padding_side must be 'left' or 'right', not {padding_side!r}.")
    length, *rest = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
    length += -length % (pad_to_multiple_of or 1)
    padded = tensors[0].new_full((len(tensors), length, *rest), padding_value)
    for index, tensor in enumerate(tensors):
        start = length - len(tensor) if padding_side == "left" else 0
        padded[index, start:][tuple(slice(size) for size in tensor.shape)] = tensor
    return padded


def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """Return the log-probabilities of the tokens `index`, [...] or [..., k], and 0 where `row_mask` is 0."""
    if temperature <= 0:
        raise InputError(f"temperature must be above 0, not {temperature}.")
    tokens = index.reshape(*logits.shape[:-1], -1)
    # Without gradients, going row by row keeps only one row's softmax in memory.
    rows = [(row / temperature).log_softmax(-1).gather(-1, ids) for row, ids in zip(logits, tokens, strict=True)]
    logprobs = torch.stack(rows).view(index.shape)
    return logprobs if row_mask is None else logprobs.where(row_mask.bool(), 0.0)


def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    """Return the entropy in nats over the last dimension, computed for `chunk_size` positions at a time."""
    chunks = (chunk.log_softmax(-1) for chunk in logits.reshape(-1, logits.shape[-1]).split(chunk_size))
    return torch.cat([-(logprobs.exp() * logprobs).sum(-1) for logprobs in chunks]).view(logits.shape[:-1])


def disable_dropout_in_model(model: nn.Module) -> None:
    """Set the probability of every `Dropout` layer to 0."""
    for dropout in (module for module in model.modules() if isinstance(module, nn.Dropout)):
        dropout.p = 0.0
