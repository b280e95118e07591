"""KTO, at the path that TRL had for it."""

from burnish.config import KTOConfig
from burnish.trainers.kto import KTOTrainer

__all__ = ["KTOConfig", "KTOTrainer"]
