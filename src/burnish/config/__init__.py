"""Settings, under TRL's names. Nothing here imports torch."""

from burnish.config.online import DistillationConfig, GRPOConfig, OnlineDPOConfig, RLOOConfig
from burnish.config.preference import DPOConfig, KTOConfig, ORPOConfig, RewardConfig
from burnish.config.sae import SAEConfig
from burnish.config.sft import SFTConfig

__all__ = [
    "DPOConfig",
    "DistillationConfig",
    "GRPOConfig",
    "KTOConfig",
    "ORPOConfig",
    "OnlineDPOConfig",
    "RLOOConfig",
    "RewardConfig",
    "SAEConfig",
    "SFTConfig",
]
