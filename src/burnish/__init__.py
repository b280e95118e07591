"""Post-train language models with TRL's interface, through one fast and exact training loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish.config import (
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    OnlineDPOConfig,
    RewardConfig,
    RLOOConfig,
    SAEConfig,
    SFTConfig,
)
from burnish.core.errors import BurnishError
from burnish.core.versions import require_torch

if TYPE_CHECKING:
    from burnish.sae.autoencoder import SAE
    from burnish.trainers.online import DistillationTrainer, GRPOTrainer, OnlineDPOTrainer, RLOOTrainer
    from burnish.trainers.preference import DPOTrainer, KTOTrainer, RewardTrainer
    from burnish.trainers.sae import SAETrainer
    from burnish.trainers.sft import SFTTrainer

__version__ = "0.1.0"
__all__ = [
    "SAE",
    "BurnishError",
    "DPOConfig",
    "DPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "OnlineDPOConfig",
    "OnlineDPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SAEConfig",
    "SAETrainer",
    "SFTConfig",
    "SFTTrainer",
]

# These import torch, which takes seconds that `burnish --help` must not spend.
_LAZY = {
    "SAE": "burnish.sae.autoencoder",
    "SAETrainer": "burnish.trainers.sae",
    "SFTTrainer": "burnish.trainers.sft",
    "DPOTrainer": "burnish.trainers.preference",
    "KTOTrainer": "burnish.trainers.preference",
    "RewardTrainer": "burnish.trainers.preference",
    "GRPOTrainer": "burnish.trainers.online",
    "RLOOTrainer": "burnish.trainers.online",
    "OnlineDPOTrainer": "burnish.trainers.online",
    "DistillationTrainer": "burnish.trainers.online",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    require_torch()
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
