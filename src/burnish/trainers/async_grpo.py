"""GRPO whose sampling overlaps its updates. The lag is a function of the round, so timing changes no weight."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor
from transformers.trainer_utils import TrainOutput

from burnish.config import AsyncGRPOConfig
from burnish.data.prompts import Prompt
from burnish.data.tokenization import ProcessingClass, TextTokenizer
from burnish.distributed import TensorShard, to_local
from burnish.models import ModelSource, TokenBatch, Workload
from burnish.rollout.ahead import AheadGenerator, why_no_overlap
from burnish.rollout.environments import EnvironmentFactory
from burnish.rollout.groups import ScoredGroups
from burnish.rollout.requests import Completion, Sampler
from burnish.rollout.tool_calls import Tool
from burnish.rollout.weight_history import WeightHistory
from burnish.trainers import compat
from burnish.trainers.base import Callbacks, Dataset, Optimizers
from burnish.trainers.grpo import GRPOTrainer, LossesAndMetrics
from burnish.trainers.importance_sampling import expected_score, importance_weights
from burnish.trainers.online import RewardFuncs
from burnish.trainers.padded import PaddedBatch
from burnish.training.data_order import DataOrder
from burnish.utils import InputError
from burnish.utils.hardware import shares_host_memory, total_memory
from burnish.utils.terms import Backward, Round, Step, Term, metric

_REPLICAS_SHARE = 8  # The samplers' own weights may take one in so many of an accelerator's bytes.


class ScoresWithTop(NamedTuple):
    """The scores of the sampled tokens, with those that `score_centering` needs."""

    logprobs: Tensor
    entropy: Tensor
    top_logprobs: Tensor  # [targets, num_sampler_logprobs], of the tokens that were likeliest for the sampler


class AsyncGRPOTrainer(GRPOTrainer):
    """GRPO that samples the next rounds while it trains on the present one.

    A round is sampled with weights that are up to `max_staleness` steps old. With 0, this is `GRPOTrainer`. `args` is
    an `AsyncGRPOConfig`, and the other arguments are as for `GRPOTrainer`, but there is no `rollout_func`.
    """

    method_id = "AsyncGRPO"
    config_class = AsyncGRPOConfig
    args: AsyncGRPOConfig
    _unsupported_overrides = GRPOTrainer._unsupported_overrides + compat.ASYNC_METHODS

    def __init__(
        self, model: ModelSource, reward_funcs: RewardFuncs = None, args: AsyncGRPOConfig | None = None,
        train_dataset: Dataset = None, processing_class: ProcessingClass | None = None, callbacks: Callbacks = None,
        optimizers: Optimizers = (None, None), peft_config: PeftConfig | None = None,
        tools: Iterable[Tool] | None = None, environment_factory: EnvironmentFactory = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        compat.check_arguments(self, {"rollout_func": kwargs.pop("rollout_func", None)})
        super().__init__(
            model, reward_funcs, args, train_dataset, processing_class=processing_class, callbacks=callbacks,
            optimizers=optimizers, peft_config=peft_config, tools=tools, environment_factory=environment_factory,
            **kwargs,
        )  # fmt: skip

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._ahead is not None:
                self._ahead.stop()

    # Sampling ahead

    @property
    def _ahead(self) -> AheadGenerator | None:
        """The generator, while a run samples ahead with it."""
        generator = getattr(self, "_generator", None)
        return generator if isinstance(generator, AheadGenerator) and generator.history is not None else None

    def _make_generator(self, sampler: Sampler) -> None:
        args = self.args
        if not args.is_stale:
            super()._make_generator(sampler)
            return
        # A reward function that pads or truncates would change a shared tokenizer under the sampler's threads.
        text = TextTokenizer(deepcopy(self.processing_class), args.chat_template_kwargs)
        self._generator = generator = AheadGenerator(*self._generator_arguments(sampler, text))
        if args.server_url and args.vllm_importance_sampling_correction and generator.sampling.truncates_distribution:
            cause = "With top_k, top_p, min_p or repetition_penalty, a server's log-probs cannot correct stale samples"
            raise InputError(f"{cause}. Leave those out, or use the built-in sampler.")
        if self._centers_scores:
            generator.sampling = replace(generator.sampling, top_logprobs=args.num_sampler_logprobs)

    def _make_order(self) -> DataOrder[Prompt]:
        if self.args.is_stale != isinstance(self._generator, AheadGenerator):
            raise InputError("max_staleness cannot change to or from 0 once the trainer is made. Set it in the config.")
        order = super()._make_order()
        if isinstance(self._generator, AheadGenerator):
            self._generator.start(self.model_wrapper, self._rounds_in_flight)
        return order

    def _sample_groups(self, prompts: Sequence[Prompt], round: Round, size: int) -> ScoredGroups:
        if self._ahead is None or not round.training:
            return super()._sample_groups(prompts, round, size)
        steps = self.batch_schedule.steps
        rounds = self._order.upcoming(round.index * steps)
        return self._ahead.take(takewhile(lambda pair: pair[0].index * steps < self.state.max_steps, rounds), size)

    def prepare_steps(self, examples: Sequence[Prompt], round: Round) -> Iterator[Step[TokenBatch]]:
        steps = self.batch_schedule.steps
        lag = (round.index - self.args.sampled_after(round.index)) * steps
        for number, step in enumerate(super().prepare_steps(examples, round)):
            staleness = dict.fromkeys(("sample/staleness_mean", "sample/staleness_max"), float(lag + number))
            yield replace(step, metrics=step.metrics | staleness) if round.training else step

    def run_batch(self, batch: TokenBatch | PaddedBatch, backward: Backward | None) -> dict[str, Term]:
        if (ahead := self._ahead) is None:
            return super().run_batch(batch, backward)
        try:
            ahead.cores.take()
            return super().run_batch(batch, backward)
        finally:
            ahead.cores.give_back()

    @property
    def _rounds_in_flight(self) -> int:
        args, device = self.args, self._policy.device
        if args.server_url or why_no_overlap(self.model_wrapper, args):
            return 1
        count = min(args.lag + 1, args.max_concurrent_rollouts // args.completions_per_round)
        if not shares_host_memory(device):
            count = min(count, total_memory(device) // _REPLICAS_SHARE // max(self._trained_copy.nbytes, 1))
        return max(count, 1)

    @property
    def _trained_copy(self) -> Tensor:
        """A stand-in for one copy of the trained weights."""
        size = sum(to_local(weight).numel() for weight in self.model.parameters() if weight.requires_grad)
        return torch.empty(size, dtype=self._policy.dtype, device="meta")

    def _other_weights(self) -> list[Tensor]:
        is_on_host = shares_host_memory(self._policy.device)
        copies = WeightHistory.length(self.args) if is_on_host else self._rounds_in_flight
        return super()._other_weights() + ([self._trained_copy] * copies if self.args.is_stale else [])

    def _workload(self, largest: int, longest: int) -> Workload:
        overlaps = self.args.is_stale and not (self.args.server_url or why_no_overlap(self.model_wrapper, self.args))
        return replace(super()._workload(largest, longest), samplers=self._rounds_in_flight if overlaps else 0)

    def checkpoint_identity(self) -> dict[str, str]:
        lag = f"{self.args.lag} with new weights every {self.args.sync_rounds}"
        return super().checkpoint_identity() | {"rounds sampled ahead": lag}

    def checkpoint_shards(self) -> dict[str, TensorShard]:
        history = self._ahead and self._ahead.history
        round = self.state.global_step // self.batch_schedule.steps
        return super().checkpoint_shards() | (history.shards(round) if history else {})

    # Correcting for staleness

    @property
    def _samples_from_other_policy(self) -> bool:
        return self.args.is_stale or super()._samples_from_other_policy

    @property
    def _centers_scores(self) -> bool:
        return self.args.score_centering and self.args.weights_tokens

    def _sampler_extras(self, completions: Sequence[Completion]) -> dict[str, list[np.ndarray]]:
        extras: dict[str, list[Any]] = super()._sampler_extras(completions)
        if self._centers_scores:
            extras["sampling_top_ids"] = [completion.top_ids for completion in completions]
            extras["sampling_top_logps"] = [completion.top_logprobs for completion in completions]
        return extras

    def compute_scores(self, batch: TokenBatch, hidden: Tensor, **head_options: Any) -> Any:
        scores = super().compute_scores(batch, hidden, **head_options)
        if "sampling_top_ids" not in batch.extras:
            return scores
        # Two tokens' log-probs differ as their logits do, so no second softmax is needed.
        head = replace(self.model_wrapper.head, **head_options, **self._head_options)
        logits = head.logits_of(hidden, torch.cat([batch.targets[:, None], batch.extras["sampling_top_ids"]], dim=1))
        return ScoresWithTop(scores.logprobs, scores.entropy, scores.logprobs[:, None] + logits[:, 1:] - logits[:, :1])

    def _policy_losses(self, batch: TokenBatch, scores: Any, old_logps: Tensor) -> LossesAndMetrics:
        if not self.args.weights_tokens:
            return super()._policy_losses(batch, scores, old_logps)
        if self._centers_scores:
            losses, terms = super()._policy_losses(batch, scores, old_logps)
            sampler_probs = batch.extras["sampling_top_logps"].exp()
            expected = expected_score(scores.top_logprobs, sampler_probs, self.args)
            losses = losses + batch.extras["advantages"][batch.sequence_ids] * (expected - expected.detach())
            return losses, terms | {"sampling/sampler_mass": metric(sampler_probs, per="computed_tokens")}
        # As in TRL, PPO's ratio is then taken to the sampler, and the weights only bound it.
        logps = scores.logprobs
        weights, terms = importance_weights(batch, logps, self.args, True)
        logratios = logps - batch.extras["sampling_per_token_logps"]
        losses, metrics = self._ratio_losses(batch, logps, logratios)
        return losses * torch.where(weights > 0, weights / logratios.detach().exp(), 0), terms | metrics
