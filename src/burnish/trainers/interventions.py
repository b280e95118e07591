"""`InterventionsMixin`, with which every trainer takes `interventions`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from burnish.config.training import TrainingConfig
from burnish.models.causal_lm import ModelWrapper
from burnish.sae.intervening import InterventionHooks
from burnish.sae.interventions import Intervention, Watch, as_interventions
from burnish.utils import InputError


class InterventionsMixin:
    """Lets a trainer ablate, steer and watch directions in the model's activations.

    Their hooks are on the model only inside the trainer's own methods, and never while it is saved.
    """

    args: TrainingConfig
    interventions: Sequence[Intervention] = ()
    _given_interventions: object = None  # the constructor's argument
    _intervention_hooks: InterventionHooks | None = None

    def _read_interventions(self) -> None:
        if self._given_interventions is not None and self.args.interventions:
            raise InputError("The trainer and its config both have interventions. Give them only once.")
        given = self._given_interventions
        self.interventions = as_interventions(self.args.interventions if given is None else given)

    def _place_interventions(self, model: ModelWrapper, meta: bool) -> None:
        if self.interventions:
            hooks = InterventionHooks(self.interventions, model.runner.model)
            if not meta:
                hooks.check(model)
                self._intervention_hooks = hooks

    def _intervening(self, is_active: bool = True) -> AbstractContextManager[None]:
        return nullcontext() if self._intervention_hooks is None else self._intervention_hooks.active(is_active)

    def _intervening_in(self, reference: nn.Module) -> AbstractContextManager[None]:
        return InterventionHooks(self._changes, reference).active() if self._changes else nullcontext()

    @property
    def _watches(self) -> list[Watch]:
        return [each for each in self.interventions if isinstance(each, Watch)]

    @property
    def _changes(self) -> list[Intervention]:
        """Return the interventions that change what the model computes."""
        return [each for each in self.interventions if not isinstance(each, Watch)]
