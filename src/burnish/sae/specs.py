"""Which SAEs a run trains."""

from collections.abc import Sequence
from itertools import product

import torch

from burnish.config.sae import SAEConfig, check_sparsity
from burnish.config.settings import as_list
from burnish.sae.training_sae import SAESpec
from burnish.utils import InputError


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
