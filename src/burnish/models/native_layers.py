"""A decoding step's norms, rotary embeddings and gated activations on a CPU, each as one call of a C kernel.

A call that they do not cover runs the module's own code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels import native, plain
from burnish.models.layer_forms import (
    ROTARY_FUNCTION,
    MLPForm,
    NormForm,
    can_rotate,
    mlp_form,
    norm_form,
    random_tensors,
    rotary_form,
)
from burnish.models.layers import Forwards, has_hooks
from burnish.utils.modules import replace_forwards
from burnish.utils.threads import in_this_thread, override_in_thread


class NativeLayers:
    """Raises unless the kernels compile and give the plain results in `dtype`."""

    def __init__(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
        _check(dtype)
        modules = [module for layer in layers for module in layer.modules() if "forward" not in vars(module)]
        self._forwards: Forwards = {m: partial(_norm, m, form, dtype) for m in modules if (form := norm_form(m))}
        self._forwards |= {m: partial(_mlp, m, mlp, dtype) for m in modules if (mlp := mlp_form(m))}
        self.covers_mlps = all(any(map(mlp_form, layer.modules())) for layer in layers)
        self._rotations = {
            form.source: partial(_rotate, in_this_thread(form.source, ROTARY_FUNCTION), form.allows_partial, dtype)
            for form in set(filter(None, map(rotary_form, modules)))
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """Use the kernels inside the block, which must not need gradients."""
        with ExitStack() as stack:
            stack.enter_context(
                replace_forwards({m: new for m, new in self._forwards.items() if "forward" not in vars(m)})
            )
            for source, function in self._rotations.items():
                stack.enter_context(override_in_thread(source, ROTARY_FUNCTION, function))
            yield


def _norm(module: Any, form: NormForm, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    weight = module.weight
    if len(args) != 1 or kwargs or not args[0].dtype == weight.dtype == dtype or args[0].shape[-1:] != weight.shape:
        return type(module).forward(module, *args, **kwargs)
    return native.rms_norm(args[0], weight.contiguous(), *form)


def _rotate(own: Callable[..., Any], allows_partial: bool, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs or not can_rotate(*args, allows_partial=allows_partial):
        return own(*args, **kwargs)
    query, key, cos, sin = args
    is_alike = query.dtype == key.dtype == cos.dtype == sin.dtype == dtype and query.shape[3] == key.shape[3]
    if not (is_alike and query.is_cpu and len(query) == len(key) == 1):
        return own(*args)
    cos, sin = cos.contiguous(), sin.contiguous()
    return native.rotate(query, cos, sin), native.rotate(key, cos, sin)


def _mlp(module: nn.Module, form: MLPForm, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    parts: Any = module._modules
    skipped = (part for name, part in parts.items() if name not in form)
    if (
        len(args) != 1
        or kwargs
        or args[0].dtype != dtype
        or args[0].shape[:-2].numel() != 1
        or any(map(has_hooks, skipped))
    ):
        return type(module).forward(module, *args, **kwargs)
    gate = parts[form.gate](args[0])
    gate, up = gate.chunk(2, dim=-1) if form.gate == form.up else (gate, parts[form.up](args[0]))
    is_covered = gate.dim() > 1 and gate.dtype == up.dtype == dtype
    return parts[form.down]((native if is_covered else plain).gated(gate, up, form.activation))


def _check(dtype: torch.dtype) -> None:
    states, other, cos, sin = (each.to(dtype) for each in random_tensors(*[(1, 3, 5, 40)] * 2, *[(1, 5, 36)] * 2))
    calls: list[Callable[[Any], Tensor]] = [
        lambda source: source.rms_norm(states, other[0, 0, 0], 1e-2, 1.0),
        lambda source: source.rotate(states, cos, sin),
        lambda source: source.gated(4 * states[:, 0], other[:, 1], "silu"),
        lambda source: source.gated(4 * states[:, 0], other[:, 1], "gelu_tanh"),
    ]
    for call in calls:
        actual, expected = call(native).float(), call(plain).float()
        if not (actual - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm():
            raise ArithmeticError("their results differ from the plain ones")
