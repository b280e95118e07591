"""The balancing loss of a mixture of experts, defined over a whole optimizer step."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from burnish.core.errors import InputError
from burnish.core.method import Term
from burnish.lm.batch import TokenBatch
from burnish.lm.taps import Tap
from burnish.lm.trunk import Trunk

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


class Balancing:
    """experts x the sum over experts of (share of choices x mean probability), pooled over layers."""

    def __init__(self, trunk: Trunk, weight: float) -> None:
        self._trunk, self._weight = trunk, weight
        self._experts = next(filter(None, (getattr(trunk.config, name, None) for name in _EXPERT_COUNTS)))
        self.tap = Tap(
            trunk.network.base_model,
            "output",
            lambda output: torch.cat(output.router_logits, dim=-1),
            switch="output_router_logits",
        )

    @classmethod
    def of(cls, trunk: Trunk, weight: float | None) -> Self | None:
        """None for a model without such a loss. Without a weight, the model's own applies."""
        config = trunk.config
        if not hasattr(config, "output_router_logits") or not any(
            getattr(config, name, None) for name in _EXPERT_COUNTS
        ):
            if weight:
                raise InputError("router_aux_loss_coef is set, but the model has no balancing loss.")
            return None
        weight = getattr(config, "router_aux_loss_coef", 0) if weight is None else weight
        return cls(trunk, weight) if weight else None

    def survey(self, batches: Sequence[TokenBatch]) -> dict[str, float]:
        """Find the step's shares, if one micro-batch cannot: they have no gradient. Return the term's count."""
        ranks, device = self._trunk.spread.mesh.data, self._trunk.device
        if len(batches) > 1 or ranks.size > 1:
            counts = torch.zeros(self._experts, dtype=torch.long, device=device)
            with torch.no_grad():
                for batch in batches:
                    choices = self._choices(self._probabilities(batch, *self._trunk.read(batch, [self.tap])))
                    counts += choices * (not batch.is_filler)
            ranks.add_up([counts])
            for batch in batches:
                batch.columns["expert_choices"] = counts
        tokens = sum(segment.reach for batch in batches if not batch.is_filler for segment in batch.segments)
        return {"routed_tokens": sum(ranks.objects(tokens))}

    def term(self, batch: TokenBatch, router_logits: Tensor) -> Term:
        probabilities = self._probabilities(batch, router_logits)
        counts = batch.columns.get("expert_choices")
        counts = self._choices(probabilities) if counts is None else counts
        shares = counts / counts.sum() * self._trunk.config.num_experts_per_tok
        total = self._experts * (probabilities.mean(1).sum(0) * shares).sum()
        return Term(total, per="routed_tokens", weight=self._weight)

    def _probabilities(self, batch: TokenBatch, router_logits: Tensor) -> Tensor:
        """[tokens, layers, experts]"""
        return batch.unshared(router_logits).float().unflatten(1, (-1, self._experts)).softmax(-1)

    def _choices(self, probabilities: Tensor) -> Tensor:
        chosen = probabilities.detach().topk(self._trunk.config.num_experts_per_tok).indices
        return torch.bincount(chosen.flatten(), minlength=self._experts)
