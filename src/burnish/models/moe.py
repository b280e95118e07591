"""The load-balancing loss of a mixture of experts, defined over a whole optimizer step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from burnish.kernels.sparse import count_values
from burnish.models.batch import TokenBatch
from burnish.models.config_checks import NO_ROUTER_LOSS
from burnish.models.hooks import HookPoint
from burnish.models.runner import ModelRunner
from burnish.utils import InputError, logger
from burnish.utils.modules import cast_temporarily, eval_mode, has_mixed_dtypes
from burnish.utils.terms import Term

_NUM_EXPERTS_FIELDS = ("num_local_experts", "num_experts", "n_routed_experts")


class LoadBalancingLoss:
    """experts x the sum over experts of (fraction of tokens routed x mean router probability), pooled over layers."""

    def __init__(self, runner: ModelRunner, weight: float, num_experts: int) -> None:
        self._runner, self.weight, self._num_experts = runner, weight, num_experts
        self._uncounted: TokenBatch | None = None
        decoder, switch = runner.base_model.base_model, "output_router_logits"
        self.hook_point = HookPoint(decoder, "output", lambda outputs: torch.cat(outputs.router_logits, -1), switch)

    @classmethod
    def of(cls, runner: ModelRunner, weight: float | None, dtype: torch.dtype) -> Self | None:
        """Return the model's loss, or None if it has none. `weight` defaults to the model's own coefficient."""
        config = runner.config
        num_experts = next(filter(None, (getattr(config, name, None) for name in _NUM_EXPERTS_FIELDS)), 0)
        loss = cls(runner, getattr(config, "router_aux_loss_coef", 0) if weight is None else weight, num_experts)
        has_loss = loss.weight and num_experts and hasattr(config, "output_router_logits")
        widths = loss._router_widths(dtype) if has_loss else set()
        if widths == {num_experts}:
            return loss
        if weight:
            raise InputError(NO_ROUTER_LOSS)
        if widths:
            logger.warning("The model's routers do not give a logit for each expert, so their loss is left out.")
        return None

    def _router_widths(self, dtype: torch.dtype) -> set[int]:
        """Return how many logits the routers give for a token. A config may name experts that no layer has."""
        model = self._runner.model
        if self._runner.device.type == "meta":
            return {self._num_experts}
        point = replace(self.hook_point, pick=lambda out: torch.tensor([x.shape[-1] for x in out.router_logits or ()]))
        to_cast = model.parameters() if has_mixed_dtypes(model) else ()
        with torch.no_grad(), eval_mode(model), cast_temporarily(to_cast, dtype):
            return set(self._runner.idle_pass([point])[0].tolist())

    def count_routing(self, batches: Sequence[TokenBatch], in_order: bool) -> dict[str, float]:
        """Return the count that divides the step's term, and count the routing that the term needs beforehand.

        That takes a pass without gradients. If the micro-batches then run `in_order`, the first needs no such pass:
        it adds its own routing before its backward pass. So a rank's only micro-batch runs once.
        """
        ranks = self._runner.sharded.mesh.data
        tokens = sum(segment.reach for batch in batches if not batch.is_dummy for segment in batch.segments)
        by_rank, sizes = zip(*ranks.all_gather_object((tokens, len(batches))), strict=True)
        if sum(sizes) > 1:
            waits = in_order and all(sizes)  # A rank without a batch could not join the sum later.
            counts = torch.zeros(self._num_experts, dtype=torch.long, device=self._runner.device)
            with torch.no_grad():
                for batch in batches[1:] if waits else batches:
                    (router_logits,) = self._runner.read(batch, [self.hook_point])
                    if not batch.is_dummy:
                        counts += self._count_choices(self._probabilities(batch, router_logits))
            if not waits:
                ranks.all_reduce([counts])
            for batch in batches:
                batch.extras["expert_choices"] = counts
            self._uncounted = batches[0] if waits else None
        return {"routed_tokens": sum(by_rank)}

    def term(self, batch: TokenBatch, router_logits: Tensor) -> Term:
        """Return the micro-batch's part of the loss from `router_logits` [tokens, layers x experts]."""
        probabilities = self._probabilities(batch, router_logits)
        counts = batch.extras.get("expert_choices")
        if counts is None:
            counts = self._count_choices(probabilities)
        elif batch is self._uncounted:
            if not batch.is_dummy:
                counts += self._count_choices(probabilities)
            self._runner.sharded.mesh.data.all_reduce([counts])
            self._uncounted = None
        fractions = counts / counts.sum() * self._runner.config.num_experts_per_tok
        total = self._num_experts * (probabilities.mean(1).sum(0) * fractions).sum()
        return Term(total, per="routed_tokens", weight=self.weight)

    def _probabilities(self, batch: TokenBatch, router_logits: Tensor) -> Tensor:
        """Return [tokens, layers, experts], in which a shared prefix counts once for every sequence."""
        return batch.unshared(router_logits).float().unflatten(1, (-1, self._num_experts)).softmax(-1)

    def _count_choices(self, probabilities: Tensor) -> Tensor:
        chosen = probabilities.detach().topk(self._runner.config.num_experts_per_tok).indices
        return count_values(chosen.flatten(), self._num_experts)
