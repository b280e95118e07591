"""What the methods that train a transformers model share."""

from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from burnish.data.preprocessor import Preprocessor
from burnish.data.sequence import TokenSequence
from burnish.kernels.lm_head import TokenScores
from burnish.models.adapters import adapter_settings
from burnish.models.batch import TokenBatch, TokenBudget
from burnish.models.causal_lm import CausalLM, ModelWrapper
from burnish.models.moe import LoadBalancingLoss
from burnish.models.planner import MemoryPlan, MemoryPlanner, Workload
from burnish.models.policy import Policy
from burnish.utils.logging import get_logger
from burnish.utils.terms import BatchSchedule, Method, Row, Step, Term

logger = get_logger(__name__)
Model = TypeVar("Model", bound=ModelWrapper)
_LAYOUT = ("micro-batch tokens", "token limit", "cached tokens")


class ModelMethod(Method[Row, TokenBatch], Generic[Row, Model]):
    preprocessor: ClassVar[type[Preprocessor[Any]]]
    task = "CAUSAL_LM"  # peft's name for the kind of model

    def __init__(self, policy: Policy, model: Model) -> None:
        args = policy.args
        self.policy, self.model, self.module, self.dtype = policy, model, policy.model, policy.dtype
        self.gradient_buffers = model.gradient_buffers
        self.batch_schedule = BatchSchedule(args.examples_per_step, drop_last=args.dataloader_drop_last)
        self.load_balancing = LoadBalancingLoss.of(model.runner, args.router_aux_loss_coef)

    def step(
        self, batches: list[TokenBatch], counts: dict[str, float], metrics: dict[str, float] | None = None
    ) -> Step[TokenBatch]:
        """A step to be taken at once, with the weights as they are now."""
        if self.load_balancing is not None:
            counts = counts | self.load_balancing.count_routing(batches)
        return Step(batches, counts, metrics or {}, sum(each.is_dummy for each in batches))

    def column(self, parts: Sequence[np.ndarray]) -> Tensor:
        """Values for a batch's `columns`, end to end."""
        return torch.from_numpy(np.concatenate(parts).astype(np.float32)).to(self.policy.device)

    def forward(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Term]]:
        """What the model reads from a batch, and the terms that it adds to any loss."""
        if self.load_balancing is None:
            return self.model.read(batch)[0], {}
        output, router_logits = self.model.read(batch, self.load_balancing.hook_point)
        return output, {"aux_loss": self.load_balancing.term(batch, router_logits)}

    def after_update(self) -> None:
        if self.model.runner.vision is not None:
            self.model.runner.vision.clear_cache()

    def export(self, folder: Path, exact: bool = False) -> None:
        self.policy.exporter.export(folder, exact)

    def identity(self) -> dict[str, str]:
        return {"frozen weights": self.policy.frozen_fingerprint} | adapter_settings(self.module)

    def load(self, largest: int) -> Workload:
        """From the tokens of the largest row."""
        return Workload(largest, largest * self.batch_schedule.examples)

    def other_weights(self) -> list[Tensor]:
        """Of the models that are held beside the trained one."""
        return []

    def plan(self, largest: int) -> None:
        policy = self.policy
        self._planner = MemoryPlanner(
            self.model, policy.device, policy.dtype, policy.args, self.load(largest), self.other_weights()
        )
        self._apply(self._planner.plan())
        logger.info(str(self.memory_plan))

    def _apply(self, plan: MemoryPlan) -> None:
        self.memory_plan = self.planner = plan  # cli/plan.py reads `planner.breakdown`
        self.model.apply_memory_plan(plan)

    def reduce_memory(self) -> bool:
        if (plan := self._planner.reduce(self.memory_plan)) is not None:
            self._apply(plan)
            logger.info(str(plan))
        return plan is not None

    def layout(self) -> dict[str, int]:
        return dict(zip(_LAYOUT, astuple(self.model.budget), strict=True))

    def keep_layout(self, saved: dict[str, Any]) -> None:
        budget = TokenBudget(*(saved.get(name, now) for name, now in self.layout().items()))
        self._apply(self._planner.with_budget(self.memory_plan, budget))


class PolicyMethod(ModelMethod[Row, CausalLM]):
    def __init__(self, policy: Policy) -> None:
        super().__init__(
            policy, CausalLM(policy.model, policy.dtype, policy.args, policy.sharded, policy.image_tokenizer)
        )

    def score(self, batch: TokenBatch, **head_options: Any) -> tuple[TokenScores, dict[str, Term]]:
        hidden, terms = self.forward(batch)
        return self.model.score_hidden(batch, hidden, **head_options), terms

    @torch.no_grad()
    def logprobs_now(self, batch: TokenBatch, **head_options: Any) -> Tensor:
        return self.model.score(batch, **head_options).logprobs


def token_counts(sequences: Sequence[TokenSequence]) -> dict[str, float]:
    return {"tokens": sum(map(len, sequences)), "trained_tokens": sum(each.num_loss_tokens for each in sequences)}
