"""On a CPU, quicker forms of the modules whose code is known, for the length of a pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from burnish.kernels.layers import GatedOutput, Linear, RMSNorm, linear, packed, rms_norm, suits_onednn
from burnish.utils.errors import InputError, RunError, first_line
from burnish.utils.imports import recompile_limit_name
from burnish.utils.modules import override_attributes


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


_MOST_VARIANTS = 64  # with and without a gradient, dropout and the adapter, for each kind of layer


class CompiledLayers:
    """Layers of one class share their graphs, so the time to compile does not grow with the depth."""

    def __init__(self, layers: Sequence[nn.Module], backend: str | None, mode: str | None) -> None:
        if not layers:
            raise InputError("torch_compile compiles decoder layers, but the model's cannot be found.")
        if (backend := backend or "inductor") not in torch.compiler.list_backends(exclude_tags=()):
            raise InputError(f"torch has no torch_compile_backend {backend!r}.")
        options: dict[str, Any] = {"backend": backend, "mode": None if mode == "default" else mode, "dynamic": True}
        self._forwards = {layer: partial(_call, torch.compile(layer.forward, **options)) for layer in layers}

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, forward in self._forwards.items():
                stack.enter_context(override_attributes([layer], forward=forward))
            yield


def _call(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        # With duck shapes, a first row that is as long as the model is wide would tie the two together.
        with (
            torch._dynamo.config.patch({recompile_limit_name(): _MOST_VARIANTS}),
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return compiled(*args, **kwargs)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise RunError(f"torch.compile failed: {first_line(error)}. Leave out torch_compile.") from error
