"""Probes of a model's mixers: whether they go on from a state, and how much memory they take.

Each is compared by itself, since its error would be faint at the model's end.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from burnish.models.mixers import Mixer, States, UnpackableError, mixing_with
from burnish.models.tolerances import is_close, rounding
from burnish.utils import first_line
from burnish.utils.modules import eval_mode

if TYPE_CHECKING:
    from burnish.models.hooks import HookPoint
    from burnish.models.runner import ModelRunner

_PREFIX, _TOKENS = 5, 8
_MEASURED_TOKENS = 256  # a whole chunk of any kernel


class MixerTraits(NamedTuple):
    """A problem is empty if all mixers can do that."""

    fork_problem: str = ""  # going on from a state with several tokens, and giving it its gradient
    step_problem: str = ""  # decoding a token at a time
    state_bytes: int = 0  # of all mixers, for one sequence
    saved_bytes: int = 0  # what one saves of a token for backward


def probe_mixers(runner: "ModelRunner", last: "HookPoint") -> MixerTraits:
    """Try every mixer inside a pass of the model, where FSDP has gathered its weights."""
    found: list[MixerTraits] = []

    def probe(mixer: Mixer, hidden: Tensor) -> Tensor:
        rows, dtype = hidden.detach()[None], rounding(runner.base_model)
        fork, step = (_problem(check, mixer, rows, dtype) for check in (_check_fork, _check_steps))
        found.append(MixerTraits(fork, step, _state_bytes(mixer, rows), 0 if found else _saved_bytes(mixer, rows)))
        return mixer(rows, None)[0]

    try:
        with eval_mode(runner.base_model), torch.no_grad(), mixing_with(runner.mixers, probe):
            ids = torch.arange(_TOKENS, device=runner.device)[None] + runner.config.vocab_size // 3
            runner.call(runner.default_attention, [last], {"input_ids": ids}, _TOKENS)
    except Exception as error:  # A module that only looks like a mixer can fail in any way.
        runner.sharded.recover()
        return MixerTraits(first_line(error), first_line(error))
    forks, steps, states, saved = zip(MixerTraits(), *found, strict=True)
    return MixerTraits(max(forks), max(steps), sum(states), max(saved))


def measure_mixers(runner: "ModelRunner") -> MixerTraits:
    """Return the sizes alone, for a model on the meta device."""
    with suppress(Exception):
        rows = runner.embeddings.weight.new_empty(1, _TOKENS, runner.config.hidden_size)
        states = sum(_state_bytes(mixer, rows) for mixer in runner.mixers)
        return MixerTraits(state_bytes=states, saved_bytes=_saved_bytes(runner.mixers[0], rows))
    return MixerTraits()


def _problem(check: Callable[..., bool], *arguments: object) -> str:
    try:
        return "" if check(*arguments) else "they do not go on exactly from a state"
    except Exception as error:  # A kernel can reject a state in any way.
        return first_line(error)


@torch.enable_grad()
def _check_fork(mixer: Mixer, rows: Tensor, dtype: torch.dtype | None) -> bool:
    rows, states = rows.clone().requires_grad_(), States()
    prefix = mixer(rows[:, :_PREFIX], states)
    given = list(states.values())
    branch = mixer(rows[:, _PREFIX:], states)
    outputs = torch.cat([prefix, branch], dim=1), mixer(rows, None)
    # A state may fade within a few tokens, so no tolerance would show that a kernel ignores it.
    if any(grad is None for grad in torch.autograd.grad(branch.sum(), given, retain_graph=True, allow_unused=True)):
        raise UnpackableError("their kernel takes no initial state")
    weights = torch.arange(branch.shape[2], device=rows.device).sin()
    forked, whole = (torch.autograd.grad((output[:, _PREFIX:] * weights).sum(), rows)[0] for output in outputs)
    return is_close(outputs[0], outputs[1], dtype) and is_close(forked, whole, dtype)


def _check_steps(mixer: Mixer, rows: Tensor, dtype: torch.dtype | None) -> bool:
    states = States()
    outputs = [mixer(part, states) for part in rows.tensor_split(list(range(_PREFIX, _TOKENS)), dim=1)]
    return is_close(torch.cat(outputs[1:], dim=1), mixer(rows, None)[:, _PREFIX:], dtype)


def _state_bytes(mixer: Mixer, rows: Tensor) -> int:
    states = States()
    with suppress(Exception):  # `_check_steps` reports it.
        mixer(rows, states)
    return sum(state.nbytes for state in states.values())


@torch.enable_grad()
def _saved_bytes(mixer: Mixer, rows: Tensor) -> int:
    """torch's own form of a kernel saves many times what a fused one does, so this is measured."""
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        mixer(rows.repeat(1, _MEASURED_TOKENS // _TOKENS, 1).requires_grad_(), None)
    weights = {id(getattr(weight, "_local_tensor", weight).untyped_storage()) for weight in mixer.module.parameters()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in weights) // _MEASURED_TOKENS
