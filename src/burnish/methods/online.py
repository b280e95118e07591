"""What the methods that learn from the model's own samples share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from burnish.config.online import SamplingConfig
from burnish.data.prompts import Prompt
from burnish.lm.loading import ModelSource
from burnish.lm.policy import Policy
from burnish.lm.reference import Reference
from burnish.methods.base import PolicyMethod
from burnish.rollout.judging import Judges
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
        self.head_options = self.rollouts.sampling.head_options

    def identity(self) -> dict[str, str]:
        return super().identity() | ({} if self.reference is None else {"reference": self.reference.fingerprint})
