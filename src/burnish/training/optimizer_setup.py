"""Building the optimizer and the schedule that the settings name, and checking a user's own."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn, optim
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers.optimization import Adafactor, get_scheduler

from burnish.config.training import TrainingConfig
from burnish.training.master_weights import MasterWeights
from burnish.training.muon import MuonWithAdamW
from burnish.utils import InputError, first_line, logger, require_package
from burnish.utils.modules import trainable_parameters

# These update every value by itself, so a shard gets the update that it would get as part of the whole.
_ELEMENTWISE = [getattr(optim, name) for name in ("SGD", "Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "Adagrad")]
_FUSED_DEVICES = ("cpu", "cuda", "xpu", "mps")
_TORCH_OPTIMIZERS = {"sgd": "SGD", "rmsprop": "RMSprop", "adagrad": "Adagrad"}


def parameter_groups(model: nn.Module, decayed: Collection[str], weight_decay: float) -> list[dict[str, Any]]:
    """Group the trainable parameters by whether their names are among the `decayed`."""
    trained = trainable_parameters(model)
    groups = [
        {"params": [weight for name, weight in trained.items() if name in decayed], "weight_decay": weight_decay},
        {"params": [weight for name, weight in trained.items() if name not in decayed], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def default_optimizer(
    groups: list[dict[str, Any]], model: nn.Module, args: TrainingConfig, device: torch.device
) -> Optimizer:
    """Build the optimizer that `args.optim` names, for master weights on `device`."""
    lr = args.peak_learning_rate
    if args.optim in _TORCH_OPTIMIZERS:
        return getattr(torch.optim, _TORCH_OPTIMIZERS[args.optim])(groups, lr=lr, **args.optimizer_options)
    if args.optim == "muon":
        return MuonWithAdamW(groups, model, args)
    if args.optim == "adafactor":
        return Adafactor(groups, lr=lr, scale_parameter=False, relative_step=False)
    betas = (args.adam_beta1, args.adam_beta2)
    if args.optimizer_kind == "8-bit":
        bitsandbytes = require_package("bitsandbytes", f"optim={args.optim!r}")
        return bitsandbytes.optim.AdamW8bit(groups, lr=lr, betas=betas, eps=args.adam_epsilon)
    return torch.optim.AdamW(groups, lr=lr, betas=betas, eps=args.adam_epsilon, fused=device.type in _FUSED_DEVICES)


def default_scheduler(optimizer: Optimizer, args: TrainingConfig, total_steps: int) -> LambdaLR:
    """Build the schedule that `args.lr_scheduler_type` names. It follows a callback that changes the learning rate."""
    kind, peak = args.lr_scheduler_type, args.peak_learning_rate
    warmup = args.get_warmup_steps(total_steps)
    if warmup and kind == "constant":
        logger.warning("As in TRL, the constant schedule ignores warmup_steps. For a warmup, use constant_with_warmup.")
    if args.lr_scheduler_kwargs and kind in ("constant", "constant_with_warmup"):
        raise InputError(f"The {kind} schedule takes no lr_scheduler_kwargs.")
    # Some schedules divide by the optimizer's rate, which may be 0.
    placeholder = torch.optim.SGD([torch.zeros(1)], lr=optimizer.defaults.get("lr") or 1.0)
    try:
        factor = get_scheduler(kind, placeholder, warmup, total_steps, args.schedule_kwargs).lr_lambdas[0]
    except (TypeError, ValueError) as error:
        raise InputError(f"lr_scheduler_kwargs do not fit {kind}: {first_line(error)}") from None
    return LambdaLR(optimizer, lambda step: factor(step) * (args.peak_learning_rate / peak if peak else 1.0))


def check_custom_optimizer(optimizer: object, scheduler: object, weights: MasterWeights) -> None:
    """Refuse a user's optimizer or scheduler that would not do here what it does in transformers."""
    if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler | None):
        raise InputError(f"Use an LRScheduler that follows the step, not a {type(scheduler).__name__}.")
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"The optimizer must be a torch.optim.Optimizer, not a {name}.")
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise InputError("The scheduler belongs to another optimizer. Pass both as optimizers=(optimizer, scheduler).")
    if hasattr(optimizer, "eval"):
        raise InputError(f"{name} swaps the weights for evaluation, which burnish does not support.")
    if weights.mesh.devices is not None and type(optimizer) not in _ELEMENTWISE:
        raise InputError(f"{name} may need whole weights, so it cannot run on shards. Leave out fsdp and tp_size.")
    trained = set(map(id, weights.parameters.values()))
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad}
    if not held or held - trained:
        raise InputError(
            f"{name} must hold trainable parameters of the trainer's model, and no others. If the trainer loads, "
            "adapts or shards the model, build it in create_optimizer. Register any extra module on the model."
        )
