"""`MemoryPlanner` chooses the micro-batches of a run on a transformers model, and a `MemoryPlan` that fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from burnish.config.language_model import LanguageModelConfig
from burnish.distributed import world_group
from burnish.memory.plan import ActivationPlan, gigabytes
from burnish.models.batch import TokenBudget
from burnish.models.estimate import MemoryEstimator, Workload
from burnish.models.sizes import LayerWidths, hidden_size
from burnish.utils import InputError, logger, process_info
from burnish.utils.hardware import default_memory_budget, shares_host_memory, total_memory

if TYPE_CHECKING:
    from burnish.models.causal_lm import ModelWrapper

_CPU_TOKENS, _ACCELERATOR_TOKENS = 768, 16_384  # the preferred sizes of a micro-batch
_LARGE_MODEL = 10**9  # With this many weights for each token, half as many tokens keep an accelerator busy.
# Below these sizes, a micro-batch's kernel launches, or its transfers of weights and gradients, cost more time than
# recomputation, which adds a third to a half.
_MIN_TOKENS, _MIN_TOKENS_WITH_TRANSFERS = 2048, 8192


@dataclass(frozen=True)
class MemoryPlan:
    """How a run splits its steps, what it recomputes and what it offloads."""

    token_budget: TokenBudget
    activations: ActivationPlan
    offloads_optimizer: bool
    offload_dir: str

    @property
    def breakdown(self) -> dict[str, int]:
        """Return the estimated bytes at the peak, by use."""
        return self.activations.breakdown(self.token_budget.limit)

    @property
    def largest_pass(self) -> int:
        """Return the tokens of the longest row, or of a micro-batch if that has to recompute more."""
        needs, policy = self.activations.needs, self.activations.activation_policy
        tokens = max(min(self.token_budget.limit, needs.typical_tokens), needs.row_tokens)
        return needs.row_tokens if policy(tokens) == policy(needs.row_tokens) else tokens

    def __str__(self) -> str:
        needs, tokens = self.activations.needs, self.largest_pass
        largest = "the longest row" if tokens == needs.row_tokens else "the largest"
        batches = f"micro-batches of about {self.token_budget.preferred:,} tokens; for {largest}"
        cached = min(needs.max_cache_tokens, self.token_budget.cached)
        sampler = f"; the sampler holds {cached:,} tokens at once" if cached else ""
        host = "; the optimizer is in host memory" if self.offloads_optimizer else ""
        return (
            f"Memory: about {gigabytes(sum(self.breakdown.values()))} of {gigabytes(self.activations.budget)}, in "
            f"{'padded micro-batches; for the most tokens' if needs.is_padded else batches} ({tokens:,}), "
            f"{self.activations.activation_policy(tokens).describe(needs.layers)}{sampler}{host}."
        )


@dataclass(frozen=True)
class MemoryPlanner:
    """Makes plans for a model. `ModelWrapper.apply_memory_plan` puts one into effect."""

    model: "ModelWrapper"
    device: torch.device
    dtype: torch.dtype
    args: LanguageModelConfig
    workload: Workload
    other_weights: Sequence[Tensor] = ()  # of references, teachers and reward models

    def plan(self, offloads_optimizer: bool | None = None) -> MemoryPlan:
        """Return the fastest plan that fits the budget, or raise an `InputError`. All ranks must call this together."""
        args, layers = self.args, self.model.runner.layers
        budget = default_memory_budget(self.device) if args.memory_budget is None else int(args.memory_budget)
        estimator = MemoryEstimator(self.model, self.device, self.dtype, args, self.workload, self.other_weights)
        # Every rank must split a step alike, so all plan with the main process's needs and the smallest budget.
        needs = world_group().all_gather_object(
            estimator.needs(self._largest_tokens if self.workload.prefers_one_batch else self._preferred_tokens)
        )[0]
        budget = min(world_group().all_gather_object(budget))
        if args.checkpoints_activations and not layers:
            raise InputError("activation_checkpointing recomputes decoder layers, but the model's cannot be found.")
        runner = self.model.runner
        is_padded = self.workload.padded_tokens or not runner.can_pack
        has_cache = is_padded and runner.virtual_tokens and runner.virtual_tokens.are_cached
        if args.checkpoints_activations and has_cache:
            raise InputError("Prefix tuning recomputes layers only on packed rows. Set gradient_checkpointing=False.")
        recomputes = args.checkpoints_activations if layers and not has_cache else False
        activations = ActivationPlan(needs, budget, recomputes, args.activation_offloading)
        has_own_memory = not shares_host_memory(self.device)
        if offloads_optimizer is None:
            is_wanted = not activations.fits if args.optimizer_offloading is None else args.optimizer_offloading
            offloads_optimizer = is_wanted and has_own_memory
            if args.optimizer_offloading and not has_own_memory and self.device.type != "cpu":
                logger.warning("optimizer_offloading is off, because this device and the host share their memory.")
        if offloads_optimizer:
            activations = replace(activations, needs=replace(needs, fixed=needs.fixed | {"optimizer": 0}))
        if self.device.type != "cpu":
            has_transfers = offloads_optimizer or self.model.mesh.shards.size > 1
            floor = _MIN_TOKENS_WITH_TRANSFERS if has_transfers else _MIN_TOKENS
            activations = replace(activations, min_tokens=floor * self.model.mesh.context.size)
        activations.check()
        if has_own_memory:
            self._check_host_memory(activations, needs.fixed["optimizer"] if offloads_optimizer else 0)
        return self._complete(activations, offloads_optimizer)

    def reduce(self, plan: MemoryPlan) -> MemoryPlan | None:
        """Return a smaller plan to try after `plan` ran out of memory, or None if there is none."""
        before = sum(plan.breakdown.values())
        fixed = sum(plan.activations.needs.fixed.values())
        budget = fixed + int(0.6 * (before - fixed))
        smaller = self._complete(replace(plan.activations, budget=budget), plan.offloads_optimizer)
        return smaller if sum(smaller.breakdown.values()) < before else None

    def with_budget(self, plan: MemoryPlan, saved: TokenBudget) -> MemoryPlan:
        """Return the plan with a checkpoint's token budget, if that fits and `micro_batch_tokens` is not set."""
        if self.args.micro_batch_tokens is not None or saved.limit > plan.activations.max_tokens:
            return plan
        return replace(plan, token_budget=replace(saved, cached=min(saved.cached, plan.activations.cache_tokens)))

    @property
    def _preferred_tokens(self) -> int:
        runner, mesh = self.model.runner, self.model.mesh
        if self.args.micro_batch_tokens:
            return self.args.micro_batch_tokens
        if self.device.type == "cpu":
            return _CPU_TOKENS * mesh.context.size
        layers = LayerWidths.of(runner.config, runner.layers)
        used = hidden_size(runner.config) * sum(2 * queries + 2 * keys + 3 * inner for queries, keys, inner in layers)
        # Shards are gathered for each micro-batch, and an expert sees only a part of its tokens.
        has_experts = sum(weight.numel() for layer in runner.layers for weight in layer.parameters()) > 2 * used
        is_busy = used >= _LARGE_MODEL and not has_experts and not runner.sharded.is_sharded
        return _ACCELERATOR_TOKENS // (2 if is_busy else 1) * mesh.context.size

    @property
    def _largest_tokens(self) -> int:
        return self.args.micro_batch_tokens or 4 * self._preferred_tokens

    def _complete(self, activations: ActivationPlan, offloads_optimizer: bool) -> MemoryPlan:
        limit = min(self._largest_tokens, activations.max_tokens)
        cached = min(activations.cache_tokens, max(activations.needs.max_cache_tokens, 1))
        preferred = limit if self.workload.prefers_one_batch else min(self._preferred_tokens, limit)
        budget = TokenBudget(preferred, limit, cached)
        # Activations are offloaded to `output_dir`, because a temporary folder is often in memory.
        return MemoryPlan(budget, activations, offloads_optimizer, self.args.output_dir)

    def _check_host_memory(self, plan: ActivationPlan, optimizer_bytes: int) -> None:
        tokens = max(min(self._preferred_tokens, plan.max_tokens, plan.needs.typical_tokens), plan.needs.row_tokens)
        policy = plan.activation_policy(tokens)
        moved = tokens * plan.needs.kept_bytes(policy) if policy.offloads else 0
        needed = (optimizer_bytes + moved) * process_info().local_size
        if needed > (total := total_memory(torch.device("cpu"))):
            problem = f"Offloading needs {gigabytes(needed)} of host memory, but there are {gigabytes(total)}."
            if optimizer_bytes > moved:
                raise InputError(f"{problem} Use fsdp over several devices, or train a LoRA adapter.")
            raise InputError(f"{problem} Lower micro_batch_tokens.")
