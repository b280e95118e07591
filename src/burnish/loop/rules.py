"""Update rules whose state exists from the start, so that a checkpoint can fill it in place."""

from typing import Any

import torch
from torch import Tensor
from transformers.optimization import Adafactor

from burnish.config.training import LoopConfig
from burnish.core.errors import require_package

_FUSED_DEVICES = ("cpu", "cuda", "xpu", "mps")


def make_rule(masters: list[Tensor], args: LoopConfig) -> Any:
    groups = [
        {"params": [each for each in masters if each.ndim >= 2], "weight_decay": args.weight_decay},
        {"params": [each for each in masters if each.ndim < 2], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=args.peak_learning_rate)
    if args.optim == "adafactor":
        return _adafactor(groups, args.peak_learning_rate)
    options: dict[str, Any] = {
        "lr": args.peak_learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
    }
    if args.has_8bit_moments:
        rule = require_package("bitsandbytes", f"optim={args.optim!r}").optim.AdamW8bit(groups, **options)
        for number, group in enumerate(rule.param_groups):
            for index, master in enumerate(group["params"]):
                rule.init_state(group, master, number, index)
        return rule
    rule = torch.optim.AdamW(groups, **options, fused=masters[0].device.type in _FUSED_DEVICES)
    for master in masters:
        rule.state[master] = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
    return rule


def _adafactor(groups: list[Any], rate: float) -> Any:
    rule = Adafactor(groups, lr=rate, scale_parameter=False, relative_step=False)
    for master in (each for group in groups for each in group["params"]):
        shapes = {"exp_avg_sq_row": master.shape[:-1], "exp_avg_sq_col": master.shape[:-2] + master.shape[-1:]}
        shapes = shapes if master.ndim >= 2 else {"exp_avg_sq": master.shape}
        rule.state[master] = {name: master.new_zeros(shape) for name, shape in shapes.items()}
    return rule


def set_updates(rule: Any, updates: int) -> None:
    """The count behind the bias correction, in the form that each implementation keeps it."""
    for master, state in rule.state.items():
        if isinstance(rule, torch.optim.AdamW):
            device = master.device if rule.defaults["fused"] else "cpu"
            state["step"] = torch.tensor(float(updates), dtype=torch.float32, device=device)
        else:
            state["step"] = updates


def moments(rule: Any, master: Tensor) -> dict[str, Tensor]:
    """Without the count, and without what is constant or made anew at each step."""
    return {
        name: each for name, each in rule.state.get(master, {}).items() if not name.startswith(("step", "qmap", "RMS"))
    }
