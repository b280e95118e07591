"""Online DPO (Guo et al., 2024): the rewards rank two fresh completions of every prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor

from burnish.config import OnlineDPOConfig
from burnish.data.prompts import Prompt
from burnish.data.tokenization import ProcessingClass
from burnish.models import ModelSource, Reference, ReferenceModule, TokenBatch
from burnish.rollout.groups import count_tokens
from burnish.trainers.base import Callbacks, Dataset, Optimizers
from burnish.trainers.online import OnlineTrainer, RewardFuncs
from burnish.trainers.preference_losses import LOSSES, PairLogRatios, preference_metrics
from burnish.utils.terms import Round, Step, Term, metric

Scores = tuple[Tensor, Tensor, dict[str, Term]]  # log-probs [targets], importance weights [targets], and their metrics


class OnlineDPOTrainer(OnlineTrainer[OnlineDPOConfig, Scores]):
    """DPO on two sampled completions of every `prompt`, ranked by the rewards. Tied pairs are skipped.

    `args` is an `OnlineDPOConfig`. `reward_funcs` is as for `GRPOTrainer`, and the other arguments are as for
    `DPOTrainer`.
    """

    method_id = "OnlineDPO"
    config_class = OnlineDPOConfig
    is_paired = True
    num_generations = _group_size = 2
    _reference: Reference

    def __init__(
        self, model: ModelSource, ref_model: ModelSource | None = None, reward_funcs: RewardFuncs = None,
        args: OnlineDPOConfig | None = None, data_collator: None = None, train_dataset: Dataset = None,
        eval_dataset: Dataset = None, processing_class: ProcessingClass | None = None,
        reward_processing_classes: object = None, peft_config: PeftConfig | None = None, compute_metrics: None = None,
        callbacks: Callbacks = None, optimizers: Optimizers = (None, None), **kwargs: Any,
    ) -> None:  # fmt: skip
        self._reference_source = ref_model
        self._reward_funcs, self._reward_tokenizers = reward_funcs, reward_processing_classes
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, processing_class, compute_metrics, callbacks,
            optimizers, peft_config=peft_config, **kwargs,
        )  # fmt: skip

    def prepare_steps(self, examples: Sequence[Prompt], round: Round) -> Iterator[Step[TokenBatch]]:
        groups, metrics = self._generator.generate(examples, round, 2)
        penalty = self.args.missing_eos_penalty or 0
        penalties = ([penalty * completion.is_truncated for completion in group.completions] for group in groups)
        groups = [replace(group, rewards=group.rewards - cost) for group, cost in zip(groups, penalties, strict=True)]
        self._generator.report(groups, round)
        ranked = [group for group in groups if not group.is_tied]
        sequences, sampling_logps = [], []
        for group in ranked:
            pair = [group.completions[index] for index in (-group.rewards).argsort()]
            sequences.append([group.prompt.sequence.with_completion(completion.ids) for completion in pair])
            sampling_logps.append(np.append(pair[0].logprobs, pair[1].logprobs))
        batches = self.make_micro_batches(sequences, round, sampling_per_token_logps=sampling_logps)
        for batch in batches:
            batch.extras["ref_per_token_logps"] = self._reference.logprobs(batch, **self._loss_head_options)
        metrics["skipped_pairs"] = len(groups) - len(ranked)
        metrics |= {"val/contain_eos_token": 1 - metrics["completions/clipped_ratio"], "beta": self.beta}
        if ranked:
            metrics["objective/scores"] = fmean(group.rewards.mean() for group in ranked)
            metrics["objective/scores_margin"] = fmean(abs(group.rewards[0] - group.rewards[1]) for group in ranked)
        counts = self.count_items([tokens for pair in sequences for tokens in pair]) | {"tokens": count_tokens(groups)}
        yield Step(batches, counts, metrics)

    def compute_scores(self, batch: TokenBatch, hidden: Tensor, **head_options: object) -> Scores:
        scores = self.model_wrapper.score_hidden(batch, hidden, **head_options, **self._loss_head_options)
        return scores.logprobs, *self._server_weights(batch, hidden, **head_options)

    def loss_terms(self, batch: TokenBatch, scores: Scores) -> dict[str, Term]:
        logprobs, token_weights, terms = scores
        pair_weights = (batch.sum_by_sequence(token_weights) / batch.lengths).view(-1, 2).prod(1)
        logps = batch.sum_by_sequence(logprobs).view(-1, 2)
        logratios = batch.sum_by_sequence(logprobs - batch.extras["ref_per_token_logps"]).view(-1, 2)
        # The lengths are 1 because TRL's online IPO loss does not divide by them.
        losses = LOSSES[self.args.loss_type](PairLogRatios(logratios, torch.ones_like(logratios), self.beta))
        terms |= preference_metrics(logps, self.beta * logratios)
        return terms | {
            "loss": Term((pair_weights * losses).sum(), per="pairs"),
            "objective/kl": metric(logratios / 2, per="pairs"),
            "objective/non_score_reward": metric(-self.beta * logratios / 2, per="pairs"),
            "objective/entropy": metric(-logps / 2, per="pairs"),
        }

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        parts = [means[name] for name in ("objective/scores", "objective/non_score_reward") if name in means]
        return means | {"objective/rlhf_reward": sum(parts)} if len(parts) == 2 else means

    @property
    def beta(self) -> float:
        """The present epoch's value of `args.beta`, whose last value holds from its epoch on."""
        return self.args.beta[min(int(self.state.epoch or 0), len(self.args.beta) - 1)]

    @property
    def _loss_head_options(self) -> dict[str, object]:
        return self._head_options | {"temperature": 1.0}  # TRL scores so too, as the loss has no ratio to the sampler.

    def _load_other_models(self) -> None:
        self._reference = Reference.of(self._policy, self.model_wrapper, self._reference_source)
        self.ref_model = ReferenceModule(self._reference)
