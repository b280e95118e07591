"""Settings, under TRL's names. Nothing here imports torch."""

from burnish.config.sft import SFTConfig

__all__ = ["SFTConfig"]
