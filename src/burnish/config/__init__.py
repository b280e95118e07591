"""The config classes, with TRL's field names. Nothing in this package imports torch."""

from burnish.config.async_grpo import AsyncGRPOConfig
from burnish.config.online import DistillationConfig, GRPOConfig, OnlineDPOConfig, RLOOConfig
from burnish.config.preference import DPOConfig, KTOConfig, ORPOConfig, RewardConfig
from burnish.config.sae import SAEConfig
from burnish.config.sft import SFTConfig

__all__ = ["DPOConfig", "KTOConfig", "ORPOConfig", "RewardConfig", "SAEConfig", "SFTConfig"]
__all__ += ["AsyncGRPOConfig", "DistillationConfig", "GRPOConfig", "OnlineDPOConfig", "RLOOConfig"]
