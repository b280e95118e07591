"""Activation checkpointing whose recomputation is the forward pass again, wherever backward is called from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from burnish.utils.modules import override_attributes

ContextMaker = Callable[[], AbstractContextManager[Any]]
_ATTENTION_OPS = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)


def checkpoint(
    function: Callable[..., Any], *args: Any, keep_attention: bool = False, context: ContextMaker = nullcontext
) -> Any:
    """`function(*args)`, computed again in backward with the SDPA backends, autocast and random state of now.

    `keep_attention` keeps the outputs of fused SDPA kernels. Both passes run inside `context()`.
    """
    if not torch.is_grad_enabled():
        return function(*args)
    backends = _sdpa_backends()

    # torch saves the random state of the devices that it finds among the arguments.
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    is_found = device is None or any(isinstance(each, torch.Tensor) for each in args)
    marker = None if is_found else torch.empty(0, device=device)

    def run(_: torch.Tensor | None, *inputs: Any) -> Any:
        with sdpa_kernel(backends), context():
            return function(*inputs)

    options: dict[str, Any] = {}
    if keep_attention:
        kept = [getattr(torch.ops.aten, name).default for name in _ATTENTION_OPS]
        options["context_fn"] = partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, kept)
    return torch.utils.checkpoint.checkpoint(run, marker, *args, use_reentrant=False, **options)


@contextmanager
def checkpointing(
    layers: Iterable[nn.Module], keep_attention: bool = False, context: ContextMaker = nullcontext
) -> Iterator[None]:
    """Checkpoint each call of these layers in the block. Backward may come after it."""

    def call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args, keep_attention=keep_attention, context=context)

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(override_attributes([layer], forward=partial(call, layer.forward)))
        yield


def _sdpa_backends() -> list[SDPBackend]:
    """Those that are on now, except cuDNN's: it may take a call in one pass and decline it in the other."""
    flags = torch.backends.cuda
    states = {
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: flags.math_sdp_enabled(),
    }
    return [*([backend for backend, is_on in states.items() if is_on] or states), SDPBackend.OVERRIDEABLE]
