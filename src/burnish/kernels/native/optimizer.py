"""AdamW in one pass over memory, with the clipping of the gradient before it and the rounding into bf16 after it."""

from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim import optimizer as torch_optimizer

from burnish.kernels.native.library import is_near, is_plain, library, passes, pointer
from burnish.utils.seeds import random_tensors

Copies = Mapping[int, tuple[Tensor, bool]]  # By the `id` of a master, its contiguous bf16 copy and whether it dithers.


def suits(optimizer: Optimizer) -> bool:
    """Return whether `adamw_step` does what this optimizer's own step would."""
    hooks = (
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks or torch_optimizer._global_optimizer_post_hooks
    )  # fmt: skip
    groups = optimizer.param_groups
    if type(optimizer) is not AdamW or hooks or any(group["amsgrad"] or group["maximize"] for group in groups):
        return False
    tensors = (each for group in groups for master in group["params"] for each in _tensors(optimizer, master))
    return all(is_plain(each) and each.dtype == torch.float32 and each.is_contiguous() for each in tensors) and _works()


def adamw_step(optimizer: Optimizer, factor: float, copies: Copies) -> None:
    """Update by `factor` times the gradients, and round each master into its copy. The state must exist."""
    for group in optimizer.param_groups:
        settings = factor, float(group["lr"]), *group["betas"], group["eps"], group["weight_decay"]
        for master in group["params"]:
            (copy, dithers), step = copies.get(id(master), (None, False)), optimizer.state[master]["step"].add_(1)
            pointers = map(pointer, (*_tensors(optimizer, master), copy))
            library("optimizer", torch.bfloat16).adamw(*pointers, master.numel(), dithers, *settings, step.item())
            torch.autograd.graph.increment_version([master] if copy is None else [master, copy])


def round_with_dither(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Do what the function of this name in `rounding` does."""
    for out, values in zip(targets, sources, strict=True):
        if (out.dtype, values.dtype, out.numel()) != (torch.bfloat16, torch.float32, values.numel()):
            raise ValueError("The values must be fp32, and their target bf16 of the same size.")
        library("optimizer", out.dtype).round_with_dither(
            out.view(-1).data_ptr(), values.view(-1).data_ptr(), out.numel()
        )


def _tensors(optimizer: Optimizer, master: Tensor) -> tuple[Tensor, ...]:
    state = optimizer.state.get(master, {})
    return master, master.grad, state.get("exp_avg"), state.get("exp_avg_sq")  # type: ignore[return-value]


@cache
def _works() -> bool:
    return passes("AdamW", _check)


def _check() -> bool:
    start, gradient = random_tensors((1100,), (1100,))
    actual, expected, copy = start.clone(), start.clone(), torch.empty_like(start, dtype=torch.bfloat16)
    optimizers = [AdamW([master], lr=0.5, weight_decay=0.3, foreach=False) for master in (actual, expected)]
    moments = {name: torch.zeros_like(start) for name in ("exp_avg", "exp_avg_sq")}
    optimizers[0].state[actual] = moments | {"step": start.new_zeros(())}
    for factor in (1.0, 0.25):
        actual.grad, expected.grad = gradient, factor * gradient
        adamw_step(optimizers[0], factor, {id(actual): (copy, True)})
        optimizers[1].step()
    return is_near(actual, expected) and is_near(copy, expected)
