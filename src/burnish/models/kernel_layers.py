"""Norms, rotary embeddings and gated activations as kernels in Triton or C, and LoRA in few matmuls.

A call that they do not cover, such as one in mixed dtypes or with hooks inside it, runs the module's own code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from burnish.kernels import plain
from burnish.kernels.lora import LoRALinear
from burnish.kernels.native.library import is_plain
from burnish.models.layer_forms import (
    ROTARY_FUNCTION,
    MLPForm,
    NormForm,
    RotaryForm,
    can_rotate,
    mlp_form,
    norm_form,
    rotary_form,
)
from burnish.models.layers import Forwards, FusedLayers, has_hooks, is_bare_linear, is_untouched
from burnish.utils import first_line, logger
from burnish.utils.modules import GradientBuffers, eval_mode, override_attributes
from burnish.utils.seeds import random_tensors
from burnish.utils.threads import in_this_thread, override_in_thread

Unpack = Callable[[nn.Linear, Tensor], Tensor]  # It makes the matrix of a base layer from its stored weight.
_ROWS = 5  # of the inputs in a check


@dataclass(frozen=True)
class Kernels:
    """A module with `rms_norm`, `rotate` and `gated`, and where and in which precision they are checked and run."""

    source: ModuleType
    device: torch.device
    dtype: torch.dtype
    buffers: GradientBuffers
    is_native: bool = False

    def take(self, *tensors: Tensor) -> bool:
        """C reads any tensor as one of its own dtype, whereas Triton compiles for each."""
        return not self.is_native or all(each.dtype == self.dtype and is_plain(each) for each in tensors)


class KernelLayers(FusedLayers):
    """Fuses the modules that it recognizes, if their kind passes its check. The others keep the forms of `fallback`."""

    def __init__(
        self, decoder: nn.Module, layers: Sequence[nn.Module], kernels: Kernels, fallback: FusedLayers | None = None
    ) -> None:
        modules = [module for layer in layers for module in layer.modules()]
        # The last norm is beside the list of layers.
        parents = (m for m in decoder.modules() if any(set(layers) & set(part.children()) for part in m.children()))
        siblings = [part for parent in parents for part in parent.children()]
        check = _Check(kernels)
        kinds: dict[str, tuple[Callable[..., object], Callable[..., object], Callable[..., None]]] = {
            "norms": (norm_form, _norm, check.norm),
            "rotary embeddings": (rotary_form, _attention, check.rotation),
            "gated activations": (mlp_form, _mlp, check.gate),
            "LoRA layers": (_unpacker, _lora, check.adapter),
        }
        forwards: Forwards = {} if fallback is None else dict(fallback.forwards)
        self.paths, failures = [], {}
        for name, (recognize, forward, run_check) in kinds.items():
            candidates = modules + siblings if name == "norms" else modules
            forms = {m: form for m in candidates if "forward" not in vars(m) and (form := recognize(m))}
            try:
                for form, module in {form: module for module, form in forms.items()}.items():
                    run_check(module, form)
            except Exception as error:  # A compiler or a driver can fail in any way.
                failures[name] = first_line(error)
            else:
                forwards |= {module: partial(forward, kernels, module, form) for module, form in forms.items()}
                if name == "gated activations":
                    self.covers_all_mlps = all(not forms.keys().isdisjoint(layer.modules()) for layer in layers)
                if forms:
                    self.paths.append(name)
        if failures:
            logger.info(f"The model's {', '.join(failures)} are not fused, which is slower: {min(failures.values())}.")
        super().__init__(forwards, covers_norms_and_mlps={"norms", "gated activations"} <= set(self.paths))


def _norm(kernels: Kernels, module: nn.RMSNorm, form: NormForm, *args: Any, **kwargs: Any) -> Tensor:
    weight = module.weight
    is_covered = len(args) == 1 and not kwargs and _are_alike(args[0], weight) and args[0].shape[-1:] == weight.shape
    if not (is_covered and kernels.take(args[0], weight)):
        return type(module).forward(module, *args, **kwargs)
    return kernels.source.rms_norm(args[0], weight, form.epsilon, form.offset)


def _attention(kernels: Kernels, module: nn.Module, form: RotaryForm, *args: object, **kwargs: object) -> object:
    """transformers rotates in a function and not in a module, so that function is replaced during this call."""
    own = in_this_thread(form.source, ROTARY_FUNCTION)

    def rotate(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        is_covered = len(args) == 4 and not kwargs and can_rotate(*args, allows_partial=form.allows_partial)
        if not (is_covered and kernels.take(*args)):
            return own(*args, **kwargs)
        query, key, cos, sin = args
        return kernels.source.rotate(query, cos, sin), kernels.source.rotate(key, cos, sin)

    with override_in_thread(form.source, ROTARY_FUNCTION, rotate):
        return type(module).forward(module, *args, **kwargs)


def _mlp(kernels: Kernels, module: nn.Module, form: MLPForm, *args: Any, **kwargs: Any) -> Tensor:
    parts: Any = module._modules
    skipped = (part for name, part in parts.items() if name not in (form.gate, form.up, form.down))
    if len(args) != 1 or kwargs or _is_autocast(args[0]) or not kernels.take(args[0]) or any(map(has_hooks, skipped)):
        return type(module).forward(module, *args, **kwargs)
    gate, down = parts[form.gate](args[0]), parts[form.down]
    gate, up = gate.chunk(2, dim=-1) if form.gate == form.up else (gate, parts[form.up](args[0]))
    if gate.dim() < 2 or gate.shape != up.shape or not kernels.take(gate, up):  # A hook may return anything.
        return down(plain.gated(gate, up, form.activation))
    if is_bare_linear(down):
        return kernels.source.gated(gate, up, form.activation, down.weight, kernels.buffers.get(down.weight))
    return down(kernels.source.gated(gate, up, form.activation))


def _unpacker(module: nn.Module) -> Unpack | None:
    """Return None unless this is peft's LoRA, and no variant such as DoRA, on a plain or a 4-bit linear layer."""
    if not isinstance(module, lora.LoraLayer) or module.lora_variant:
        return None
    if hasattr(getattr(module.base_layer, "weight", None), "quant_state"):
        return _dequantized if type(module) is lora.Linear4bit else None
    return _as_stored if type(module) is lora.Linear and type(module.base_layer) is nn.Linear else None


def _as_stored(base: nn.Linear, weight: Tensor) -> Tensor:
    return weight


def _dequantized(base: Any, weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, base.weight.quant_state).to(base.compute_dtype)


def _lora(_: Kernels, module: lora.Linear, unpack: Unpack, inputs: Tensor, *args: object, **kwargs: object) -> Tensor:
    names = [name for name in module.active_adapters if name in module.lora_A]
    is_single = len(names) == 1 and names[0] not in module.lora_variant
    if not is_single or module.disable_adapters or module.merged or args or kwargs or _is_autocast(inputs):
        return type(module).forward(module, inputs, *args, **kwargs)
    (name,) = names
    base, first, second = module.base_layer, module.lora_A[name], module.lora_B[name]
    is_frozen = not (base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad))
    are_plain = is_untouched(base) and is_bare_linear(first) and is_bare_linear(second)
    if not (is_frozen and are_plain and _are_alike(inputs, first.weight)):
        return type(module).forward(module, inputs)
    rows = inputs.reshape(-1, inputs.shape[-1])
    dropped = module.lora_dropout[name](inputs)
    dropped_rows = None if dropped is inputs else dropped.reshape(rows.shape)
    adapter = first.weight, second.weight, module.scaling[name]
    output = LoRALinear.apply(rows, dropped_rows, *adapter, base.forward, base.weight, partial(unpack, base))
    return output.view(*inputs.shape[:-1], output.shape[-1])


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.device == second.device


def _is_autocast(inputs: Tensor) -> bool:
    return torch.is_autocast_enabled(inputs.device.type)


@dataclass(frozen=True)
class _Check:
    """Compares a fused path with the plain one, forward and backward, on random inputs and weights."""

    kernels: Kernels

    def norm(self, module: nn.RMSNorm, form: NormForm) -> None:
        fused, expected = (partial(source.rms_norm, **form._asdict()) for source in (self.kernels.source, plain))
        self._compare(fused, expected, (_ROWS, *module.weight.shape), module.weight.shape)

    def rotation(self, module: nn.Module, form: RotaryForm) -> None:
        cos, sin = self._random((1, _ROWS, 32), (1, _ROWS, 32))
        fused, expected = (partial(source.rotate, cos=cos, sin=sin) for source in (self.kernels.source, plain))
        self._compare(fused, expected, (2, 3, _ROWS, 48))

    def gate(self, module: nn.Module, form: MLPForm) -> None:
        fused, expected = (partial(source.gated, activation=form.activation) for source in (self.kernels.source, plain))
        self._compare(fused, expected, *[(_ROWS, getattr(module, form.down).in_features)] * 2)

    def adapter(self, module: lora.Linear, unpack: Unpack) -> None:
        # A new adapter adds nothing and a sharded weight is not here, so only a quantized weight is the real one.
        width, height = (module.in_features, module.out_features) if unpack is _dequantized else (32, 48)
        base = {} if unpack is _dequantized else {"weight": self._random((height, width))[0]}

        def run(forward: Callable[..., Tensor], inputs: Tensor, first: Tensor, second: Tensor) -> Tensor:
            with (
                eval_mode(module),
                override_attributes([module.base_layer], bias=None, **base),
                override_attributes(module.lora_A.values(), weight=first / width**0.5),
                override_attributes(module.lora_B.values(), weight=second, bias=None),
            ):
                return forward(inputs)

        fused, expected = partial(run, partial(_lora, self.kernels, module, unpack)), partial(run, module.forward)
        self._compare(fused, expected, (_ROWS, width), (8, width), (height, 8))

    def _random(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        return [values.to(self.kernels.device, self.kernels.dtype) for values in random_tensors(*shapes)]

    def _compare(self, fused: Callable[..., Tensor], plain: Callable[..., Tensor], *shapes: tuple[int, ...]) -> None:
        if self.kernels.device.type == "meta":  # A plan has nothing to run on.
            return
        results = []
        with torch.inference_mode(False), torch.enable_grad():
            for function in (fused, plain):
                inputs = [values.requires_grad_() for values in self._random(*shapes)]
                output = function(*inputs)
                upstream = self._random((1,), output.shape)[1]
                results.append([output, *torch.autograd.grad(output, inputs, upstream, materialize_grads=True)])
        tolerance = max(4 * torch.finfo(self.kernels.dtype).eps, 3e-3)  # Matmuls in fp32 may be rounded to TF32.
        for actual, expected in zip(*results, strict=True):
            if not (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm():
                raise ArithmeticError("their results differ from the plain ones")
