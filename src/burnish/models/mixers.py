"""A model's mixers: the recurrent and convolutional modules, which carry a state from one token to the next.

They run their own code and kernels. They take their state from a cache, so `StateCache` decides where each row begins.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from inspect import signature
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.utils.modules import override_attributes

States = dict[tuple[str, int, int], Tensor]  # by kind, layer and index in the layer; each is [rows, ...]
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


class UnpackableError(Exception):
    """The model does something that burnish's packed rows do not."""


@dataclass
class StateCache:
    """What a mixer calls of transformers' `Cache`. States are replaced and not overwritten, so gradients pass."""

    states: States

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("conv", layer_idx, state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("recurrent", layer_idx, state_idx))

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """Return the inputs [rows, channels, tokens] after those that came before them, and keep the last ones."""
        if (earlier := self.get_conv_state(layer_idx, state_idx)) is not None:
            conv_states = torch.cat([earlier, conv_states], dim=-1)
        last = conv_states[..., -conv_kernel_size:]
        self.states["conv", layer_idx, state_idx] = F.pad(last, (conv_kernel_size - last.shape[-1], 0))
        return conv_states

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.states["recurrent", layer_idx, state_idx] = recurrent_states
        return recurrent_states

    # The rest serves speculative decoding.

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int = 0) -> None:
        return


@dataclass(frozen=True)
class Mixer:
    module: nn.Module
    forward: Callable[..., object]  # the module's own

    def __call__(self, hidden: Tensor, states: States | None) -> Tensor:
        """Run `hidden` [rows, tokens, width] from `states`, and leave the final ones there. Empty ones start afresh.

        With a state and one token, the kernels write in place and have no gradient.
        """
        output = self.forward(hidden, **{cache_argument(self.module): states if states is None else StateCache(states)})
        if not isinstance(output, Tensor) or output.shape[:2] != hidden.shape[:2]:
            raise UnpackableError("its recurrent layers do not give one vector for each token")
        return output


def cache_argument(module: nn.Module) -> str:
    """Return the name under which a module takes the cache, or "" if it takes none."""
    return _cache_argument(type(module).forward)


@cache
def _cache_argument(forward: Callable[..., object]) -> str:
    return next((name for name in _CACHE_ARGUMENTS if name in signature(forward).parameters), "")


def find_mixers(layers: Sequence[nn.Module]) -> list[Mixer]:
    """Return the innermost modules that take a cache and have a convolution over tokens."""

    def within(module: nn.Module) -> list[nn.Module]:
        inner = [mixer for child in module.children() for mixer in within(child)]
        is_mixer = not inner and cache_argument(module) and any(isinstance(m, nn.Conv1d) for m in module.modules())
        return [module] if is_mixer else inner

    modules = (mixer for layer in layers for child in layer.children() for mixer in within(child))
    return [Mixer(module, module.forward) for module in dict.fromkeys(modules)]


@contextmanager
def mixing_with(mixers: Sequence[Mixer], mix: Callable[[Mixer, Tensor], Tensor]) -> Iterator[None]:
    """Inside the block, a mixer's packed row [tokens, width] goes to `mix`."""
    with ExitStack() as stack:
        for mixer in mixers:
            changes = {"forward": MethodType(_forward, mixer.module), "burnish_mix": partial(mix, mixer)}
            stack.enter_context(override_attributes([mixer.module], **changes))
        yield


@torch.compiler.disable  # Every batch has other segments.
def _forward(module: Any, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
    return module.burnish_mix(hidden_states.squeeze(0))[None]
