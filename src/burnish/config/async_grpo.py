"""The settings of GRPO whose sampling runs ahead of its updates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from burnish.config.online import Correction, GRPOConfig, Seconds
from burnish.config.settings import Count, Index, NonNegative, Positive, option
from burnish.config.training import Schedule
from burnish.utils import InputError

Staleness = Annotated[Index, Field(le=1024)]
TopLogprobs = Annotated[Index, Field(le=256)]


@dataclass(kw_only=True)
class AsyncGRPOConfig(GRPOConfig):
    """The settings of asynchronous GRPO. Where TRL's asynchronous trainer has another default, this has it too."""

    resume_safe_fields = GRPOConfig.resume_safe_fields | {"max_concurrent_rollouts", "rollout_worker_timeout"}
    lr_scheduler_type: Schedule = option("constant", "The learning rate schedule.")
    logging_steps: Positive = option(1, "The number of steps between logs, or a fraction of the run if below 1.")
    max_completion_length: Count = option(2048, "The most tokens in a completion, with all its turns and results.")
    token_budget: Count | None = option(None, "Another name for micro_batch_tokens.")

    max_staleness: Staleness = option(4, "A round is sampled with the weights of up to this many steps before it.")
    weight_sync_steps: Count = option(1, "The sampler gets new weights every this many steps.")
    max_concurrent_rollouts: Count = option(
        512, "The most episodes that are sampled at once. A round is never split, so at least one round's run together."
    )
    rollout_worker_timeout: Seconds = option(300.0, "The run fails if sampling makes no progress for so many seconds.")

    vllm_server_timeout: Seconds = option(1800.0, "The seconds to wait for a server that is starting or is down.")
    vllm_importance_sampling_correction: bool = option(
        True, "Weight the loss by the importance ratio: a token's probability in the policy over that in the sampler."
    )
    vllm_importance_sampling_mode: Correction = option(
        "token_mask", "Take the importance ratio per token or per sequence, and mask or truncate it outside its bounds."
    )
    vllm_importance_sampling_clip_min: NonNegative | None = option(0.5, "The lower bound of the importance ratio.")
    vllm_importance_sampling_clip_max: Positive | None = option(5.0, "The upper bound of the importance ratio.")
    score_centering: bool = option(
        True, "Correct stale samples by subtracting the mean importance-weighted gradient, in place of PPO's clipping."
    )
    num_sampler_logprobs: TopLogprobs = option(8, "How many of the likeliest tokens score_centering uses.")

    @property
    def server_url(self) -> str | None:
        """The vLLM server's URL, or None. A base URL is enough, since TRL's asynchronous trainer has no `use_vllm`."""
        return self.vllm_server_base_url or super().server_url

    @property
    def sync_rounds(self) -> int:
        """Return the number of rounds that are sampled with the same weights."""
        return math.ceil(self.weight_sync_steps / self.steps_per_round)

    @property
    def lag(self) -> int:
        """Return how many rounds before its own a round can be sampled."""
        return self.max_staleness // self.steps_per_round - (self.sync_rounds - 1)

    @property
    def is_stale(self) -> bool:
        return self.max_staleness >= self.steps_per_round

    @property
    def weights_tokens(self) -> bool:
        """Return whether stale samples are corrected token by token."""
        is_by_token = self.vllm_importance_sampling_mode.startswith("token") and self.loss_type != "vespo"
        return self.is_stale and self.vllm_importance_sampling_correction and is_by_token

    def sampled_after(self, round: int) -> int:
        """Return the number of rounds on which the weights that sample a round have been trained."""
        return max(round - self.lag, 0) // self.sync_rounds * self.sync_rounds

    def check(self) -> None:
        self.micro_batch_tokens = self.token_budget or self.micro_batch_tokens
        super().check()
        if self.lag < 0:
            needed = (self.sync_rounds - 1) * self.steps_per_round
            raise InputError(f"weight_sync_steps={self.weight_sync_steps} needs a max_staleness of at least {needed}.")
        if (self.vllm_importance_sampling_clip_min or 0) >= (self.vllm_importance_sampling_clip_max or math.inf):
            raise InputError("vllm_importance_sampling_clip_min must lie below vllm_importance_sampling_clip_max.")
        if self.score_centering and not self.num_sampler_logprobs:
            raise InputError("score_centering needs a num_sampler_logprobs of at least 1.")

    def notices(self) -> Iterator[str]:
        yield from super().notices()
        if self.max_staleness and not self.is_stale:
            yield f"A round has {self.steps_per_round} steps, more than max_staleness, so nothing overlaps."
        if self.score_centering and self.is_stale and not self.weights_tokens:
            yield "score_centering has no effect, because the importance weights are not those of single tokens."
        if self.is_stale and self.max_concurrent_rollouts < self.completions_per_round:
            yield f"A round is sampled whole, so {self.completions_per_round} episodes run at once."
