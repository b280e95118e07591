"""Reading tensors out of a model's forward pass, which ends as soon as the last one is known."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from burnish.utils.errors import InputError, suggest
from burnish.utils.modules import override_attributes

if TYPE_CHECKING:
    from burnish.models.runner import ModelRunner


def first_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else value[0]


@dataclass(frozen=True)
class HookPoint:
    module: nn.Module
    side: Literal["input", "output"]
    pick: Callable[[Any], Tensor] = first_tensor  # from the module's arguments or its output
    switch: str | None = None  # an argument of the model that must be true for the value to exist


class _Finished(Exception):
    pass


def run_with_hook_points(model: nn.Module, hook_points: Sequence[HookPoint], **inputs: Any) -> list[Tensor]:
    """What passes each tap when the model is called with `inputs`."""
    found: dict[int, Tensor] = {}

    def record(index: int, value: Any) -> None:
        found.setdefault(index, hook_points[index].pick(value))
        if len(found) == len(hook_points):
            raise _Finished

    def on_input(index: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        record(index, (*args, *kwargs.values()))

    def on_output(index: int, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        record(index, output)

    def forward(own: Callable[..., Any], **arguments: Any) -> list[Tensor]:
        """It ends early inside the model's call, so that hooks around that, such as FSDP's, still see an output."""
        with suppress(_Finished):
            output = own(**arguments)
            for index in (index for index, hook_point in enumerate(hook_points) if hook_point.module is model):
                record(index, output)
        return list(found.values())

    with ExitStack() as stack:
        for index, hook_point in enumerate(hook_points):
            if hook_point.side == "input":
                stack.enter_context(
                    hook_point.module.register_forward_pre_hook(partial(on_input, index), with_kwargs=True)
                )
            elif hook_point.module is not model:
                stack.enter_context(hook_point.module.register_forward_hook(partial(on_output, index)))
        stack.enter_context(override_attributes([model], forward=partial(forward, model.forward)))
        values = model(**inputs, **{hook_point.switch: True for hook_point in hook_points if hook_point.switch})
    found = dict(zip(found, values, strict=True))
    if len(found) < len(hook_points):
        missed = next(hook_point for index, hook_point in enumerate(hook_points) if index not in found)
        raise LookupError(f"the model never calls its {type(missed.module).__name__}")
    return [found[index] for index in range(len(hook_points))]


_MLPS = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
_ATTENTIONS = ("self_attn", "attn", "attention", "self_attention")
_INPUT = ":input"


def middle_hook_name(runner: "ModelRunner") -> str:
    return f"blocks.{len(runner.layers) // 2}.hook_resid_post"


def find_hook_point(runner: "ModelRunner", name: str) -> HookPoint:
    """TransformerLens's name, or a module's path for its output; `path:input` is its input."""
    aliases = {
        f"blocks.{index}.{kind}": hook_point
        for index, layer in enumerate(runner.layers)
        for kind, hook_point in _of_block(layer)
    }
    if name in aliases:
        return aliases[name]
    path = name.removesuffix(_INPUT)
    modules = {
        key: each for key, each in runner.base_model.named_modules() if key and not isinstance(each, nn.ModuleList)
    }
    module = modules.get(path, modules.get(f"{runner.base_model.base_model_prefix}.{path}"))
    if module is None:
        near = suggest(path, aliases if re.match(r"blocks?\.|.*hook", path) else modules, limit=4)
        example = next(key for key, each in modules.items() if not runner.layers or each is runner.layers[-1])
        raise InputError(
            f"The model has no hook {name!r}.{near} A hook is a name such as {middle_hook_name(runner)} or {example}."
        )
    return HookPoint(module, "input" if name.endswith(_INPUT) else "output")


def _of_block(layer: nn.Module) -> Iterator[tuple[str, HookPoint]]:
    yield "hook_resid_pre", HookPoint(layer, "input")
    yield "hook_resid_post", HookPoint(layer, "output")
    # What a block adds to the stream: where it has norms after its parts, their output.
    has_post_norms = hasattr(layer, "post_feedforward_layernorm")
    if (mlp := next((getattr(layer, name) for name in _MLPS if hasattr(layer, name)), None)) is not None:
        yield "mlp.hook_in", HookPoint(mlp, "input")
        yield (
            "hook_mlp_out",
            HookPoint(layer.get_submodule("post_feedforward_layernorm") if has_post_norms else mlp, "output"),
        )
    if (attention := next((getattr(layer, name) for name in _ATTENTIONS if hasattr(layer, name)), None)) is not None:
        yield (
            "hook_attn_out",
            HookPoint(layer.get_submodule("post_attention_layernorm") if has_post_norms else attention, "output"),
        )


@contextmanager
def patch_activations(hook_point: HookPoint, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Pass the tensor at a site through `change` for the length of a block."""

    def on_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        first = next(iter(kwargs))
        return args, kwargs | {first: change(kwargs[first])}

    def on_output(module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, dict):  # one of transformers' output classes
            first = next(iter(output))
            output[first] = change(output[first])
            return output
        return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

    module, is_input = hook_point.module, hook_point.side == "input"
    with (
        module.register_forward_pre_hook(on_input, with_kwargs=True)
        if is_input
        else module.register_forward_hook(on_output)
    ):
        yield
