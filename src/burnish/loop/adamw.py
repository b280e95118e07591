"""AdamW whose state exists from the start, so that a checkpoint can fill it in place."""

from typing import Any

import torch
from torch import Tensor

from burnish.config.training import LoopConfig
from burnish.core.errors import require_package

_FUSED_DEVICES = ("cpu", "cuda", "xpu", "mps")


def make_adamw(masters: list[Tensor], args: LoopConfig) -> Any:
    groups = [
        {"params": [each for each in masters if each.ndim >= 2], "weight_decay": args.weight_decay},
        {"params": [each for each in masters if each.ndim < 2], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    options: dict[str, Any] = {
        "lr": args.peak_learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
    }
    if args.has_8bit_moments:
        adamw = require_package("bitsandbytes", f"optim={args.optim!r}").optim.AdamW8bit(groups, **options)
        for number, group in enumerate(adamw.param_groups):
            for index, master in enumerate(group["params"]):
                adamw.init_state(group, master, number, index)
        return adamw
    adamw = torch.optim.AdamW(groups, **options, fused=masters[0].device.type in _FUSED_DEVICES)
    for master in masters:
        adamw.state[master] = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
    return adamw


def set_updates(adamw: Any, updates: int) -> None:
    """The count behind the bias correction, in the form that each implementation keeps it."""
    for master, state in adamw.state.items():
        if isinstance(adamw, torch.optim.AdamW):
            device = master.device if adamw.defaults["fused"] else "cpu"
            state["step"] = torch.tensor(float(updates), dtype=torch.float32, device=device)
        else:
            state["step"] = updates


def moments(adamw: Any, master: Tensor) -> dict[str, Tensor]:
    """Without the count, and without the 8-bit code books, which are constants."""
    return {name: each for name, each in adamw.state[master].items() if not name.startswith(("step", "qmap"))}
