"""Post-train language models with TRL's interface, through one fast and exact training loop."""

import sys
from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish.config.registry import METHODS as _METHODS
from burnish.config.trl_names import LEFT_OUT as _LEFT_OUT
from burnish.utils import BurnishError
from burnish.utils import logger as _logger
from burnish.utils.imports import pause_gc as _pause_gc
from burnish.utils.imports import require_torch as _require_torch

if TYPE_CHECKING:
    from burnish.chat_template_utils import add_response_schema, clone_chat_template, supports_tool_calling
    from burnish.config import *  # noqa: F403
    from burnish.config.script import DatasetMixtureConfig, ModelConfig, ScriptArguments
    from burnish.data_utils import *  # noqa: F403
    from burnish.models.reference import create_reference_model
    from burnish.rollout.judge import JudgeReward
    from burnish.sae.intervening import intervene
    from burnish.sae.interventions import Ablate, Steer, Watch
    from burnish.sae.model import SAE
    from burnish.scripts.model import get_peft_config, get_quantization_config
    from burnish.scripts.utils import TrlParser, get_dataset, init_zero_verbose
    from burnish.tools.chat.run import chat
    from burnish.tools.diff.run import diff
    from burnish.tools.evaluation.run import evaluate
    from burnish.tools.gguf.run import export
    from burnish.tools.latents import find_latents
    from burnish.tools.merge import merge
    from burnish.tools.report import report
    from burnish.trainers.async_grpo import AsyncGRPOTrainer
    from burnish.trainers.completions import LogCompletionsCallback
    from burnish.trainers.distillation import DistillationTrainer
    from burnish.trainers.dpo import DPOTrainer
    from burnish.trainers.grpo import GRPOTrainer
    from burnish.trainers.kto import KTOTrainer
    from burnish.trainers.online_dpo import OnlineDPOTrainer
    from burnish.trainers.orpo import ORPOTrainer
    from burnish.trainers.reward import RewardTrainer
    from burnish.trainers.rloo import RLOOTrainer
    from burnish.trainers.sae import SAETrainer
    from burnish.trainers.sft import SFTTrainer
    from burnish.trainers.sync import SyncRefModelCallback
    from burnish.training.bema import BEMACallback
    from burnish.training.progress import RichProgressCallback

__version__ = "0.1.0"

# A name is imported when it is first used, since torch takes seconds that `burnish --help` must not spend.
_NAMES_BY_MODULE = {
    "chat_template_utils": "add_response_schema clone_chat_template supports_tool_calling",
    "config": "SAEConfig",
    "config.script": "DatasetMixtureConfig ModelConfig ScriptArguments",
    "data_utils": """
        apply_chat_template extract_prompt is_conversational is_conversational_from_value maybe_apply_chat_template
        maybe_convert_to_chatml maybe_extract_prompt maybe_unpair_preference_dataset pack_dataset
        prepare_multimodal_messages unpair_preference_dataset
    """,
    "models.reference": "create_reference_model",
    "rollout.judge": "JudgeReward",
    "sae.intervening": "intervene",
    "sae.interventions": "Ablate Steer Watch",
    "sae.model": "SAE",
    "scripts.model": "get_peft_config get_quantization_config",
    "scripts.utils": "TrlParser get_dataset init_zero_verbose",
    "tools.chat.run": "chat",
    "tools.diff.run": "diff",
    "tools.evaluation.run": "evaluate",
    "tools.gguf.run": "export",
    "tools.latents": "find_latents",
    "tools.merge": "merge",
    "tools.report": "report",
    "trainers.completions": "LogCompletionsCallback",
    "trainers.sae": "SAETrainer",
    "trainers.sync": "SyncRefModelCallback",
    "training.bema": "BEMACallback",
    "training.progress": "RichProgressCallback",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_MODULES |= {f"{spec.name}Config": "config" for spec in _METHODS.values()}
_MODULES |= {f"{spec.name}Trainer": f"trainers.{spec.module}" for spec in _METHODS.values()}
__all__ = sorted({"BurnishError", *_MODULES})  # noqa: PLE0605


def __getattr__(name: str) -> Any:
    if name in _LEFT_OUT:  # An import statement would hide the message of the error.
        _logger.warning(f"burnish does not have TRL's {name}. {_LEFT_OUT[name]}")
    if name not in _MODULES:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    _require_torch()
    module = f"burnish.{_MODULES[name]}"
    with nullcontext() if module in sys.modules else _pause_gc():
        return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return list(__all__)
