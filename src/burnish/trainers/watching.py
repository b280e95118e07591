"""`WatchingMixin`, which turns what each Watch measures into metrics and into a column for reward functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import TrainerState
from transformers.utils import ModelOutput

from burnish.models import CausalLM, TokenBatch
from burnish.models.hooks import HookPoint
from burnish.rollout.groups import CompletionGroup
from burnish.rollout.rewards import RewardFunctions
from burnish.rollout.watching import add_watch_column
from burnish.sae.intervening import on_trained_tokens
from burnish.sae.interventions import Watch, as_interventions
from burnish.trainers.collators import Unpadded
from burnish.trainers.interventions import InterventionsMixin
from burnish.utils.terms import Term, metric

Watched = dict[str, Tensor]  # by the name of a Watch, its values on the trained tokens


class WatchingMixin(InterventionsMixin):
    """Measures each `Watch` in a trainer's forward passes."""

    model_wrapper: CausalLM
    state: TrainerState

    def _read_watching(self, batch: TokenBatch, *hook_points: HookPoint) -> tuple[list[Tensor], Watched]:
        """Return what the model's `read` does, and what was watched meanwhile."""
        if self._intervention_hooks is None:
            return self.model_wrapper.read(batch, *hook_points), {}
        outputs, values = self._intervention_hooks.read(self.model_wrapper, batch, *hook_points)
        pairs = zip(self._watches, values, strict=True)
        return outputs, {watch.name: on_trained_tokens(batch, each) for watch, each in pairs}

    def _call_watching(self, forward: Callable[[], ModelOutput], rows: Unpadded) -> tuple[ModelOutput, Watched]:
        """Do the same for a pass over padded rows."""
        if self._intervention_hooks is None:
            return forward(), {}
        with self._intervention_hooks.recording() as records:
            outputs = forward()
        count, length = rows.model_inputs["input_ids"].shape  # Virtual tokens come before these.
        padded = {name: values[-1].reshape(count, -1)[:, -length:].reshape(-1, 1) for name, values in records.items()}
        return outputs, {name: on_trained_tokens(rows.batch, rows.at_tokens(each)) for name, each in padded.items()}

    def _reward_functions_of(self, functions: list[Any], weights: Sequence[float] | None = None) -> RewardFunctions:
        """Those with the parameter `watch` get what was watched. A Watch among them need not be listed twice."""
        unlisted = (each for each in functions if isinstance(each, Watch) and each not in self.interventions)
        self.interventions = as_interventions([*self.interventions, *dict.fromkeys(unlisted)])

        def add_column(groups: Sequence[CompletionGroup]) -> None:
            add_watch_column(groups, self.model_wrapper, lambda batch: self._read_watching(batch)[1])

        return RewardFunctions(functions, weights, self.state, add_column if self._watches else None)


def watch_terms(watched: Mapping[str, Tensor]) -> dict[str, Term]:
    """Return the metric `watch/NAME` for each Watch."""
    return {f"watch/{name}": metric(values, per="trained_tokens") for name, values in watched.items()}
