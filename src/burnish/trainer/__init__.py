"""The paths of `trl.trainer`, for scripts that import from there. The trainers themselves are in `burnish.trainers`."""

import sys

import burnish

__all__ = [name for name in burnish.__all__ if name.endswith(("Trainer", "Config", "Callback", "_config"))]
# TRL has a module for every class. Those that would hold nothing else are names for this one.
_MODULES = """
    sft_config dpo_config kto_config kto_trainer reward_config grpo_config grpo_trainer rloo_config rloo_trainer
    distillation_config distillation_trainer model_config callbacks
"""
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in _MODULES.split()})


def __getattr__(name: str) -> object:
    if name in _MODULES.split():
        return sys.modules[__name__]
    if name not in __all__:
        raise AttributeError(f"module 'burnish.trainer' has no attribute {name!r}")
    return getattr(burnish, name)
