"""Distillation, at the path that TRL had for it."""

from burnish.config import DistillationConfig
from burnish.trainers.distillation import DistillationTrainer

__all__ = ["DistillationConfig", "DistillationTrainer"]
