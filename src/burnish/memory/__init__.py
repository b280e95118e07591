"""Activation checkpointing and offloading for any PyTorch training loop. Neither changes the gradient."""

from burnish.utils import require_torch

require_torch()

from burnish.memory.offload import OffloadActivations, get_act_offloading_ctx_manager  # noqa: E402
from burnish.memory.recompute import checkpoint, checkpointing  # noqa: E402

__all__ = ["OffloadActivations", "checkpoint", "checkpointing", "get_act_offloading_ctx_manager"]
