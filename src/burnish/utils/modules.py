"""Finding a module's weights, changing modules and weights for a while, and gradient buffers."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import MISSING
from typing import Any

import torch
from torch import Tensor, nn


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights that get a gradient, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def parameter_aliases(model: nn.Module) -> dict[str, list[str]]:
    """Map each parameter's first name to all of its names, of which a tied weight has several."""
    names_by_id = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names_by_id[id(weight)].append(name)
    return {names[0]: names for names in names_by_id.values()}


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace the parameter or the buffer of this dotted name."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def forward_uses(module: nn.Module, name: str) -> bool:
    """Return whether the code of the module's `forward` reads a global or an attribute of this name."""
    forward = inspect.unwrap(type(module).forward)
    return inspect.isfunction(forward) and name in forward.__code__.co_names


def override_attributes(objects: Iterable[object], **values: object) -> AbstractContextManager[None]:
    """Set plain attributes of modules, or of other objects, inside the block."""
    return override_items([(vars(target), name, value) for target in objects for name, value in values.items()])


def replace_forwards(forwards: Mapping[nn.Module, Callable[..., object]]) -> AbstractContextManager[None]:
    """Give each module its new `forward` inside the block."""
    return override_items([(vars(module), "forward", forward) for module, forward in forwards.items()])


def replace_modules(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> AbstractContextManager[None]:
    """Replace some of a model's modules inside the block."""
    children = ((parent._modules, *named) for parent in model.modules() for named in parent._modules.items())
    return override_items([(parts, name, replacements[old]) for parts, name, old in children if old in replacements])  # type: ignore[index]


@contextmanager
def override_items(changes: Sequence[tuple[dict[str, Any], str, object]]) -> Iterator[None]:
    """Apply each (dict, key, value) inside the block."""
    originals = [(attributes, name, attributes.get(name, MISSING)) for attributes, name, _ in changes]
    for attributes, name, value in changes:
        attributes[name] = value
    try:
        yield
    finally:
        for attributes, name, original in originals:
            attributes[name] = original
            if original is MISSING:
                del attributes[name]


@contextmanager
def during_calls(module: nn.Module, context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Inside the block, run every call of the module in a new `context()`."""
    with ExitStack() as running:

        def enter(*hook_args: object) -> None:
            running.enter_context(context())

        with module.register_forward_pre_hook(enter), module.register_forward_hook(lambda *_: running.close()):
            yield


def eval_mode(model: nn.Module) -> AbstractContextManager[None]:
    """Put a model in evaluation mode inside the block, and restore every module's mode afterwards."""
    return override_attributes(model.modules(), training=False)


def preserve_modes(model: nn.Module) -> AbstractContextManager[None]:
    """Put every module back into its present mode, training or evaluation, after the block."""
    return override_items([(vars(module), "training", module.training) for module in model.modules()])


@contextmanager
def replace_parameters(model: nn.Module, replacements: Mapping[int, nn.Parameter]) -> Iterator[None]:
    """Replace a model's parameters inside the block. `replacements` is keyed by the `id` of the originals."""
    with ExitStack() as stack:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if id(weight) in replacements:
                    stack.callback(setattr, module, name, weight)
                    setattr(module, name, replacements[id(weight)])
        yield


def compute_in_fp32(layer: nn.Module) -> AbstractContextManager[None]:
    """Run a layer on fp32 copies of its input and its weights inside the block. Gradients flow through the copies."""
    forward = layer.forward

    def upcast(inputs: Tensor) -> Tensor:
        weights = ((part, *named) for part in layer.modules() for named in part.named_parameters(recurse=False))
        with override_items([(vars(part), name, p.float()) for part, name, p in weights if p.is_floating_point()]):
            return forward(inputs.float())

    return replace_forwards({layer: upcast})


class GradientBuffer:
    """One weight's accumulated fp32 gradient. The first gradient is copied in, which saves zeroing and adding."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._is_stale = True

    @staticmethod
    def is_open() -> bool:
        """Return False inside `autograd.grad` or `backward(inputs=...)`, whose other gradients belong in no sum."""
        return bool(torch.autograd._is_checkpoint_valid())

    def total(self) -> Tensor:
        """Return the sum so far, to which a kernel may add in place."""
        memory, has_sum = self.claim()
        return memory if has_sum else memory.zero_()

    def claim(self) -> tuple[Tensor, bool]:
        """Return the memory, and whether it holds a sum. The caller must add to that, or else overwrite all of it."""
        has_sum, self._is_stale = not self._is_stale, False
        return self._memory, has_sum

    def collect(self, weight: Tensor) -> None:
        """Move `weight.grad` into the sum."""
        gradient, weight.grad = weight.grad, None
        if gradient is not None:
            self._add(gradient)

    def _add(self, gradient: Tensor) -> None:
        gradient = gradient.to(self._memory.device)
        if gradient.is_sparse:
            self.total().index_add_(0, gradient._indices()[0], gradient._values().float())
        elif self._is_stale:
            self._memory.copy_(gradient)
            self._is_stale = False
        else:
            self._memory.add_(gradient)


class GradientBuffers:
    """The `GradientBuffer` of each trained weight, shared by the loop and by the kernels that add to one directly."""

    def __init__(self) -> None:
        self._buffers: dict[int, GradientBuffer] = {}

    @contextmanager
    def offer(self, buffers: Iterable[tuple[Tensor, GradientBuffer]]) -> Iterator[None]:
        """Offer each weight's buffer to the kernels inside the block."""
        self._buffers = {id(weight): buffer for weight, buffer in buffers}
        try:
            yield
        finally:
            self._buffers = {}

    def get(self, weight: Tensor | None) -> GradientBuffer | None:
        """Return the weight's buffer, or None if its gradient must go through autograd."""
        # The loop's own hook is one. Any other expects to see the gradient.
        if weight is None or weight._backward_hooks or len(weight._post_accumulate_grad_hooks or ()) > 1:
            return None
        return self._buffers.get(id(weight))


@contextmanager
def cast_temporarily(weights: Iterable[nn.Parameter], dtype: torch.dtype) -> Iterator[None]:
    """Cast weights that do not change inside the block. An original is kept only if the cast loses bits."""
    with ExitStack() as stack:
        for weight in weights:
            # bitsandbytes may pack 4-bit values into a float dtype, and those bits are not numbers.
            if weight.is_floating_point() and weight.dtype != dtype and not hasattr(weight, "quant_state"):
                cast = weight.data.to(dtype)
                kept = cast if torch.equal(cast.to(weight.dtype), weight.data) else weight.data
                stack.callback(lambda param, data, to: setattr(param, "data", data.to(to)), weight, kept, weight.dtype)
                weight.data = cast
        yield


def has_mixed_dtypes(model: nn.Module) -> bool:
    """Return whether the weights are in several precisions, as with a new head on a bf16 base."""
    return len({weight.dtype for weight in model.parameters()}) > 1


@contextmanager
def swap_weights(replacements: Iterable[tuple[nn.Parameter, Tensor]]) -> Iterator[None]:
    """Give each weight of the (weight, values) pairs those values inside the block."""
    with ExitStack() as stack:
        for weight, values in replacements:
            stack.callback(_swap, weight, _swap(weight, values))
        yield


def _swap(weight: nn.Parameter, values: Tensor) -> Tensor:
    """Set a weight's values and return the old ones. A shard is changed in place, because FSDP keeps views of it."""
    if (shard := getattr(weight, "_local_tensor", None)) is None:
        old, weight.data = weight.data, values
        return old
    old = shard.detach().clone()
    shard.detach().copy_(values)
    return values.copy_(old)
