"""On a CPU, quicker forms of the modules whose code is known, for the length of a pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from burnish.kernels.layers import GatedOutput, RMSNorm, rms_norm
from burnish.kernels.products import Linear, linear, packed, suits_onednn


class FusedLayers:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        modules = [each for layer in layers for each in layer.modules() if "forward" not in vars(each)]
        self._linears = [each for each in modules if type(each) is nn.Linear]
        self._norms = [each for each in modules if _has_code_of(each, LlamaRMSNorm)]
        mlps = (each for each in modules if _has_code_of(each, LlamaMLP))
        self._mlps = [each for each in mlps if type(each.act_fn) in (SiLUActivation, nn.SiLU)]
        self._packed: dict[nn.Module, Tensor] = {}
        self._forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        gelus = [each for each in modules if type(each) is NewGELUActivation]
        for kind, forward in ((self._linears, self._linear), (self._norms, _norm), (self._mlps, _mlp), (gelus, _gelu)):
            self._forwards |= {each: partial(forward, each) for each in kind}

    @property
    def is_whole(self) -> bool:
        """Whether both the norms and the MLPs are covered, as the memory plan would have to count."""
        return bool(self._norms and self._mlps)

    @contextmanager
    def active(self) -> Iterator[None]:
        added = [each for each in self._forwards if "forward" not in vars(each)]
        for module in added:
            vars(module)["forward"] = self._forwards[module]
        try:
            yield
        finally:
            for module in added:
                del vars(module)["forward"]

    @contextmanager
    def decoding(self, rows: int, spare_bytes: float, head: Tensor | None) -> Iterator[Tensor | None]:
        """For many passes over few rows without a gradient, where laying out the weights is much of the work.

        Gives the weight of the output head, for `linear`.
        """
        spare_bytes -= sum(each.weight.nbytes for each in self._linears)
        if spare_bytes >= 0:
            self._packed = {each: packed(each.weight, rows) for each in self._linears}
        try:
            with self.active():
                yield packed(head, rows) if head is not None and head.nbytes <= spare_bytes else head
        finally:
            self._packed = {}

    def _linear(self, module: Any, inputs: Tensor) -> Tensor:
        if (weight := self._packed.get(module)) is not None:
            return linear(inputs, weight, module.bias)
        is_quicker = (
            inputs.dtype == torch.float32 and suits_onednn(module.weight) and not torch.is_autocast_enabled("cpu")
        )
        return Linear.apply(inputs, module.weight, module.bias) if is_quicker else nn.Linear.forward(module, inputs)


def _norm(module: Any, inputs: Tensor) -> Tensor:
    if inputs.dtype != module.weight.dtype:
        return type(module).forward(module, inputs)
    if not torch.is_grad_enabled():  # rounded alike, so that a policy equals its reference at the start
        return rms_norm(inputs, module.weight, module.variance_epsilon)[0]
    return RMSNorm.apply(inputs.contiguous(), module.weight, module.variance_epsilon)


def _mlp(module: Any, inputs: Tensor) -> Tensor:
    down = module.down_proj
    if not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or _is_watched(module.act_fn):
        return type(module).forward(module, inputs)
    gate, up = module.gate_proj(inputs), module.up_proj(inputs)
    if type(down) is nn.Linear and down.bias is None and not _is_watched(down):
        return GatedOutput.apply(gate, up, down.weight)
    return down(GatedOutput.apply(gate, up, None))


def _gelu(module: nn.Module, inputs: Tensor) -> Tensor:
    return nn.functional.gelu(inputs, approximate="tanh")


def _is_watched(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _has_code_of(module: nn.Module, kind: Any) -> bool:
    """Many models' classes are copies of Llama's under other names."""
    own, known = getattr(type(module).forward, "__code__", None), kind.forward.__code__
    return own is not None and all(
        getattr(own, part) == getattr(known, part) for part in ("co_code", "co_names", "co_consts")
    )
