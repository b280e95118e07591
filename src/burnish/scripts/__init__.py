"""The helpers of TRL's scripts. The command shares some, so they are imported only when they are used."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from burnish.scripts.utils import DatasetMixtureConfig, ScriptArguments, TrlParser, get_dataset, init_zero_verbose

__all__ = ["DatasetMixtureConfig", "ScriptArguments", "TrlParser", "get_dataset", "init_zero_verbose"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'burnish.scripts' has no attribute {name!r}")
    return getattr(import_module("burnish.scripts.utils"), name)
