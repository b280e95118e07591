"""Puts interventions on a model as forward hooks, which every fast path and the sampler respect."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from threading import get_ident

import numpy as np
import torch
from torch import Tensor, nn

from burnish.data.sequence import TokenSequence
from burnish.models import TokenBatch
from burnish.models.causal_lm import ModelWrapper
from burnish.models.hooks import HookPoint, find_hook_point, patch_activations
from burnish.sae.interventions import Intervention, Watch, as_interventions
from burnish.utils import InputError, first_line
from burnish.utils.modules import eval_mode
from burnish.utils.transfers import to_device

Records = dict[str, list[Tensor]]  # by the name of a Watch, its values [..., tokens] in every pass


class InterventionHooks:
    """The hooks of some interventions on a model. They act in the order of the list."""

    def __init__(self, interventions: Sequence[Intervention], model: nn.Module) -> None:
        self._points = [(each, find_hook_point(model, each.hook_name)) for each in interventions]
        self.watches = [each for each in interventions if isinstance(each, Watch)]
        self._handles: ExitStack | None = None
        # The records are kept by thread, since a sampler's copy of the model has the same hooks.
        self._records: dict[int | None, Records] = {}

    @contextmanager
    def active(self, is_active: bool = True) -> Iterator[None]:
        """Have the hooks on the model inside the block, or off it. Blocks may be nested."""
        was_active = self._handles is not None
        self.switch(is_active)
        try:
            yield
        finally:
            self.switch(was_active)

    def switch(self, is_active: bool) -> None:
        """Put the hooks on the model, or take them off."""
        if not is_active and self._handles is not None:
            self._handles.close()
            self._handles = None
        elif is_active and self._handles is None:
            self._handles = ExitStack()
            for intervention, point in self._points:
                self._handles.enter_context(patch_activations(point, partial(self._apply, intervention)))

    @contextmanager
    def recording(self, all_threads: bool = False) -> Iterator[Records]:
        """Have each Watch record the passes of this thread inside the block."""
        thread = None if all_threads else get_ident()
        records = self._records[thread] = {watch.name: list[Tensor]() for watch in self.watches}
        try:
            with self.active():
                yield records
        finally:
            del self._records[thread]

    def read(self, model: ModelWrapper, batch: TokenBatch, *others: HookPoint) -> tuple[list[Tensor], list[Tensor]]:
        """Return what `model.read` does, and each Watch's values as [tokens, 1]."""
        with self.recording() as records:
            points = (
                replace(point, pick=partial(_last, records[each.name]))
                for each, point in self._points
                if isinstance(each, Watch)
            )
            outputs = model.read(batch, *others, *points)
        return outputs[: 1 + len(others)], outputs[1 + len(others) :]

    @torch.no_grad()
    def check(self, model: ModelWrapper) -> None:
        """Refuse a hook that would have no effect, or that gives another width. All ranks call this together."""
        runner = model.runner
        head = runner.base_model.get_output_embeddings()
        batch = TokenBatch.of([TokenSequence.from_ids([0, 0, 0], 1)], runner.device)
        for each, point in self._points:
            if head is not None and point.module in head.modules() and (point.module, point.side) != (head, "input"):
                problem = f"An intervention cannot act on {each.hook_name}, since no full logits are formed"
                raise InputError(f"{problem}. Use the head's input, or the last norm.")
        try:
            with eval_mode(runner.model):
                _, values = self.read(model, batch, *(point for _, point in self._points))
        except (LookupError, TypeError) as error:
            names = ", ".join(each.hook_name for each, _ in self._points)
            raise InputError(f"Cannot intervene at {names}: {first_line(error)}.") from error
        runner.sharded.reshard()
        if [tuple(each.shape) for each in values] != [(len(batch), 1)] * len(self.watches):
            raise InputError("A Watch needs a hook of a decoder that gives one vector for each token.")

    def _apply(self, intervention: Intervention, activations: Tensor) -> Tensor:
        if not activations.is_floating_point() or activations.shape[-1] != intervention.width:
            problem = f"{type(intervention).__name__} has a vector of width {intervention.width}"
            raise InputError(f"{problem}, but {intervention.hook_name} has width {activations.shape[-1]}.")
        if isinstance(intervention, Watch) and (records := self._records.get(get_ident()) or self._records.get(None)):
            records[intervention.name].append(intervention.measure(activations))
        return intervention.apply(activations)


def _last(values: list[Tensor], output: object) -> Tensor:
    return values[-1][..., None]


def on_trained_tokens(batch: TokenBatch, values: Tensor) -> Tensor:
    """Return `values` [tokens, 1] at the trained tokens themselves, in the order of the batch's sequences."""
    trained = np.flatnonzero(np.concatenate([sequence.loss_mask for sequence in batch.sequences]))
    return batch.unshared(values[:, 0])[to_device(trained, values.device)]


def intervene(model: nn.Module, interventions: object) -> AbstractContextManager[Records]:
    """Apply interventions to a loaded model inside a `with` block.

    `interventions` is an `Ablate`, a `Steer` or a `Watch`, or a list of them. The block gets a dict with a list for
    each Watch, by its name. Every forward pass adds the Watch's values, as [rows, tokens], to that list.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"intervene takes a loaded model, not {type(model).__name__}.")
    return InterventionHooks(as_interventions(interventions), model).recording(all_threads=True)
