"""How many tokens a forward pass may take. It depends on sizes alone, so that runs are repeatable."""

import math

import torch

from burnish.config.training import LanguageModelConfig
from burnish.core.hardware import total_memory
from burnish.lm.cutting import TokenBudget
from burnish.lm.trunk import Trunk

_CPU_TOKENS = 768
_ACCELERATOR_TOKENS = 16_384
_USABLE_MEMORY = 0.7


def plan_tokens(trunk: Trunk, dtype: torch.dtype, args: LanguageModelConfig) -> tuple[TokenBudget, float]:
    """The budget of a micro-batch, and the tokens beyond which layers are recomputed."""
    # A trained weight has a master, a gradient and two moments in fp32.
    held = sum(each.numel() * (dtype.itemsize + 16 * each.requires_grad) for each in trunk.model.parameters())
    free = _USABLE_MEMORY * total_memory(trunk.device) - held
    fitting = max(int(free / _activation_bytes(trunk, dtype)), 256)
    kept = {None: fitting, True: 0, False: math.inf}[args.checkpoints_activations]
    cached = int(free / _cache_bytes(trunk, dtype) / 2)  # the other half is for the prefill
    if args.micro_batch_tokens is not None:
        return TokenBudget(args.micro_batch_tokens, args.micro_batch_tokens, cached), kept
    preferred = _CPU_TOKENS if trunk.device.type == "cpu" else _ACCELERATOR_TOKENS
    return TokenBudget(min(preferred, fitting), min(4 * preferred, fitting), cached), kept


def _cache_bytes(trunk: Trunk, dtype: torch.dtype) -> int:
    """The keys and values of one token."""
    config = trunk.config
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (
        2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * width * dtype.itemsize
    )


def _activation_bytes(trunk: Trunk, dtype: torch.dtype) -> int:
    """What the backward pass keeps for one token."""
    config = trunk.config
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    return config.num_hidden_layers * (16 * config.hidden_size + 5 * inner) * dtype.itemsize
