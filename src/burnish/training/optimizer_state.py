"""An optimizer's state in the form that a checkpoint fills in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers.optimization import Adafactor

from burnish.config.training import TrainingConfig
from burnish.utils import InputError
from burnish.utils.hardware import dtype_name

_SCALARS = (bool, int, float, str, type(None))


def has_default_state(args: TrainingConfig) -> bool:
    """Return whether `allocate_default_state` knows the state of `args.optim`. Any other is saved like a user's."""
    return args.optimizer_kind in ("32-bit", "8-bit", "adafactor", "sgd") and not args.optim_args


def allocate_default_state(optimizer: Optimizer, updates: int) -> None:
    """Create a default optimizer's moments where they are missing, and set the step of its bias correction."""
    if isinstance(optimizer, torch.optim.SGD):
        return
    for group_index, group in enumerate(optimizer.param_groups):
        for index, master in enumerate(group["params"]):
            state = optimizer.state[master]
            if not state and hasattr(optimizer, "init_state"):  # This is bitsandbytes.
                optimizer.init_state(group, master, group_index, index)
            elif not state:
                state.update({key: _zeros(master, shape) for key, shape in _moment_shapes(optimizer, master).items()})
            is_adamw = isinstance(optimizer, torch.optim.AdamW)
            state["step"] = torch.tensor(float(updates), device=_step_device(group, master)) if is_adamw else updates


def describe_state(optimizer: Optimizer, masters: Mapping[str, Tensor]) -> dict[str, dict[str, object]]:
    """Return a custom optimizer's state as JSON, by parameter name. A tensor gives its dtype and shape."""

    def describe(key: str, value: object, master: Tensor) -> object:
        if isinstance(value, Tensor):  # A shape of None is the master's, however that is sharded.
            return {"dtype": dtype_name(value.dtype), "shape": None if value.shape == master.shape else [*value.shape]}
        if not isinstance(value, _SCALARS):
            problem = f"{type(optimizer).__name__} keeps a {type(value).__name__} as {key!r}"
            raise InputError(f"A checkpoint holds tensors and numbers, but {problem}. Set save_only_model.")
        return value

    states = ((name, master, optimizer.state.get(master, {})) for name, master in masters.items())
    return {name: {key: describe(key, state[key], master) for key in state} for name, master, state in states}


def allocate_state(optimizer: Optimizer, masters: Mapping[str, Tensor], described: Mapping[str, Any]) -> None:
    """Replace a custom optimizer's state by that of `describe_state`, with zeros for its tensors."""
    groups = {id(master): group for group in optimizer.param_groups for master in group["params"]}
    optimizer.state.clear()
    for name, master in masters.items():
        for key, value in described.get(name, {}).items() if id(master) in groups else ():
            if isinstance(value, dict):
                shape = master.shape if value["shape"] is None else value["shape"]
                device = _step_device(groups[id(master)], master) if key == "step" else master.device
                value = _zeros(master, shape, getattr(torch, value["dtype"])).to(device)
            optimizer.state[master][key] = value


def group_values(optimizer: Optimizer) -> list[dict[str, object]]:
    """Return the numbers in the parameter groups, where some optimizers keep state. The scheduler owns the rate."""
    groups = (group.items() for group in optimizer.param_groups)
    return [{key: value for key, value in group if isinstance(value, _SCALARS) and key != "lr"} for group in groups]


def _moment_shapes(optimizer: Optimizer, master: Tensor) -> dict[str, torch.Size]:
    shape = master.shape
    if not isinstance(optimizer, Adafactor):
        return {"exp_avg": shape, "exp_avg_sq": shape}
    if master.ndim < 2:
        return {"exp_avg_sq": shape}
    return {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}


def _zeros(master: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A fused optimizer needs moments with the strides of their master."""
    is_alike = tuple(shape) == master.shape
    return torch.zeros_like(master, dtype=dtype) if is_alike else master.new_zeros(shape, dtype=dtype)


def _step_device(group: dict[str, Any], master: Tensor) -> torch.device:
    return master.device if group.get("fused") or group.get("capturable") else torch.device("cpu")
