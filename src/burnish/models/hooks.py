"""Hook points: naming a model's activations, reading them from a forward pass, and patching them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from burnish.models.parts import Model, split_model
from burnish.utils import InputError, suggest
from burnish.utils.modules import override_attributes

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
_ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention")
_ATTENTION_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense")
_MLP_PROJECTIONS = ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2")
_PRE_MLP_NORMS = ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2", "ffn_norm", "norm_2")
_POST_MLP_NORMS = ("post_feedforward_layernorm", "post_mlp_layernorm")
_POST_ATTENTION_NORMS = ("post_self_attn_layernorm", "post_attention_layernorm")
_PARALLEL = ("use_parallel_residual", "parallel_attn")  # Attention and the MLP then read the same stream.
_INPUT_SUFFIX = ":input"


def _first_tensor(value: Tensor | Sequence[Tensor]) -> Tensor:
    return value if isinstance(value, Tensor) else value[0]


@dataclass(frozen=True)
class HookPoint:
    """An activation of a model: the input or the output of one of its modules."""

    module: nn.Module
    side: Literal["input", "output"]
    pick: Callable[[Any], Tensor] = _first_tensor  # It takes the tensor from the module's arguments or output.
    switch: str | None = None  # an argument of the model that must be true for the activation to exist
    is_residual: bool = False  # The layer goes on with this very tensor, so a patch must change it in place.


class _StopForward(Exception):
    pass


def run_with_hook_points(model: nn.Module, hook_points: Sequence[HookPoint], **inputs: object) -> list[Tensor]:
    """Call the model on `inputs` until it has reached all hook points, and return their activations."""
    activations: dict[int, Tensor] = {}

    def record(index: int, value: object) -> None:
        activations.setdefault(index, hook_points[index].pick(value))
        if len(activations) == len(hook_points):
            raise _StopForward

    def hook(index: int, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], *out: object) -> None:
        record(index, out[0] if out else (*args, *kwargs.values()))

    def forward(original_forward: Callable[..., object], **arguments: object) -> list[Tensor]:
        # The pass stops inside the model's call, so that hooks around that call, such as FSDP's, still see an output.
        with suppress(_StopForward):
            output = original_forward(**arguments)
            for index in (index for index, point in enumerate(hook_points) if point.module is model):
                record(index, output)
        return list(activations.values())

    with ExitStack() as stack:
        for index, point in enumerate(hook_points):
            if point.side == "input":
                stack.enter_context(point.module.register_forward_pre_hook(partial(hook, index), with_kwargs=True))
            elif point.module is not model:
                stack.enter_context(point.module.register_forward_hook(partial(hook, index), with_kwargs=True))
        stack.enter_context(override_attributes([model], forward=partial(forward, model.forward)))
        outputs = model(**inputs, **{point.switch: True for point in hook_points if point.switch})
    activations = dict(zip(activations, outputs, strict=True))  # Those hooks may have replaced the tensors.
    for index, point in enumerate(hook_points):
        if index not in activations:
            raise LookupError(f"the model never calls its {type(point.module).__name__}")
    return [activations[index] for index in range(len(hook_points))]


def middle_hook_name(model: nn.Module) -> str:
    """Return the name of the residual stream after the model's middle layer."""
    return f"blocks.{len(_parts(model)[1]) // 2}.hook_resid_post"


def find_hook_point(model: nn.Module, name: str) -> HookPoint:
    """Return the hook point for a TransformerLens name, a module's path (its output) or `path:input`."""
    if name in (aliases := _aliases(model)):
        return aliases[name]
    base, layers = _parts(model)
    path = name.removesuffix(_INPUT_SUFFIX)
    modules = {key: module for key, module in base.named_modules() if key and not isinstance(module, nn.ModuleList)}
    paths = (path, f"{getattr(base, 'base_model_prefix', '')}.{path}", path.removeprefix("base_model.model."))
    module = next((modules[each] for each in paths if each in modules), None)
    if module is None:
        hint = suggest(path, aliases if re.match(r"blocks?\.|.*hook", path) else modules, limit=4)
        example = next((key for key in modules if not layers or modules[key] is layers[-1]), "")
        examples = f"{middle_hook_name(model)} or {example}"
        raise InputError(f"The model has no hook {name!r}.{hint} A hook is a name such as {examples}.")
    return HookPoint(module, "input" if name.endswith(_INPUT_SUFFIX) else "output")


def hooks_by_model_class(model: nn.Module, names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return what each of SAELens's classes of models calls these hooks, as far as it has them."""
    base, points = _parts(model)[0], {name: find_hook_point(model, name) for name in names}
    paths = {HookPoint(module, "output"): path for path, module in base.named_modules()}
    aliases = {point: alias for alias, point in reversed(_aliases(model).items())}
    return {
        model_class: {name: known[point] for name, point in points.items() if point in known}
        for model_class, known in (("AutoModelForCausalLM", paths), ("TransformerBridge", aliases))
    }


def _parts(model: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    """Return the model without peft's wrapper, and its decoder layers."""
    if not isinstance(model, Model):
        return model, []
    base, _, layers = split_model(model)
    return base, layers


def _aliases(model: nn.Module) -> dict[str, HookPoint]:
    layers = enumerate(_parts(model)[1])
    return {f"blocks.{index}.{key}": point for index, layer in layers for key, point in _layer_aliases(layer)}


def _child(module: nn.Module | None, names: Sequence[str]) -> nn.Module | None:
    children = (getattr(module, name, None) for name in names)
    return next((child for child in children if isinstance(child, nn.Module)), None)


def _layer_aliases(layer: nn.Module) -> Iterator[tuple[str, HookPoint]]:
    """Yield a decoder layer's hook points under TransformerLens's names."""
    yield "hook_resid_pre", HookPoint(layer, "input")
    yield "hook_resid_post", HookPoint(layer, "output")
    mlp, attention = _child(layer, _MLP_NAMES), _child(layer, _ATTENTION_NAMES)
    # In a layer with norms after its sublayers, it is their output that is added to the residual stream.
    mlp_norm, attention_norm = _child(layer, _POST_MLP_NORMS), _child(layer, _POST_ATTENTION_NORMS)
    if mlp is not None:
        yield "mlp.hook_in", HookPoint(mlp, "input")
        yield "hook_mlp_out", HookPoint(mlp_norm or mlp, "output")
    if attention is not None:
        yield "hook_attn_out", HookPoint(attention_norm if mlp_norm and attention_norm else attention, "output")
    if (projection := _child(attention, _ATTENTION_PROJECTIONS)) is not None:
        yield from ((name, HookPoint(projection, "input")) for name in ("attn.hook_z", "hook_z"))
    if (projection := _child(mlp or layer, _MLP_PROJECTIONS)) is not None:
        yield "mlp.hook_post", HookPoint(projection, "input")
    owners = (layer, getattr(layer, "config", None))
    is_parallel = any(getattr(owner, name, False) for owner in owners for name in _PARALLEL)
    if mlp_norm:  # The layer has norms after its sublayers, and its MLP may read the stream without one.
        names = [name for name in _PRE_MLP_NORMS if getattr(layer, name, None) is not attention_norm]
        reader = _child(layer, names) or mlp
    else:
        reader = _child(layer, _PRE_MLP_NORMS)
    if reader is not None and not is_parallel:
        yield "hook_resid_mid", HookPoint(reader, "input", is_residual=True)


@dataclass(frozen=True)
class PatchHook:
    """A forward hook or pre-hook that replaces an activation. In a copy of the model, it does nothing."""

    point: HookPoint
    patch: Callable[[Tensor], Tensor]

    def __deepcopy__(self, memo: object) -> Callable[..., None]:
        return _do_nothing

    def __call__(self, module: nn.Module, args: tuple[Any, ...], other: Any) -> Any:
        if self.point.side == "output":
            return self._patch_first(other)
        return (self._patch_first(args), other) if args else (args, self._patch_first(other))

    def _patch_first(self, values: Any) -> Any:
        if isinstance(values, dict):  # It may be one of transformers' output classes.
            first = next(iter(values))
            values[first] = self._patch_first(values[first])
            return values
        if not isinstance(values, Tensor):
            return (self._patch_first(values[0]), *values[1:])
        patched = self.patch(values)
        return values.copy_(patched) if self.point.is_residual and patched is not values else patched


def _do_nothing(*arguments: object) -> None:
    return


def patch_activations(hook_point: HookPoint, patch: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Replace the activation at a hook point with `patch(activation)` inside the block."""
    if hook_point.side == "input":
        return hook_point.module.register_forward_pre_hook(PatchHook(hook_point, patch), with_kwargs=True)
    return hook_point.module.register_forward_hook(PatchHook(hook_point, patch))


def patch_hooks(modules: Iterable[nn.Module]) -> list[PatchHook]:
    """Return the hooks that `patch_activations` has put on these modules."""
    tables = (table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks))
    return [hook for table in tables for hook in table.values() if isinstance(hook, PatchHook)]
