"""What a run on a transformers model needs of memory, and the plan that it runs by."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from peft import PeftModel
from torch import Tensor, nn

from burnish.config.training import LanguageModelConfig
from burnish.distributed.sharding import to_local
from burnish.distributed.world import world_group
from burnish.memory import OffloadActivations
from burnish.memory.plan import ActivationPlan, MemoryNeeds, gigabytes
from burnish.models.batch import TokenBudget
from burnish.models.causal_lm import ModelWrapper
from burnish.utils.errors import InputError
from burnish.utils.hardware import default_memory_budget, total_memory
from burnish.utils.process import process_info

_CPU_TOKENS = 768
_ACCELERATOR_TOKENS = 16_384
_CPU_PROCESS = 850e6  # Python, torch, transformers, the tokenizer and the rows
_ACCELERATOR_PROCESS = 3e9  # its context, workspaces and a tile of logits
_CPU_SLACK, _ACCELERATOR_SLACK = 1.34, 1.2  # what an allocator holds for each byte in use
_TIGHTENING = 0.6


@dataclass(frozen=True)
class Workload:
    """What a method and its data put through the model, in tokens."""

    row: int  # the most that cannot be cut
    step: int
    together: int = 0  # a run that shares a prompt, which is cut only if it must be
    least_cached: int = 0
    most_cached: int = 0


class MemoryPlanner:
    def __init__(
        self,
        model: ModelWrapper,
        device: torch.device,
        dtype: torch.dtype,
        args: LanguageModelConfig,
        load: Workload,
        others: Iterable[Tensor],
    ) -> None:
        """`others` are the weights of references, teachers and reward models."""
        self._model, self._args = model, args
        usual = _CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS
        self._preferred = args.micro_batch_tokens or usual * model.mesh.context.size
        self._limit = args.micro_batch_tokens or 4 * self._preferred
        likely = min(max(self._preferred + load.row // 2, load.together), load.step)
        needs = _needs(model, device.type == "cpu", dtype, args, load, likely, others)
        budget = default_memory_budget(device) if args.memory_budget is None else int(args.memory_budget)
        # Every rank must cut a step alike, so all plan with the first one's needs and the smallest budget.
        needs, budget = world_group().all_gather_object(needs)[0], min(world_group().all_gather_object(budget))
        if args.checkpoints_activations and not model.runner.layers:
            raise InputError("activation_checkpointing recomputes decoder layers, but the model's cannot be found.")
        recomputes = args.checkpoints_activations if model.runner.layers else False
        plan = ActivationPlan(needs, budget, recomputes, args.activation_offloading)
        is_forced = not plan.fits if args.optimizer_offloading is None else args.optimizer_offloading
        self.offloads_optimizer = is_forced and device.type != "cpu"  # on a CPU it is in host memory already
        if self.offloads_optimizer:
            plan = replace(plan, needs=replace(needs, fixed=needs.fixed | {"optimizer": 0}))
        plan.check()
        if device.type not in ("cpu", "mps"):
            _check_host(plan, needs.fixed["optimizer"] * self.offloads_optimizer, self._preferred)
        # Beside the run, because a temporary folder is often in memory.
        model.runner.offloading = OffloadActivations(directory=args.output_dir, model=model.runner.model)
        self._follow(plan)

    @property
    def breakdown(self) -> dict[str, int]:
        return self.plan.breakdown(self._model.budget.limit)

    def __str__(self) -> str:
        plan, needs, budget = self.plan, self.plan.needs, self._model.budget
        longest = plan.activation_policy(needs.row_tokens).describe(needs.layers)
        host = "; the optimizer is in host memory" * self.offloads_optimizer
        cached = min(needs.most_cached, budget.cached)
        sampler = f"; the sampler holds {cached:,} tokens at once" if cached else ""
        return (
            f"Memory: about {gigabytes(sum(self.breakdown.values()))} of {gigabytes(plan.budget)}, in micro-batches of "
            f"about {budget.preferred:,} tokens; for the longest row ({needs.row_tokens:,}), {longest}{sampler}{host}."
        )

    def reduce_memory(self) -> bool:
        """Plan for less than was just tried, and return whether that changes anything."""
        plan, before = self.plan, sum(self.breakdown.values())
        fixed = plan.budget - plan.room
        self._follow(replace(plan, budget=fixed + int(_TIGHTENING * (before - fixed))))
        return sum(self.breakdown.values()) < before

    def keep(self, preferred: int, limit: int, cached: int) -> None:
        """Cut as a saved run did, if that still fits and the user has not asked for another cut."""
        if self._args.micro_batch_tokens is None and limit <= self.plan.fitting_tokens:
            self._model.budget = TokenBudget(preferred, limit, min(cached, self.plan.cached_tokens))

    def _follow(self, plan: ActivationPlan) -> None:
        self.plan, self._model.runner.activation_policy = plan, plan.activation_policy
        self._model.runner.trims_above = plan.budget - plan.room / 2
        cached = min(plan.cached_tokens, max(plan.needs.most_cached, 1))
        self._model.budget = TokenBudget(
            min(self._preferred, plan.fitting_tokens), min(self._limit, plan.fitting_tokens), cached
        )
        self._model.runner.spare_bytes = self.breakdown.get("activations", 0) - cached * plan.needs.cache


def _check_host(plan: ActivationPlan, optimizer: int, preferred: int) -> None:
    """What leaves an accelerator has to fit somewhere else."""
    needs = plan.needs
    tokens = max(min(preferred, plan.fitting_tokens, needs.likely_tokens), needs.row_tokens)
    activation_policy = plan.activation_policy(tokens)
    moved = plan.activation_bytes(tokens, activation_policy._replace(offloads=False)) - plan.activation_bytes(
        tokens, activation_policy
    )
    needed, total = (optimizer + moved) * process_info().local_size, total_memory(torch.device("cpu"))
    if needed > total:
        advice = (
            "Use fsdp over several devices, or train a LoRA adapter"
            if optimizer > moved
            else "Lower micro_batch_tokens"
        )
        raise InputError(
            f"Offloading needs {gigabytes(needed)} of host memory, but there are {gigabytes(total)}. {advice}."
        )


def _weight_bytes(model: ModelWrapper, size: int, is_quantized: bool) -> int:
    """A quantized weight takes half a byte and a share of its block's scale. Without weights, guess which are."""
    in_layers = {id(each) for layer in model.runner.layers for each in layer.parameters()}

    def bytes_of(weight: Tensor) -> float:
        if not weight.is_floating_point():
            return 1.125 * weight.nbytes
        would_be = weight.is_meta and is_quantized and id(weight) in in_layers and weight.dim() == 2
        return to_local(weight).numel() * (0.5625 if would_be and not weight.requires_grad else size)

    return int(sum(map(bytes_of, model.runner.model.parameters())))


def _gathered_bytes(model: ModelWrapper, size: int) -> int:
    """FSDP holds all outside the layers whole, and two layers. A gradient is also reduced in fp32."""

    def bytes_in(module: nn.Module) -> int:
        return sum(each.numel() * (size + (size + 4) * each.requires_grad) for each in module.parameters())

    layers = list(map(bytes_in, model.runner.layers))
    return bytes_in(model.runner.model) - sum(layers) + 2 * max(layers) // model.mesh.tensor.size


def _needs(
    model: ModelWrapper,
    on_cpu: bool,
    dtype: torch.dtype,
    args: LanguageModelConfig,
    load: Workload,
    likely: int,
    others: Iterable[Tensor],
) -> MemoryNeeds:
    config, network, size, mesh = model.runner.config, model.runner.model, dtype.itemsize, model.mesh
    model.runner.sharded.reshard()
    width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    head = getattr(config, "head_dim", None) or width // heads
    queries, keys = heads * head, (getattr(config, "num_key_value_heads", None) or heads) * head
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    inner = (inner if isinstance(inner, int) else 4 * width) * (getattr(config, "num_experts_per_tok", None) or 1)
    # Two norms in fp32 and their results, attention's inputs and output, and a gated MLP.
    layer = 8 * width + size * (4 * width + (2 * queries + 2 * keys + 4 * inner) // mesh.tensor.size)
    is_fused = model.runner.fused is not None and model.runner.fused.is_whole
    remade = 8 * width + size * inner * (1 if isinstance(network, PeftModel) else 2) if is_fused else 0
    layer -= remade
    if isinstance(network, PeftModel) and vars(network.active_peft_config).get("lora_dropout"):
        layer += size * (6 * width + inner)  # each adapter's mask
    slack = (_CPU_SLACK if on_cpu else _ACCELERATOR_SLACK) / mesh.context.size
    trained = sum(to_local(each).numel() for each in network.parameters() if each.requires_grad)
    moments = {"32-bit": 8, "8-bit": 2}.get(args.optimizer_kind, 0)
    fixed = {
        "process": int(_CPU_PROCESS if on_cpu else _ACCELERATOR_PROCESS),
        "weights": _weight_bytes(model, size, "quantization_config" in (args.model_init_kwargs or {})),
        "optimizer": trained * (4 * (dtype != torch.float32) + 4 + moments),  # a master, a gradient and the moments
        "other models": sum(each.nbytes for each in others),
    }
    if mesh.devices is not None:  # a micro-batch's gradient waits to be added, and a master is never the weight itself
        fixed["optimizer"] = trained * (size + 8 + moments)
    if mesh.offloads and not on_cpu:
        fixed |= {"weights": 0, "optimizer": 0, "other models": 0}
    if mesh.shards.size > 1:
        fixed["gathered weights"] = _gathered_bytes(model, size)
    layers = len(model.runner.layers) or config.num_hidden_layers
    sizes = int(slack * layer), int(slack * size * max(width, queries)), 2 * layers * keys * size // mesh.tensor.size
    return MemoryNeeds(
        fixed, layers, *sizes, load.row, likely, load.least_cached, load.most_cached, int(slack * remade)
    )
