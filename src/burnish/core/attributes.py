"""Changing modules for a while, and leaving them as they were."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def overriding(modules: Sequence[Any], **values: Any) -> Iterator[None]:
    """Set plain attributes of modules for the length of a block."""
    before = [{name: vars(module)[name] for name in values if name in vars(module)} for module in modules]
    for module in modules:
        vars(module).update(values)
    try:
        yield
    finally:
        for module, own in zip(modules, before, strict=True):
            for name in values:
                del vars(module)[name]
            vars(module).update(own)


@contextmanager
def replacing(model: nn.Module, weights: Mapping[int, nn.Parameter]) -> Iterator[None]:
    """Put other parameters in place of a model's, which are given by `id`."""
    with ExitStack() as stack:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if id(weight) in weights:
                    stack.callback(setattr, module, name, weight)
                    setattr(module, name, weights[id(weight)])
        yield
