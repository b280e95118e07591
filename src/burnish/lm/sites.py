"""Places inside a model by name, to read a tensor there or to replace it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from burnish.core.errors import InputError, suggest
from burnish.lm.taps import Tap
from burnish.lm.trunk import Trunk

_MLPS = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
_ATTENTIONS = ("self_attn", "attn", "attention", "self_attention")
_INPUT = ":input"


def middle_site(trunk: Trunk) -> str:
    return f"blocks.{len(trunk.layers) // 2}.hook_resid_post"


def find_site(trunk: Trunk, name: str) -> Tap:
    """TransformerLens's name, or a module's path for its output; `path:input` is its input."""
    aliases = {
        f"blocks.{index}.{kind}": tap for index, layer in enumerate(trunk.layers) for kind, tap in _of_block(layer)
    }
    if name in aliases:
        return aliases[name]
    path = name.removesuffix(_INPUT)
    modules = {key: each for key, each in trunk.network.named_modules() if key and not isinstance(each, nn.ModuleList)}
    module = modules.get(path, modules.get(f"{trunk.network.base_model_prefix}.{path}"))
    if module is None:
        near = suggest(path, aliases if re.match(r"blocks?\.|.*hook", path) else modules, limit=4)
        example = next(key for key, each in modules.items() if not trunk.layers or each is trunk.layers[-1])
        raise InputError(
            f"The model has no hook {name!r}.{near} A hook is a name such as {middle_site(trunk)} or {example}."
        )
    return Tap(module, "input" if name.endswith(_INPUT) else "output")


def _of_block(layer: nn.Module) -> Iterator[tuple[str, Tap]]:
    yield "hook_resid_pre", Tap(layer, "input")
    yield "hook_resid_post", Tap(layer, "output")
    # What a block adds to the stream: where it has norms after its parts, their output.
    has_post_norms = hasattr(layer, "post_feedforward_layernorm")
    if (mlp := next((getattr(layer, name) for name in _MLPS if hasattr(layer, name)), None)) is not None:
        yield "mlp.hook_in", Tap(mlp, "input")
        yield (
            "hook_mlp_out",
            Tap(layer.get_submodule("post_feedforward_layernorm") if has_post_norms else mlp, "output"),
        )
    if (attention := next((getattr(layer, name) for name in _ATTENTIONS if hasattr(layer, name)), None)) is not None:
        yield (
            "hook_attn_out",
            Tap(layer.get_submodule("post_attention_layernorm") if has_post_norms else attention, "output"),
        )


@contextmanager
def rewriting(tap: Tap, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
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

    module, is_input = tap.module, tap.side == "input"
    with (
        module.register_forward_pre_hook(on_input, with_kwargs=True)
        if is_input
        else module.register_forward_hook(on_output)
    ):
        yield
