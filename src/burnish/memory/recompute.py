"""Activation checkpointing that repeats the forward pass exactly, wherever backward is called from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from burnish.utils.modules import replace_forwards

Output = TypeVar("Output")
ContextFactory = Callable[[], AbstractContextManager[object]]
_SDPA_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "fused_attention_overrideable")


def checkpoint(
    function: Callable[..., Output], *args: object, keep_attention: bool = False, context: ContextFactory = nullcontext
) -> Output:
    """Return `function(*args)`, and recompute it in backward with the same SDPA backends, autocast and random state.

    `keep_attention` saves the outputs of fused SDPA kernels, so they run once. Both passes run inside `context()`.
    """
    if not torch.is_grad_enabled():
        return function(*args)
    backends = _sdpa_backends()
    # torch saves the random state of the devices that it finds among the arguments.
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    marker = None if device is None or any(map(torch.is_tensor, args)) else torch.empty(0, device=device)
    # torch's checkpoint does not restore MPS's generator, so dropout would draw other masks in backward.
    random_state = _MPSRandomState() if device is not None and device.type == "mps" else nullcontext

    def run(_: torch.Tensor | None, *inputs: object) -> Output:
        with sdpa_kernel(backends), random_state(), context():
            return function(*inputs)

    options: dict[str, Any] = {}
    if keep_attention:
        kept = [getattr(torch.ops.aten, f"_scaled_dot_product_{name}").default for name in _SDPA_KERNELS]
        options["context_fn"] = partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, kept)
    return torch.utils.checkpoint.checkpoint(run, marker, *args, use_reentrant=False, **options)


@contextmanager
def checkpointing(
    layers: Iterable[nn.Module], keep_attention: bool = False, context: ContextFactory = nullcontext
) -> Iterator[None]:
    """Apply `checkpoint` to every call of these layers inside the block. Backward may run after the block."""

    def call(forward: Callable[..., Output], *args: object, **kwargs: object) -> Output:
        return checkpoint(partial(forward, **kwargs), *args, keep_attention=keep_attention, context=context)

    with replace_forwards({layer: partial(call, layer.forward) for layer in layers}):
        yield


class _MPSRandomState:
    """Its first block draws random numbers as usual. Later ones draw the same, and leave the generator as it was."""

    def __init__(self) -> None:
        self._first: torch.Tensor | None = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        current = torch.mps.get_rng_state()
        if self._first is None:
            self._first = current
            yield
            return
        torch.mps.set_rng_state(self._first)
        try:
            yield
        finally:
            torch.mps.set_rng_state(current)


def _sdpa_backends() -> list[SDPBackend]:
    """Return the enabled backends except cuDNN's, which may accept a call in one pass and decline it in the other."""
    flags = torch.backends.cuda
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    are_enabled = flags.flash_sdp_enabled(), flags.mem_efficient_sdp_enabled(), flags.math_sdp_enabled()
    return [*(list(compress(backends, are_enabled)) or backends), SDPBackend.OVERRIDEABLE]
