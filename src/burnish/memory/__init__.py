"""Trading time for memory in any PyTorch training loop, without changing the gradient."""

from burnish.memory.offload import OffloadActivations, get_act_offloading_ctx_manager
from burnish.memory.recompute import checkpoint, checkpointing

__all__ = ["OffloadActivations", "checkpoint", "checkpointing", "get_act_offloading_ctx_manager"]
