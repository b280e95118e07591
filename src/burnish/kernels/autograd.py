"""What the kernels' backward passes share."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import torch
from torch import Tensor

from burnish.utils import RunError

Gradients = tuple[Tensor | None, ...]  # what a backward pass returns
_Arguments = ParamSpec("_Arguments")


def first_order(backward: Callable[_Arguments, Gradients]) -> Callable[_Arguments, Gradients]:
    """Refuse `create_graph=True`. torch's `once_differentiable` can leave out the second derivative without a word."""

    @wraps(backward)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Gradients:
        if torch.is_grad_enabled():
            raise RunError(
                "The fast paths have no second derivative, which create_graph=True asks for. In compute_loss, take "
                "the loss from the model's own logits, with disabled_fast_paths=['fused_layers'] and eager attention."
            )
        return backward(*args, **kwargs)

    return checked
