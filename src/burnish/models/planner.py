"""`MemoryPlanner` estimates what a run on a transformers model needs, and returns a `MemoryPlan` that fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from peft import PeftModel
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from burnish.config.training import LanguageModelConfig
from burnish.distributed import to_local, world_group
from burnish.memory.plan import ActivationPlan, MemoryNeeds, gigabytes
from burnish.models.batch import TokenBudget
from burnish.models.loading import is_quantized
from burnish.models.sizes import LayerWidths
from burnish.utils import InputError, process_info
from burnish.utils.hardware import default_memory_budget, total_memory

if TYPE_CHECKING:
    from burnish.models.causal_lm import ModelWrapper


@dataclass(frozen=True)
class Workload:
    """The numbers of tokens that a method and its data put through the model."""

    row_tokens: int  # the longest input that cannot be split, such as a preference pair
    step_tokens: int
    group_tokens: int = 0  # completions that share a prompt, which are split only if they must be
    min_cache_tokens: int = 0  # in the sampler's KV cache, for one prompt
    max_cache_tokens: int = 0  # likewise, for all prompts of a round
    padded_tokens: int = 0  # if set, micro-batches have this size, cannot be split, and form full logits


@dataclass(frozen=True)
class MemoryPlan:
    """How a run splits its steps, what it recomputes and what it offloads."""

    token_budget: TokenBudget
    activations: ActivationPlan
    offloads_optimizer: bool
    offload_dir: str
    spare_bytes: int  # what the sampler may use beside its cache, since no activations exist while it runs

    @property
    def breakdown(self) -> dict[str, int]:
        """Return the estimated bytes at the peak, by use."""
        return self.activations.breakdown(self.token_budget.limit)

    def __str__(self) -> str:
        needs = self.activations.needs
        batches = f"micro-batches of about {self.token_budget.preferred:,} tokens; for the longest row"
        cached = min(needs.max_cache_tokens, self.token_budget.cached)
        sampler = f"; the sampler holds {cached:,} tokens at once" if cached else ""
        host = "; the optimizer is in host memory" if self.offloads_optimizer else ""
        return (
            f"Memory: about {gigabytes(sum(self.breakdown.values()))} of {gigabytes(self.activations.budget)}, in "
            f"{'padded micro-batches; for the most tokens' if needs.is_padded else batches} ({needs.row_tokens:,}), "
            f"{self.activations.activation_policy(needs.row_tokens).describe(needs.layers)}{sampler}{host}."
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
        # Every rank must split a step alike, so all plan with the main process's needs and the smallest budget.
        needs = world_group().all_gather_object(self._estimate_needs())[0]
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
        if offloads_optimizer is None:
            is_wanted = not activations.fits if args.optimizer_offloading is None else args.optimizer_offloading
            offloads_optimizer = is_wanted and self.device.type != "cpu"
        if offloads_optimizer:
            activations = replace(activations, needs=replace(needs, fixed=needs.fixed | {"optimizer": 0}))
        activations.check()
        if self.device.type not in ("cpu", "mps"):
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
        per_device = 768 if self.device.type == "cpu" else 16_384
        return self.args.micro_batch_tokens or per_device * self.model.mesh.context.size

    def _complete(self, activations: ActivationPlan, offloads_optimizer: bool) -> MemoryPlan:
        limit = min(self.args.micro_batch_tokens or 4 * self._preferred_tokens, activations.max_tokens)
        cached = min(activations.cache_tokens, max(activations.needs.max_cache_tokens, 1))
        budget = TokenBudget(min(self._preferred_tokens, limit), limit, cached)
        spare_bytes = activations.breakdown(limit).get("activations", 0) - cached * activations.needs.cache_bytes
        # Activations are offloaded to `output_dir`, because a temporary folder is often in memory.
        return MemoryPlan(budget, activations, offloads_optimizer, self.args.output_dir, spare_bytes)

    def _check_host_memory(self, plan: ActivationPlan, optimizer_bytes: int) -> None:
        tokens = max(min(self._preferred_tokens, plan.max_tokens, plan.needs.typical_tokens), plan.needs.row_tokens)
        policy = plan.activation_policy(tokens)
        moved = plan.activation_bytes(tokens, policy._replace(offloads=False)) - plan.activation_bytes(tokens, policy)
        needed = (optimizer_bytes + moved) * process_info().local_size
        if needed > (total := total_memory(torch.device("cpu"))):
            problem = f"Offloading needs {gigabytes(needed)} of host memory, but there are {gigabytes(total)}."
            if optimizer_bytes > moved:
                raise InputError(f"{problem} Use fsdp over several devices, or train a LoRA adapter.")
            raise InputError(f"{problem} Lower micro_batch_tokens.")

    def _estimate_needs(self) -> MemoryNeeds:
        """Estimate the sizes of the run, assuming Llama-like layers."""
        runner, mesh, work, itemsize = self.model.runner, self.model.mesh, self.workload, self.dtype.itemsize
        is_peft = isinstance(runner.model, PeftModel)
        width, layers = runner.config.hidden_size, LayerWidths.of(runner.config, runner.layers)
        queries, keys, inner = map(max, zip(*layers, strict=True))  # Any of the layers may be those that are kept.

        def layer_bytes(fp32_norms: int, mlp_tensors: int) -> int:
            # A layer holds its norms' inputs and outputs, attention's inputs and output, a gated MLP and dropout masks.
            split = (2 * queries + 2 * keys + mlp_tensors * inner) // mesh.tensor.size
            has_dropout = is_peft and vars(runner.model.active_peft_config).get("lora_dropout")
            return 4 * fp32_norms * width + itemsize * (4 * width + split + (6 * width + inner if has_dropout else 0))

        working = layer_bytes(fp32_norms=2, mlp_tensors=4)
        is_fused = runner.fused is not None and runner.fused.covers_norms_and_mlps
        saved = layer_bytes(fp32_norms=0, mlp_tensors=3 if is_peft else 2) if is_fused else working
        # An allocator holds more than is in use. Context parallelism splits only packed rows.
        scale = (1.34 if self.device.type == "cpu" else 1.2) / (1 if work.padded_tokens else mesh.context.size)
        typical = min(max(self._preferred_tokens + work.row_tokens // 2, work.group_tokens), work.step_tokens)
        return MemoryNeeds(
            self._fixed_bytes(),
            len(layers),
            saved_bytes=int(scale * saved),
            working_bytes=int(scale * saved) + int(scale * (working - saved)),
            hidden_bytes=int(scale * itemsize * max(width, queries)),
            cache_bytes=2 * sum(layer.keys for layer in layers) * itemsize // mesh.tensor.size,
            row_tokens=work.padded_tokens or work.row_tokens,
            typical_tokens=work.padded_tokens or typical,
            min_cache_tokens=work.min_cache_tokens,
            max_cache_tokens=work.max_cache_tokens,
            is_padded=work.padded_tokens > 0,
        )

    def _fixed_bytes(self) -> dict[str, int]:
        runner, mesh, itemsize = self.model.runner, self.model.mesh, self.dtype.itemsize
        runner.sharded.reshard()
        quantization = (self.args.model_init_kwargs or {}).get("quantization_config") or {}
        options = quantization if isinstance(quantization, dict) else quantization.to_dict()
        quantized_bytes = 1.125 if options.get("load_in_8bit") else 0.5625
        in_layers = {id(weight) for layer in runner.layers for weight in layer.parameters()}

        def weight_bytes(weight: Tensor) -> float:
            # A quantized weight also has a share of its block's scale. Meta weights are not quantized.
            if is_quantized(weight):
                return 1.125 * weight.nbytes
            is_frozen_matrix = id(weight) in in_layers and weight.dim() == 2 and not weight.requires_grad
            will_be_quantized = weight.is_meta and options and is_frozen_matrix
            return to_local(weight).numel() * (quantized_bytes if will_be_quantized else itemsize)

        def gathered_bytes(module: nn.Module) -> int:
            # A trained weight also has a gradient, which FSDP reduces in fp32.
            return sum(p.numel() * (2 * itemsize + 4 if p.requires_grad else itemsize) for p in module.parameters())

        trained = sum(to_local(weight).numel() for weight in runner.model.parameters() if weight.requires_grad)
        master = 0 if self.dtype == torch.float32 else 4
        if runner.sharded.is_sharded:  # the master is always a copy, and a micro-batch's gradient waits to be added
            master = 4 + itemsize
        fixed = {
            # On a CPU, this is Python, its libraries and the data. Otherwise it is the context and workspaces.
            "process": 850_000_000 if self.device.type == "cpu" else 3_000_000_000,
            "weights": int(sum(map(weight_bytes, runner.model.parameters()))),
            "optimizer": trained * (master + 4 + self.args.moment_bytes),  # with the fp32 gradient
            "other models": sum(weight.nbytes for weight in self.other_weights),
        }
        if mesh.offloads and self.device.type != "cpu":
            fixed |= {"weights": 0, "optimizer": 0, "other models": 0}
        if mesh.shards.size > 1:  # FSDP gathers everything outside the layers, and two layers at a time
            layers = list(map(gathered_bytes, runner.layers))
            fixed["gathered weights"] = gathered_bytes(runner.model) - sum(layers) + 2 * max(layers) // mesh.tensor.size
            if not mesh.reshards:
                in_bytes = sum(p.numel() * itemsize for layer in runner.layers for p in layer.parameters())
                fixed["gathered weights"] += in_bytes // mesh.tensor.size
        if wrapped := [layer for layer in runner.model.modules() if isinstance(layer, TrainableTokensWrapper)]:
            # peft puts the trained rows into a copy of the table, whose gradient is summed in fp32 and then cast.
            fixed["token rows"] = wrapped[0].original_module.weight.numel() * (2 * itemsize + 4)
        if self.workload.padded_tokens and runner.base_model.get_output_embeddings() is not None:
            fixed["logits"] = self.workload.padded_tokens * runner.config.vocab_size * 8  # in fp32, with their gradient
        return fixed
