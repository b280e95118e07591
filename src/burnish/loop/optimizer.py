"""One optimizer step: gradients, loss scale, clipping, learning rate and AdamW."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.optimization import get_scheduler

from burnish.config.training import LoopConfig
from burnish.core.console import say
from burnish.core.errors import InputError, RunError, first_line
from burnish.core.method import Method, Step
from burnish.core.seeds import derive_seed
from burnish.loop.rules import make_rule, moments, set_updates
from burnish.loop.tally import Tally, objective
from burnish.loop.weights import Weights
from burnish.parallel.parts import Part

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
    def __init__(self, method: Method[Any, Any], weights: Weights, args: LoopConfig, total_steps: int) -> None:
        self._method, self._weights, self._args = method, weights, args
        self._factor = schedule(args, total_steps)
        self.counters, self.started_updates = Counters(), 0
        self.rule = make_rule(list(weights.masters.values()), args)
        self.restore(self.counters)

    def tensors(self) -> dict[str, Part]:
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
        self._weights.publish()
        self._method.after_update()

    def _skip(self, index: int, culprit: str) -> None:
        self.counters.skipped_in_a_row += 1
        if self.counters.skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW:
            raise RunError(
                f"The {culprit} was not finite in {_MOST_SKIPPED_IN_A_ROW} steps in a row, up to step {index + 1}. "
                "None of them was applied. Try a lower learning_rate or bf16=False, and check the model's weights."
            )
        say(f"Step {index + 1} is skipped: its {culprit} is not finite.")


def accumulate(
    method: Method[Any, Any], weights: Weights, step: Step[Any], seed: Callable[[int], int], scale: float = 1.0
) -> Tally:
    """Leave the gradient of the step's loss, times `scale`, on the masters. `seed` gives a micro-batch's dropout."""
    tally, mesh = Tally(), weights.mesh
    tally.add_step(step)
    with weights.collecting():
        for number, batch in enumerate(step.batches):
            torch.manual_seed(seed(number * mesh.peers.size + mesh.peers.rank))
            counts = number < len(step.batches) - step.fillers
            terms = method.loss(batch)
            loss = objective(terms, step.counts)
            if loss is not None and loss.requires_grad:
                # Ranks that split a row each compute its whole loss.
                (loss * (scale * counts / mesh.context.size)).backward()
                weights.after_backward()
            tally.add_terms(terms if counts else {})
            del terms, loss  # logged terms hold parts of the graph that backward did not free
    return tally.over_ranks(mesh)


def schedule(args: LoopConfig, total_steps: int) -> Callable[[int], float]:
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
