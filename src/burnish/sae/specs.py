"""Which SAEs a run trains, and whether they can fit in memory."""

from collections.abc import Sequence
from itertools import product

import torch

from burnish.config.sae import SAEConfig, check_sparsity
from burnish.config.settings import as_list
from burnish.distributed import world_group
from burnish.sae.evaluation import PIECE_TOKENS
from burnish.sae.training_sae import SAESpec
from burnish.utils import InputError
from burnish.utils.hardware import check_fits


def make_specs(args: SAEConfig, hooks: Sequence[str], widths: dict[str, int], dtype: torch.dtype) -> list[SAESpec]:
    """Return a spec for every combination of hook, size and k. Its name holds what tells it from the others."""
    sizes = list(dict.fromkeys(as_list(args.d_sae or args.expansion_factor or 16)))
    ks = list(dict.fromkeys(as_list(args.k)))
    output_hooks = dict(zip(hooks, as_list(args.hook_name_out or [None] * len(hooks)), strict=True))
    specs = []
    for (hook, hook_out), size, k in product(output_hooks.items(), sizes, ks):
        if args.d_in not in (None, widths[hook]):
            raise InputError(f"d_in={args.d_in} does not fit {hook}, whose width is {widths[hook]}.")
        d_sae = size if args.d_sae else size * widths[hook]
        check_sparsity(k, d_sae)
        parts = ((hook.replace(":", ".").replace("/", "."), output_hooks), (f"d{d_sae}", sizes), (f"k{k}", ks))
        name = "-".join(part for part, choices in parts if len(choices) > 1)
        specs.append(SAESpec(name, hook, hook_out, d_sae, k, dtype))
    return specs


def check_sizes(
    specs: Sequence[SAESpec], args: SAEConfig, widths: dict[str, int], eval_tokens: int, device: torch.device
) -> None:
    """Refuse SAEs that cannot fit, before they are built. Only the largest tensors are counted."""
    weights = sum(spec.d_sae * (widths[spec.hook] + widths[spec.hook_out or spec.hook]) for spec in specs)
    state = weights * (8 + args.moment_bytes)  # with gradients and moments
    d_sae, tokens = max(spec.d_sae for spec in specs), args.train_batch_size_tokens // world_group().size
    # Plain TopK goes through a batch in tiles. Evaluation makes a copy of the weights and dense latents.
    step = 20 * tokens * max(spec.k for spec in specs) + (0 if args.architecture == "topk" else 2 * tokens * d_sae)
    if args.architecture in ("standard", "gated"):
        step += 8 * tokens * d_sae
    evaluation = 4 * weights + 12 * min(eval_tokens, PIECE_TOKENS) * d_sae
    size = "d_sae" if args.d_sae else "expansion_factor"
    advice = f"Lower {size}" + (", k or train_batch_size_tokens." if step > state + evaluation else ".")
    check_fits(state + max(step, evaluation), device, f"Training with d_sae={d_sae:,}", advice)
