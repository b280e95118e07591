"""Attention that reads a token's position from the cache's length, as Llama 4's temperature tuning does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from burnish.models.mixers import cache_argument
from burnish.utils.modules import forward_uses, override_attributes


@dataclass
class _PositionCache:
    """Stores nothing. Its length is a tensor that turns a token's place in the row into its position."""

    offsets: Tensor

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.offsets

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        return keys, values


def find_position_readers(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the layers' attention modules that ask their cache for its length."""
    modules = (module for layer in layers for module in layer.children())
    return [module for module in modules if cache_argument(module) and forward_uses(module, "get_seq_length")]


@contextmanager
def reading_positions(modules: Sequence[nn.Module], positions: Tensor) -> Iterator[None]:
    """Give the modules `positions` [tokens] inside the block."""
    with ExitStack() as stack:
        for module in modules:
            offsets = positions - torch.arange(len(positions), device=positions.device)
            changes = {"burnish_cache": {cache_argument(module): _PositionCache(offsets)}}
            stack.enter_context(override_attributes([module], forward=MethodType(_forward, module), **changes))
        yield


def _forward(module: Any, *args: object, **kwargs: object) -> object:
    return type(module).forward(module, *args, **kwargs | module.burnish_cache)
