"""Online DPO, at TRL's path."""

from burnish.config import OnlineDPOConfig
from burnish.trainers.online_dpo import OnlineDPOTrainer

__all__ = ["OnlineDPOConfig", "OnlineDPOTrainer"]
