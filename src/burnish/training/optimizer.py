"""One optimizer step: gradients, loss scale, clipping, learning rate and AdamW."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.optimization import Adafactor, get_scheduler

from burnish.config.training import TrainingConfig
from burnish.distributed.sharding import TensorShard
from burnish.training.master_weights import MasterWeights
from burnish.training.metrics import MetricAccumulator, objective
from burnish.utils.errors import InputError, RunError, first_line, require_package
from burnish.utils.logging import get_logger
from burnish.utils.seeds import derive_seed
from burnish.utils.terms import Method, Step

logger = get_logger(__name__)
_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000
_MOST_SKIPPED_IN_A_ROW = 3


@dataclass
class Counters:
    updates: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float = _FIRST_LOSS_SCALE  # used under fp16 only
    steps_at_scale: int = 0


class Optimizer:
    def __init__(
        self, method: Method[Any, Any], weights: MasterWeights, args: TrainingConfig, total_steps: int
    ) -> None:
        self._method, self._weights, self._args = method, weights, args
        self._factor = schedule(args, total_steps)
        self.counters, self.started_updates = Counters(), 0
        self.rule = make_rule(list(weights.masters.values()), args)
        self.restore(self.counters)

    def tensors(self) -> dict[str, TensorShard]:
        by_weight = ((name, moments(self.rule, each)) for name, each in self._weights.masters.items())
        return {
            f"{kind}/{name}": self._weights.part(name, each) for name, own in by_weight for kind, each in own.items()
        }

    def restore(self, counters: Counters) -> None:
        self.counters = counters
        set_updates(self.rule, counters.updates)

    def learning_rate(self, index: int) -> float:
        return self._args.peak_learning_rate * self._factor(index)

    def take(self, step: Step[Any], index: int) -> dict[str, float] | None:
        """Take the step and return its metrics, or skip it and return None if it is not finite."""
        counters, is_scaled = self.counters, self._method.dtype == torch.float16
        seed = partial(derive_seed, self._args.seed, "dropout", index)
        while True:
            scale = counters.loss_scale if is_scaled else 1.0
            metrics = self._method.summarise(accumulate(self._method, self._weights, step, seed, scale).means())
            norm = self._weights.norm() / scale
            if math.isfinite(norm) or scale <= 1 or not math.isfinite(metrics["loss"]):
                break
            counters.loss_scale, counters.steps_at_scale = scale / 2, 0  # again, so that no rows are lost
        if not math.isfinite(norm + metrics["loss"]):
            self._skip(index, "gradient" if math.isfinite(metrics["loss"]) else "loss")
            return None
        self._update(index, norm, scale)
        counters.updates, counters.skipped_in_a_row = counters.updates + 1, 0
        counters.steps_at_scale += is_scaled
        if counters.steps_at_scale == _STEPS_TO_DOUBLE_SCALE:
            counters.loss_scale, counters.steps_at_scale = scale * 2, 0
        return metrics | {"grad_norm": norm}

    def _update(self, index: int, norm: float, scale: float) -> None:
        self.started_updates += 1
        limit = self._args.max_grad_norm or math.inf
        factor = min(limit / (norm + 1e-6), 1.0) / scale
        if factor != 1:
            torch._foreach_mul_(self._weights.gradients, factor)
        for group in self.rule.param_groups:
            group["lr"] = self.learning_rate(index)
        self._method.before_update(dict(zip(self._weights.masters, self._weights.gradients, strict=True)))
        self.rule.step()
        self._weights.copy_to_model()
        self._method.after_update()

    def _skip(self, index: int, culprit: str) -> None:
        self.counters.skipped_in_a_row += 1
        if self.counters.skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW:
            raise RunError(
                f"The {culprit} was not finite in {_MOST_SKIPPED_IN_A_ROW} steps in a row, up to step {index + 1}. "
                "None of them was applied. Try a lower learning_rate or bf16=False, and check the model's weights."
            )
        logger.info(f"Step {index + 1} is skipped: its {culprit} is not finite.")


def accumulate(
    method: Method[Any, Any], weights: MasterWeights, step: Step[Any], seed: Callable[[int], int], scale: float = 1.0
) -> MetricAccumulator:
    """Leave the gradient of the step's loss, times `scale`, on the masters. `seed` gives a micro-batch's dropout."""
    tally, mesh = MetricAccumulator(), weights.mesh
    tally.add_step(step)
    with weights.collecting():
        for number, batch in enumerate(step.batches):
            torch.manual_seed(seed(number * mesh.peers.size + mesh.peers.rank))
            counts = number < len(step.batches) - step.dummy_batches
            terms = method.loss(batch)
            loss = objective(terms, step.counts)
            if loss is not None and loss.requires_grad:
                # Ranks that split a row each compute its whole loss.
                (loss * (scale * counts / mesh.context.size)).backward()
                weights.after_backward()
            tally.add_terms(terms if counts else {})
            del terms, loss  # logged terms hold parts of the graph that backward did not free
    return tally.over_ranks(mesh)


def schedule(args: TrainingConfig, total_steps: int) -> Callable[[int], float]:
    """The learning rate's factor as a function of the step, from transformers' schedules."""
    warmup = int(args.warmup_steps) if args.warmup_steps >= 1 else math.ceil(args.warmup_steps * total_steps)
    if warmup and args.lr_scheduler_type == "constant":
        raise InputError("The constant schedule has no warm-up. Use constant_with_warmup, or set warmup_steps=0.")
    if args.lr_scheduler_kwargs and args.lr_scheduler_type in ("constant", "constant_with_warmup"):
        raise InputError(f"The {args.lr_scheduler_type} schedule takes no lr_scheduler_kwargs.")
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=args.peak_learning_rate or 1.0)
    try:
        scheduler = get_scheduler(args.lr_scheduler_type, stand_in, warmup, total_steps, args.lr_scheduler_kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(f"lr_scheduler_kwargs do not fit {args.lr_scheduler_type}: {first_line(error)}") from None
    return scheduler.lr_lambdas[0]


_FUSED_DEVICES = ("cpu", "cuda", "xpu", "mps")


def make_rule(masters: list[Tensor], args: TrainingConfig) -> Any:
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
