"""What the methods that learn from the model's own samples share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.config.online import SamplingConfig
from burnish.data.prompts import Prompt
from burnish.methods.base import PolicyMethod
from burnish.methods.importance import importance
from burnish.models.batch import TokenBatch
from burnish.models.loading import ModelSource
from burnish.models.planner import Workload
from burnish.models.policy import Policy
from burnish.models.reference import Reference
from burnish.rollout.generator import RolloutGenerator
from burnish.rollout.rewards import RewardFunctions, RewardModelFunction
from burnish.utils.logging import get_logger
from burnish.utils.terms import Term

logger = get_logger(__name__)


@dataclass(frozen=True)
class Setting:
    """What a trainer gives such a method beside the policy and the config."""

    state: Any
    rows: Sequence[Prompt]
    reward_functions: RewardFunctions | None = None
    reference: ModelSource | None = None  # or teacher


class OnlineMethod(PolicyMethod[Prompt]):
    reference: Reference | None = None

    def __init__(self, policy: Policy, args: SamplingConfig, setting: Setting) -> None:
        super().__init__(policy)
        self.uses_dropout = not args.disable_dropout
        self.generator = RolloutGenerator(
            policy, self.model, args, setting.state, setting.reward_functions, setting.rows
        )
        self._new_tokens, self._functions = (
            args.max_completion_length,
            setting.reward_functions.functions if setting.reward_functions else (),
        )
        self.head_options, self._sampling_args = self.generator.sampling.head_options, args
        self.corrects = args.server_url is not None and args.vllm_importance_sampling_correction
        if self.corrects and self.generator.sampling.truncates_distribution:
            self.corrects = False
            logger.info(
                "With top_k, top_p, min_p or repetition_penalty, the server's log-probs are not the policy's, "
                "so there is no importance correction."
            )

    def weights(self, batch: TokenBatch, hidden: Tensor) -> tuple[Tensor, dict[str, Term]]:
        """For a loss that does not score samples as the sampler does: each token's weight, and the metrics."""
        if self._sampling_args.server_url is None:
            return torch.ones_like(batch.targets, dtype=torch.float32), {}
        with torch.no_grad():
            logprobs = self.model.score_hidden(batch, hidden, **self.generator.sampling.head_options).logprobs
        return importance(batch, logprobs, self._sampling_args, self.corrects)

    @property
    def group_size(self) -> int:
        return 1

    def load(self, largest: int) -> Workload:
        group = largest + self.group_size * self._new_tokens
        cached = (0, 0) if self._sampling_args.server_url else (group, group * self.batch_schedule.examples)
        return Workload(largest + self._new_tokens, group * self.batch_schedule.examples, group, *cached)

    def other_weights(self) -> list[Tensor]:
        judging = [
            weight for each in self._functions if isinstance(each, RewardModelFunction) for weight in each.weights
        ]
        return judging + ([] if self.reference is None else self.reference.extra_weights())

    def identity(self) -> dict[str, str]:
        return super().identity() | ({} if self.reference is None else {"reference": self.reference.fingerprint})
