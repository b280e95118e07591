"""The memory plan of an SAE run. It comes from sizes alone, before anything large is allocated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from burnish.config.sae import SAEConfig
from burnish.distributed import world_group
from burnish.memory.plan import gigabytes
from burnish.models.estimate import process_bytes
from burnish.sae.evaluation import PIECE_TOKENS
from burnish.sae.extractor import ActivationExtractor
from burnish.sae.training_sae import SAESpec
from burnish.utils import InputError
from burnish.utils.hardware import check_fits, default_memory_budget

_MAX_BUFFER_BYTES = 2e9  # as fp32


@dataclass(frozen=True)
class SAEPlan:
    """The estimated memory of an SAE run, and the size of its buffer of activations."""

    breakdown: dict[str, int]  # the estimated bytes at the peak, by use
    budget: int
    batches: int  # in the buffer

    def __str__(self) -> str:
        total, buffer = gigabytes(sum(self.breakdown.values())), gigabytes(self.breakdown["buffer"])
        return f"Memory: about {total} of {gigabytes(self.budget)}, with {buffer} in the buffer of activations."


def plan_saes(
    specs: Sequence[SAESpec], args: SAEConfig, shapes: Mapping[str, torch.Tensor], eval_tokens: int,
    extractor: ActivationExtractor | None, is_mixed: bool,
) -> SAEPlan:  # fmt: skip
    """Return the plan, or raise an `InputError` that says what would fit. `shapes` has a sample for each hook.

    The buffer decides the order of the tokens, so it is never made smaller for the sake of a budget.
    """
    device, batch_size = args.device, args.train_batch_size_tokens
    widths = {hook: values.shape[1] for hook, values in shapes.items()}
    fitting = max(int(_MAX_BUFFER_BYTES / (4 * batch_size * sum(widths.values()))), 1)
    batches = 1 if is_mixed else min(args.n_batches_in_buffer, fitting)
    weights = sum(spec.d_sae * (widths[spec.hook] + widths[spec.hook_out or spec.hook]) for spec in specs)
    d_sae, tokens = max(spec.d_sae for spec in specs), batch_size // world_group().size
    # Plain TopK goes through a batch in tiles. Evaluation makes a copy of the weights and dense latents.
    step = 20 * tokens * max(spec.k for spec in specs) + (0 if args.architecture == "topk" else 2 * tokens * d_sae)
    if args.architecture in ("standard", "gated"):  # Their latents are dense.
        step += 8 * tokens * d_sae
    evaluation = 4 * weights + 12 * min(eval_tokens, PIECE_TOKENS) * d_sae
    state = weights * (8 + args.moment_bytes)  # with gradients and moments
    size = "d_sae" if args.d_sae else "expansion_factor"
    advice = f"Lower {size}" + (", k or train_batch_size_tokens." if step > state + evaluation else ".")
    check_fits(state + max(step, evaluation), device, f"Training with d_sae={d_sae:,}", advice)

    # The ranks' parts of a buffer, or the pieces that a cache is read in, are joined into a copy.
    copies = 2 if extractor is None or world_group().size > 1 else 1
    batch_bytes = copies * batch_size * sum(values.shape[1] * values.itemsize for values in shapes.values())
    model, capture = (0, 0) if extractor is None else extractor.needs()
    sizes = {"process": process_bytes(device), "model": model, "SAEs": state, "buffer": batches * batch_bytes}
    sizes["activations"] = max(step + 24 * tokens * sum(widths.values()), evaluation) + capture
    budget = min(world_group().all_gather_object(int(args.memory_budget or default_memory_budget(device))))
    excess = sum(sizes.values()) - budget
    if excess > 0 and args.memory_budget:
        smaller = batches + excess // -batch_bytes
        advice = f"n_batches_in_buffer={smaller} would fit." if smaller > 0 else advice
        parts = ", ".join(f"{name} {gigabytes(size)}" for name, size in sizes.items() if size)
        problem = f"The run needs about {gigabytes(sum(sizes.values()))} ({parts})"
        raise InputError(f"{problem}, but the budget is {gigabytes(budget)}. {advice}")
    advice = f"Lower {size} or n_batches_in_buffer, or use a smaller model."
    check_fits(sum(sizes.values()) - sizes["process"], device, "The run", advice)
    return SAEPlan(sizes, budget, batches)
