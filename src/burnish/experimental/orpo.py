"""ORPO, at TRL's path."""

from burnish.config import ORPOConfig
from burnish.trainers.orpo import ORPOTrainer

__all__ = ["ORPOConfig", "ORPOTrainer"]
