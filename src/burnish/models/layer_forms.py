"""Recognizes norms, gated MLPs and rotary embeddings by what they compute, whatever their model calls them.

Each module's own code runs on the CPU in fp32, with stand-ins for its weights, and must match a plain formula.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import permutations, product
from types import ModuleType
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn

from burnish.kernels import plain
from burnish.kernels.plain import Activation
from burnish.utils.modules import forward_uses, override_attributes, replace_forwards
from burnish.utils.seeds import random_tensors

ROTARY_FUNCTION = "apply_rotary_pos_emb"


class NormForm(NamedTuple):
    epsilon: float
    offset: float  # Gemma's norms add 1 to their weight.


class MLPForm(NamedTuple):
    """The names of a gated MLP's linear layers. `gate` and `up` are the same if one layer gives both halves."""

    gate: str
    up: str
    down: str
    activation: Activation


class RotaryForm(NamedTuple):
    source: ModuleType  # the Python module in which an attention layer looks up `ROTARY_FUNCTION`
    allows_partial: bool  # whether it passes on the end of a head that is wider than the angles


def norm_form(module: nn.Module) -> NormForm | None:
    """Return the constants of an RMSNorm over the last axis, or None for any other module."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    if not isinstance(epsilon, float) or state.keys() != {"weight"} or state["weight"].dim() != 1:
        return None
    weight, inputs = random_tensors((len(state["weight"]),), (1, 3, len(state["weight"])))
    inputs *= torch.tensor([epsilon**0.5, 1, 1000], device="cpu")[:, None]  # Only a faint row shows the epsilon.
    with override_attributes([module], weight=weight, training=True):
        output = _try_call(module.forward, inputs)
    forms = (NormForm(epsilon, offset) for offset in (0.0, 1.0))
    return next((form for form in forms if _matches(output, plain.rms_norm(inputs, weight, *form))), None)


def mlp_form(module: nn.Module) -> MLPForm | None:
    """Return the form of a module that computes down(activation(gate(x)) * up(x)), or None for any other."""
    linears = {name: child for name, child in module.named_children() if _is_linear(child)}
    others = [child for name, child in module.named_children() if name not in linears]
    has_other_state = module._parameters or module._buffers or any(child.state_dict() for child in others)
    if len(linears) not in (2, 3) or has_other_state:
        return None
    inputs, *weights = random_tensors((1, 8, 16), *[(16, 16)] * len(linears))
    inputs *= torch.logspace(-2, 2, 8, device="cpu")[:, None]  # Large values show a clamp.
    by_name = dict(zip(linears, weights, strict=True))

    def project(name: str, values: Tensor) -> Tensor:
        return values @ by_name[name][: values.shape[-1]]

    stand_ins = replace_forwards({layer: partial(project, name) for name, layer in linears.items()})
    with stand_ins, override_attributes(module.modules(), training=True, _forward_hooks={}, _forward_pre_hooks={}):
        output = _try_call(module.forward, inputs)
    for (*first, down), activation in product(permutations(linears), get_args(Activation)):
        gate, up = torch.cat([project(name, inputs) for name in first], dim=-1).chunk(2, dim=-1)
        if _matches(output, project(down, plain.gated(gate, up, activation))):
            return MLPForm(first[0], first[-1], down, activation)
    return None


def rotary_form(module: nn.Module) -> RotaryForm | None:
    """Return the form of an attention layer that rotates the halves of its queries and keys, or None for any other."""
    source = inspect.getmodule(inspect.unwrap(type(module).forward)) if forward_uses(module, ROTARY_FUNCTION) else None
    if source is None or (function := vars(source).get(ROTARY_FUNCTION)) is None:
        return None

    def rotates(width: int) -> bool:
        query, key, cos, sin = random_tensors((2, 4, 3, 16), (2, 1, 3, 16), (2, 3, width), (2, 3, width))
        expected = torch.cat([plain.rotate(states, cos, sin) for states in (query, key)], dim=1)
        return _matches(_try_call(lambda: torch.cat(function(query, key, cos, sin), dim=1)), expected)

    return RotaryForm(source, rotates(8)) if rotates(16) else None


def can_rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, allows_partial: bool) -> bool:
    """Return whether these arguments of `ROTARY_FUNCTION` have the shapes that a fused kernel takes."""
    if cos.dim() != 3 or cos.shape != sin.shape or cos.requires_grad or sin.requires_grad or cos.shape[2] % 2:
        return False
    batch, tokens, width = cos.shape
    return all(
        (states.dim(), states.device, states.shape[-2]) == (4, cos.device, tokens)
        and batch in (1, len(states))
        and (width == states.shape[3] or (allows_partial and width < states.shape[3]))
        for states in (query, key)
    )


def _is_linear(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Linear)  # peft wraps the layers that it adapts.


def _try_call(function: Callable[..., object], *arguments: Tensor) -> object:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return function(*(argument.clone() for argument in arguments))
    except Exception:  # A module of another kind can reject these inputs in any way.
        return None


def _matches(actual: object, expected: Tensor) -> bool:
    if not isinstance(actual, Tensor) or (actual.shape, actual.device) != (expected.shape, expected.device):
        return False
    return bool(((actual - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
