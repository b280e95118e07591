"""`torch_compile`: each decoder layer around its attention, for rows of any length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config

from burnish.core.attributes import overriding
from burnish.core.errors import InputError, RunError, first_line
from burnish.core.versions import recompile_limit_name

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
                stack.enter_context(overriding([layer], forward=forward))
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
