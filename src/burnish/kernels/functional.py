"""The kernels as users call them: any leading shape, checked arguments, and autocast as `nn.Linear` follows it.

In all three, logits = softcap(logit_scale * (hidden @ weight.T + bias)) / temperature, `suppressed` tokens get no
probability, and the results are fp32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.kernels.divergence import divergences
from burnish.kernels.lm_head import scores
from burnish.utils.errors import InputError


def selective_log_softmax_and_entropy(
    logits: Tensor,
    index: Tensor,
    temperature: float = 1.0,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    suppressed: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """The log-probability of each `index` [...] under `logits` [..., vocabulary], and the entropy there."""
    return _scored(logits, None, index, bias, logit_scale, softcap, temperature, suppressed)


def chunked_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    index: Tensor,
    temperature: float = 1.0,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    suppressed: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """The same from `hidden` [..., width] and a head's `weight` [vocabulary, width]."""
    hidden, weight = _as_autocast_would(hidden, weight)
    return _scored(hidden, weight, index, bias, logit_scale, softcap, temperature, suppressed)


def chunked_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    beta: float = 1.0,
    temperature: float = 1.0,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    suppressed: Sequence[int] = (),
) -> Tensor:
    """At each position: KL(teacher, student) for `beta` 0, KL(student, teacher) for 1, else the generalised JSD.

    The teacher gets no gradient.
    """
    hidden, weight = _as_autocast_would(hidden, weight)
    teacher_hidden, teacher_weight = _as_autocast_would(teacher_hidden.detach(), teacher_weight.detach())
    teacher_bias = None if teacher_bias is None else teacher_bias.detach()
    _check(hidden, weight, bias, logit_scale, softcap, temperature, suppressed)
    _check(teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap, temperature, suppressed)
    if hidden.shape[:-1] != teacher_hidden.shape[:-1] or weight.shape[0] != teacher_weight.shape[0]:
        raise InputError("The student and the teacher must have the same positions and the same vocabulary.")
    if not 0 <= beta <= 1:
        raise InputError(f"beta must lie between 0 and 1, not {beta}.")
    student = _rows(hidden), weight, bias, logit_scale, softcap, temperature, list(suppressed)
    teacher = _rows(teacher_hidden), teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap
    return divergences(*student, *teacher, beta)[0].view(hidden.shape[:-1])


def _scored(
    hidden: Tensor, weight: Tensor | None, index: Tensor, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Sequence[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    _check(hidden, weight, bias, scale, softcap, temperature, suppressed)
    if index.shape != hidden.shape[:-1] or index.is_floating_point():
        raise InputError(f"index must hold whole numbers in the shape {list(hidden.shape[:-1])}.")
    found = scores(_rows(hidden), weight, bias, scale, softcap, temperature, list(suppressed), index.flatten().long())
    return found[0].view(index.shape), found[1].view(index.shape)


def _rows(hidden: Tensor) -> Tensor:
    return hidden[None].flatten(0, -2)


def _as_autocast_would(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Cast first, so that backward, which runs without autocast, finds the same logits."""
    if not torch.is_autocast_enabled(hidden.device.type):
        return hidden, weight
    dtype = torch.get_autocast_dtype(hidden.device.type)
    return hidden.to(dtype), weight.to(dtype)


def _check(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale: float, softcap: float | None, temperature: float, suppressed: Sequence[int],
) -> None:  # fmt: skip
    vocabulary = hidden.shape[-1] if weight is None else weight.shape[0]
    if weight is not None and (
        weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or weight.dtype != hidden.dtype
    ):
        raise InputError(f"weight must be [vocabulary, {hidden.shape[-1]}] in {hidden.dtype}, like the hidden states.")
    if bias is not None and bias.shape != (vocabulary,):
        raise InputError(f"bias must have one value for each of the {vocabulary} tokens.")
    if not (temperature > 0 and scale > 0 and (softcap is None or softcap > 0)):
        raise InputError("temperature, logit_scale and softcap must be positive.")
    for token in suppressed:
        if not 0 <= token < vocabulary:
            raise InputError(f"suppressed holds {token}, but tokens go from 0 to {vocabulary - 1}.")
