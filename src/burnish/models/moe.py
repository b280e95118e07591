"""The balancing loss of a mixture of experts, defined over a whole optimizer step."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from burnish.models.batch import TokenBatch
from burnish.models.hooks import HookPoint
from burnish.models.runner import ModelRunner
from burnish.utils.errors import InputError
from burnish.utils.terms import Term

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


class LoadBalancingLoss:
    """experts x the sum over experts of (share of choices x mean probability), pooled over layers."""

    def __init__(self, runner: ModelRunner, weight: float) -> None:
        self._runner, self._weight = runner, weight
        self._experts = next(filter(None, (getattr(runner.config, name, None) for name in _EXPERT_COUNTS)))
        self.hook_point = HookPoint(
            runner.base_model.base_model,
            "output",
            lambda output: torch.cat(output.router_logits, dim=-1),
            switch="output_router_logits",
        )

    @classmethod
    def of(cls, runner: ModelRunner, weight: float | None) -> Self | None:
        """None for a model without such a loss. Without a weight, the model's own applies."""
        config = runner.config
        if not hasattr(config, "output_router_logits") or not any(
            getattr(config, name, None) for name in _EXPERT_COUNTS
        ):
            if weight:
                raise InputError("router_aux_loss_coef is set, but the model has no balancing loss.")
            return None
        weight = getattr(config, "router_aux_loss_coef", 0) if weight is None else weight
        return cls(runner, weight) if weight else None

    def count_routing(self, batches: Sequence[TokenBatch]) -> dict[str, float]:
        """Find the step's shares, if one micro-batch cannot: they have no gradient. Return the term's count."""
        ranks, device = self._runner.sharded.mesh.data, self._runner.device
        if len(batches) > 1 or ranks.size > 1:
            counts = torch.zeros(self._experts, dtype=torch.long, device=device)
            with torch.no_grad():
                for batch in batches:
                    choices = self._choices(self._probabilities(batch, *self._runner.read(batch, [self.hook_point])))
                    counts += choices * (not batch.is_dummy)
            ranks.all_reduce([counts])
            for batch in batches:
                batch.extras["expert_choices"] = counts
        tokens = sum(segment.reach for batch in batches if not batch.is_dummy for segment in batch.segments)
        return {"routed_tokens": sum(ranks.all_gather_object(tokens))}

    def term(self, batch: TokenBatch, router_logits: Tensor) -> Term:
        probabilities = self._probabilities(batch, router_logits)
        counts = batch.extras.get("expert_choices")
        counts = self._choices(probabilities) if counts is None else counts
        shares = counts / counts.sum() * self._runner.config.num_experts_per_tok
        total = self._experts * (probabilities.mean(1).sum(0) * shares).sum()
        return Term(total, per="routed_tokens", weight=self._weight)

    def _probabilities(self, batch: TokenBatch, router_logits: Tensor) -> Tensor:
        """[tokens, layers, experts]"""
        return batch.unshared(router_logits).float().unflatten(1, (-1, self._experts)).softmax(-1)

    def _choices(self, probabilities: Tensor) -> Tensor:
        chosen = probabilities.detach().topk(self._runner.config.num_experts_per_tok).indices
        return torch.bincount(chosen.flatten(), minlength=self._experts)
