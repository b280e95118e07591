"""Hook points: naming a model's activations, reading them from a forward pass, and patching them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from burnish.utils import InputError, suggest
from burnish.utils.modules import override_attributes

if TYPE_CHECKING:
    from burnish.models.runner import ModelRunner

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
_ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention")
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


def middle_hook_name(runner: "ModelRunner") -> str:
    """Return the name of the residual stream after the model's middle layer."""
    return f"blocks.{len(runner.layers) // 2}.hook_resid_post"


def find_hook_point(runner: "ModelRunner", name: str) -> HookPoint:
    """Return the hook point for a TransformerLens name, a module's path (its output) or `path:input`."""
    aliases = {f"blocks.{i}.{key}": point for i, layer in enumerate(runner.layers) for key, point in _aliases(layer)}
    if name in aliases:
        return aliases[name]
    model, path = runner.base_model, name.removesuffix(_INPUT_SUFFIX)
    modules = {key: module for key, module in model.named_modules() if key and not isinstance(module, nn.ModuleList)}
    module = modules.get(path, modules.get(f"{model.base_model_prefix}.{path}"))
    if module is None:
        hint = suggest(path, aliases if re.match(r"blocks?\.|.*hook", path) else modules, limit=4)
        example = next(key for key in modules if not runner.layers or modules[key] is runner.layers[-1])
        examples = f"{middle_hook_name(runner)} or {example}"
        raise InputError(f"The model has no hook {name!r}.{hint} A hook is a name such as {examples}.")
    return HookPoint(module, "input" if name.endswith(_INPUT_SUFFIX) else "output")


def _aliases(layer: nn.Module) -> Iterator[tuple[str, HookPoint]]:
    """Yield a decoder layer's hook points under TransformerLens's names."""
    yield "hook_resid_pre", HookPoint(layer, "input")
    yield "hook_resid_post", HookPoint(layer, "output")
    mlp = next((getattr(layer, name) for name in _MLP_NAMES if hasattr(layer, name)), None)
    attention = next((getattr(layer, name) for name in _ATTENTION_NAMES if hasattr(layer, name)), None)
    # In a layer with norms after its sublayers, it is their output that is added to the residual stream.
    has_post_norms = hasattr(layer, "post_feedforward_layernorm")
    if mlp is not None:
        yield "mlp.hook_in", HookPoint(mlp, "input")
        yield "hook_mlp_out", HookPoint(getattr(layer, "post_feedforward_layernorm", mlp), "output")
    if attention is not None:
        last = layer.get_submodule("post_attention_layernorm") if has_post_norms else attention
        yield "hook_attn_out", HookPoint(last, "output")


@contextmanager
def patch_activations(hook_point: HookPoint, patch: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace the activation at a hook point with `patch(activation)` inside the block."""

    def on_input(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Any:
        if args:
            return (patch(args[0]), *args[1:]), kwargs
        first = next(iter(kwargs))
        return args, kwargs | {first: patch(kwargs[first])}

    def on_output(module: nn.Module, args: object, output: Tensor | tuple[Tensor, ...] | dict[str, Tensor]) -> object:
        if isinstance(output, dict):  # It is one of transformers' output classes.
            first = next(iter(output))
            output[first] = patch(output[first])
            return output
        return patch(output) if isinstance(output, Tensor) else (patch(output[0]), *output[1:])

    if hook_point.side == "input":
        handle = hook_point.module.register_forward_pre_hook(on_input, with_kwargs=True)
    else:
        handle = hook_point.module.register_forward_hook(on_output)
    with handle:
        yield
