"""Changing modules for a while, and leaving them as they were."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def overriding(modules: Sequence[nn.Module], **values: Any) -> Iterator[None]:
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
