"""Post-train language models with TRL's interface, through one fast and exact training loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish.config import SFTConfig
from burnish.core.errors import BurnishError

if TYPE_CHECKING:
    from burnish.trainers.sft import SFTTrainer

__version__ = "0.1.0"
__all__ = ["BurnishError", "SFTConfig", "SFTTrainer"]

# These import torch, which takes seconds that `burnish --help` must not spend.
_LAZY = {"SFTTrainer": "burnish.trainers.sft"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
