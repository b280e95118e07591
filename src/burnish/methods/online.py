"""What the methods that learn from the model's own samples share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.config.online import SamplingConfig
from burnish.core.console import say
from burnish.core.method import Term
from burnish.data.prompts import Prompt
from burnish.lm.batch import TokenBatch
from burnish.lm.budget import Load
from burnish.lm.loading import ModelSource
from burnish.lm.policy import Policy
from burnish.lm.reference import Reference
from burnish.methods.base import PolicyMethod
from burnish.methods.importance import importance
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
        self.head_options, self._sampling_args = self.rollouts.sampling.head_options, args
        self.corrects = args.server_url is not None and args.vllm_importance_sampling_correction
        if self.corrects and self.rollouts.sampling.is_narrowed:
            self.corrects = False
            say(
                "With top_k, top_p, min_p or repetition_penalty, the server's log-probs are not the policy's, "
                "so there is no importance correction."
            )

    def weights(self, batch: TokenBatch, hidden: Tensor) -> tuple[Tensor, dict[str, Term]]:
        """For a loss that does not score samples as the sampler does: each token's weight, and the metrics."""
        if self._sampling_args.server_url is None:
            return torch.ones_like(batch.targets, dtype=torch.float32), {}
        with torch.no_grad():
            logprobs = self.model.score_hidden(batch, hidden, **self.rollouts.sampling.head_options).logprobs
        return importance(batch, logprobs, self._sampling_args, self.corrects)

    @property
    def group_size(self) -> int:
        return 1

    def load(self, largest: int) -> Load:
        group = largest + self.group_size * self._new_tokens
        cached = (0, 0) if self._sampling_args.server_url else (group, group * self.pace.rows)
        return Load(largest + self._new_tokens, group * self.pace.rows, group, *cached)

    def other_weights(self) -> list[Tensor]:
        judging = [weight for each in self._functions if isinstance(each, ModelReward) for weight in each.weights]
        return judging + ([] if self.reference is None else self.reference.own_weights())

    def identity(self) -> dict[str, str]:
        return super().identity() | ({} if self.reference is None else {"reference": self.reference.fingerprint})
