"""What the methods that learn from the model's own samples share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from burnish.config.online import SamplingConfig
from burnish.data.prompts import Prompt
from burnish.lm.budget import Load
from burnish.lm.loading import ModelSource
from burnish.lm.policy import Policy
from burnish.lm.reference import Reference
from burnish.methods.base import PolicyMethod
from burnish.rollout.judging import Judges
from burnish.rollout.reward_models import ModelReward
from burnish.rollout.rollouts import Rollouts


@dataclass(frozen=True)
class Setting:
    """What a trainer gives such a method beside the policy and the config."""

    state: Any
    rows: Sequence[Prompt]
    judges: Judges | None = None
    reference: ModelSource | None = None  # or teacher


class OnlineMethod(PolicyMethod[Prompt]):
    reference: Reference | None = None

    def __init__(self, policy: Policy, args: SamplingConfig, setting: Setting) -> None:
        super().__init__(policy)
        self.uses_dropout = not args.disable_dropout
        self.rollouts = Rollouts(policy, self.model, args, setting.state, setting.judges, setting.rows)
        self._new_tokens, self._functions = (
            args.max_completion_length,
            setting.judges.functions if setting.judges else (),
        )
        self.head_options = self.rollouts.sampling.head_options

    @property
    def group_size(self) -> int:
        return 1

    def size_of(self, row: Prompt) -> int:
        return len(row.ids)

    def load(self, largest: int) -> Load:
        group = largest + self.group_size * self._new_tokens
        return Load(largest + self._new_tokens, group * self.pace.rows, group, group, group * self.pace.rows)

    def other_weights(self) -> list[Tensor]:
        judging = [weight for each in self._functions if isinstance(each, ModelReward) for weight in each.weights]
        return judging + ([] if self.reference is None else self.reference.own_weights(self.policy))

    def identity(self) -> dict[str, str]:
        return super().identity() | ({} if self.reference is None else {"reference": self.reference.fingerprint})
