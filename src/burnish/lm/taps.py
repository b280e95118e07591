"""Reading tensors out of a model's forward pass, which ends as soon as the last one is known."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from burnish.core.attributes import overriding


def first_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else value[0]


@dataclass(frozen=True)
class Tap:
    module: nn.Module
    side: Literal["input", "output"]
    pick: Callable[[Any], Tensor] = first_tensor  # from the module's arguments or its output
    switch: str | None = None  # an argument of the model that must be true for the value to exist


class _Finished(Exception):
    pass


def run_to_taps(model: nn.Module, taps: Sequence[Tap], **inputs: Any) -> list[Tensor]:
    """What passes each tap when the model is called with `inputs`."""
    found: dict[int, Tensor] = {}

    def record(index: int, value: Any) -> None:
        found.setdefault(index, taps[index].pick(value))
        if len(found) == len(taps):
            raise _Finished

    def on_input(index: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        record(index, (*args, *kwargs.values()))

    def on_output(index: int, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        record(index, output)

    def forward(own: Callable[..., Any], **arguments: Any) -> list[Tensor]:
        """It ends early inside the model's call, so that hooks around that, such as FSDP's, still see an output."""
        with suppress(_Finished):
            output = own(**arguments)
            for index in (index for index, tap in enumerate(taps) if tap.module is model):
                record(index, output)
        return list(found.values())

    with ExitStack() as stack:
        for index, tap in enumerate(taps):
            if tap.side == "input":
                stack.enter_context(tap.module.register_forward_pre_hook(partial(on_input, index), with_kwargs=True))
            elif tap.module is not model:
                stack.enter_context(tap.module.register_forward_hook(partial(on_output, index)))
        stack.enter_context(overriding([model], forward=partial(forward, model.forward)))
        values = model(**inputs, **{tap.switch: True for tap in taps if tap.switch})
    found = dict(zip(found, values, strict=True))
    if len(found) < len(taps):
        missed = next(tap for index, tap in enumerate(taps) if index not in found)
        raise LookupError(f"the model never calls its {type(missed.module).__name__}")
    return [found[index] for index in range(len(taps))]
