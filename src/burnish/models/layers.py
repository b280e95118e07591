"""Faster `forward` methods for decoder layers, swapped in for one pass: fused ones, or compiled ones."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from burnish.kernels.layers import Linear, linear, suits_onednn, sums_in_product
from burnish.kernels.native import matmul as native
from burnish.kernels.torch_layers import GatedOutput, RMSNorm, rms_norm
from burnish.models.hooks import patch_hooks
from burnish.utils import InputError, RunError, first_line, recompile_limit_name
from burnish.utils.modules import GradientBuffers, replace_forwards

Forwards = dict[nn.Module, Callable[..., object]]
_RECOMPILE_LIMIT = 64  # every kind of layer compiles with and without gradients, dropout and the adapter


class FusedLayers:
    """A fused `forward` for each module that has one."""

    paths: Sequence[str] = ()  # the kinds of modules that have kernels in Triton or C
    covers_all_mlps = False  # with such kernels

    def __init__(self, forwards: Forwards, covers_norms_and_mlps: bool) -> None:
        self.forwards, self.covers_norms_and_mlps = forwards, covers_norms_and_mlps

    def active(self) -> AbstractContextManager[None]:
        """Use the fused kernels inside the block, in every module whose `forward` is not already replaced."""
        return replace_forwards({layer: new for layer, new in self.forwards.items() if "forward" not in vars(layer)})


class CPULayers(FusedLayers):
    """The linear layers, and the norms, MLPs and activations whose code is known, in forms that need no compiler."""

    def __init__(self, layers: Sequence[nn.Module], buffers: GradientBuffers) -> None:
        modules = [module for layer in layers for module in layer.modules() if "forward" not in vars(module)]
        norms = [module for module in modules if _has_same_forward(module, LlamaRMSNorm)]
        mlps = [m for m in modules if _has_same_forward(m, LlamaMLP) and type(m.act_fn) in (SiLUActivation, nn.SiLU)]
        gelus = [module for module in modules if type(module) is NewGELUActivation]
        forwards: Forwards = {m: partial(_linear, m, buffers) for m in modules if type(m) is nn.Linear}
        forwards |= {module: partial(_conv1d, module) for module in modules if type(module) is Conv1D}
        forwards |= {norm: partial(_norm, norm) for norm in norms} | {mlp: partial(_mlp, mlp) for mlp in mlps}
        forwards |= dict.fromkeys(gelus, partial(nn.functional.gelu, approximate="tanh"))
        super().__init__(forwards, covers_norms_and_mlps=bool(norms and mlps))


class TrainedLinears(FusedLayers):
    """A GPU's trained linear layers, whose products add the weight's gradient to its fp32 sum themselves."""

    def __init__(self, layers: Sequence[nn.Module], buffers: GradientBuffers) -> None:
        modules = [module for layer in layers for module in layer.modules() if "forward" not in vars(module)]
        trained = (module for module in modules if type(module) is nn.Linear and module.weight.requires_grad)
        super().__init__({module: partial(_linear, module, buffers) for module in trained}, covers_norms_and_mlps=False)


def _linear(module: nn.Linear, buffers: GradientBuffers, inputs: Tensor) -> Tensor:
    weight = module.weight
    if not torch.is_grad_enabled():
        return linear(inputs, weight, module.bias) if _is_faster(inputs, weight) else nn.Linear.forward(module, inputs)
    buffer = buffers.get(weight)
    if not _is_faster(inputs, weight, buffer is not None):
        return nn.Linear.forward(module, inputs)
    return Linear.apply(inputs, weight, module.bias, buffer)


def _conv1d(module: Conv1D, inputs: Tensor) -> Tensor:
    """GPT-2's linear layers hold their weights transposed."""
    if not _is_faster(inputs, module.weight):
        return Conv1D.forward(module, inputs)
    return Linear.apply(inputs, module.weight.T, module.bias, None)


def _is_faster(inputs: Tensor, weight: Tensor, has_buffer: bool = False) -> bool:
    is_covered = suits_onednn(weight) if inputs.dtype == torch.float32 else native.suits(inputs, weight)
    is_summed = has_buffer and sums_in_product(inputs)
    return (is_covered or is_summed) and not torch.is_autocast_enabled(inputs.device.type)


def _norm(module: LlamaRMSNorm, inputs: Tensor) -> Tensor:
    if inputs.dtype != module.weight.dtype:
        return type(module).forward(module, inputs)
    if not torch.is_grad_enabled():  # this rounds as training does, so that a policy starts equal to its reference
        return rms_norm(inputs, module.weight, module.variance_epsilon)[0]
    return RMSNorm.apply(inputs.contiguous(), module.weight, module.variance_epsilon)


def _mlp(module: LlamaMLP, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or has_hooks(module.act_fn):
        return type(module).forward(module, inputs)
    gate, up, down = module.gate_proj(inputs), module.up_proj(inputs), module.down_proj
    if is_bare_linear(down):
        return GatedOutput.apply(gate, up, down.weight)
    return down(GatedOutput.apply(gate, up, None))


def has_hooks(module: nn.Module) -> bool:
    """Return whether a hook expects the module to be called, so that a fused kernel may not pass it by."""
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def is_untouched(module: nn.Module) -> bool:
    """Return whether a fused kernel may do a linear layer's work: it has no hook, and no one else's `forward`."""
    forward = vars(module).get("forward")
    return not has_hooks(module) and (forward is None or getattr(forward, "func", None) is _linear)


def is_bare_linear(module: nn.Module) -> bool:
    """Return whether calling the module is only a product with its weight."""
    return type(module) is nn.Linear and module.bias is None and is_untouched(module)


def _has_same_forward(module: nn.Module, known: type[nn.Module]) -> bool:
    """Compare bytecode, because many models' classes are copies of Llama's under other names."""
    code = getattr(type(module).forward, "__code__", None)
    parts = ("co_code", "co_names", "co_consts")
    return all(getattr(code, part, None) == getattr(known.forward.__code__, part) for part in parts)


class CompiledLayers:
    """Decoder layers under `torch.compile`. Layers of one class share graphs, so depth adds no compile time."""

    def __init__(self, layers: Sequence[nn.Module], backend: str | None, mode: str | None) -> None:
        if not layers:
            raise InputError("torch_compile compiles decoder layers, but the model's cannot be found.")
        if (backend := backend or "inductor") not in torch.compiler.list_backends(exclude_tags=()):
            raise InputError(f"torch has no torch_compile_backend {backend!r}.")
        compile_ = partial(torch.compile, backend=backend, mode=None if mode == "default" else mode, dynamic=True)
        self._forwards = {layer: partial(_call_compiled, compile_(layer.forward)) for layer in layers}

    def active(self) -> AbstractContextManager[None]:
        """Use the compiled layers inside the block. A shared graph would leave out the hooks of a single layer."""
        unpatched = (layer for layer in self._forwards if not patch_hooks(list(layer.modules())[1:]))
        return replace_forwards({layer: self._forwards[layer] for layer in unpatched})


def _call_compiled(compiled: Callable[..., object], *args: object, **kwargs: object) -> object:
    # With duck shapes, a first row that is as long as the model is wide would tie the two sizes together.
    no_duck_shapes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    try:
        with torch._dynamo.config.patch({recompile_limit_name(): _RECOMPILE_LIMIT}), no_duck_shapes:
            return compiled(*args, **kwargs)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise RunError(f"torch.compile failed: {first_line(error)}. Leave out torch_compile.") from error
