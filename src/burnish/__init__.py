"""Post-train language models with TRL's interface, through one fast and exact training loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish.config.registry import METHODS as _METHODS
from burnish.utils.errors import BurnishError as BurnishError
from burnish.utils.imports import pause_gc as _pause_gc
from burnish.utils.imports import require_torch as _require_torch

if TYPE_CHECKING:
    from burnish.config import *  # noqa: F403
    from burnish.sae.model import SAE as SAE
    from burnish.tools.diff.run import diff as diff
    from burnish.tools.report import report as report
    from burnish.trainers.offline import RewardTrainer as RewardTrainer
    from burnish.trainers.offline import SFTTrainer as SFTTrainer
    from burnish.trainers.online import DistillationTrainer as DistillationTrainer
    from burnish.trainers.online import GRPOTrainer as GRPOTrainer
    from burnish.trainers.online import OnlineDPOTrainer as OnlineDPOTrainer
    from burnish.trainers.online import RLOOTrainer as RLOOTrainer
    from burnish.trainers.preference import DPOTrainer as DPOTrainer
    from burnish.trainers.preference import KTOTrainer as KTOTrainer
    from burnish.trainers.sae import SAETrainer as SAETrainer

__version__ = "0.1.0"

# All is imported when it is first used, since torch takes seconds that `burnish --help` must not spend.
_HOMES = {
    "tools.diff.run": ["diff"],
    "tools.report": ["report"],
    "config": ["SAEConfig"],
    "sae.model": ["SAE"],
    "trainers.sae": ["SAETrainer"],
    "trainers.offline": ["SFTTrainer", "RewardTrainer"],
    "trainers.preference": ["DPOTrainer", "KTOTrainer"],
    "trainers.online": ["GRPOTrainer", "RLOOTrainer", "OnlineDPOTrainer", "DistillationTrainer"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_ENTRY_OF = {entry.name + kind: entry for entry in _METHODS.values() for kind in ("Config", "Trainer")}
__all__ = sorted({"BurnishError", *_HOME_OF, *_ENTRY_OF})  # noqa: PLE0605


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    _require_torch()
    with _pause_gc():
        if name in _HOME_OF:
            return getattr(import_module(f"burnish.{_HOME_OF[name]}"), name)
        entry = _ENTRY_OF[name]
        return entry.config if name.endswith("Config") else import_module("burnish.trainers.offline").trainer_of(entry)


def __dir__() -> list[str]:
    return list(__all__)
