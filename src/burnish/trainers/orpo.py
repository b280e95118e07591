"""Odds ratio preference optimization (Hong et al., 2024): SFT on the chosen text, and a push from the rejected."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from peft import PeftConfig
from torch.nn.functional import logsigmoid

from burnish.config import ORPOConfig
from burnish.data.preference import DPOPreprocessor, Pair
from burnish.data.tokenization import ProcessingClass
from burnish.kernels.lm_head import TokenScores
from burnish.models import ModelSource, TokenBatch
from burnish.trainers import compat
from burnish.trainers.answers import AnswersMixin
from burnish.trainers.base import Callbacks, Dataset, Optimizers
from burnish.trainers.collators import ORPOCollator
from burnish.trainers.model_trainer import ComputeMetrics, DataCollator, LogitsFunction
from burnish.trainers.preference_losses import preference_metrics
from burnish.utils.terms import Round, Step, Term, metric


class ORPOTrainer(AnswersMixin[ORPOConfig, Pair, TokenScores]):
    """Odds ratio preference optimization on the same rows as DPO. It needs no reference model.

    `args` is an `ORPOConfig`, and the other arguments are as for `SFTTrainer`.
    """

    method_id = "ORPO"
    config_class = ORPOConfig
    preprocessor_class = DPOPreprocessor
    collator_class = ORPOCollator
    is_paired = True
    beta = compat.setting("beta")
    _unsupported_overrides = compat.TRAINER_METHODS + compat.PREFERENCE_METHODS

    def __init__(
        self, model: ModelSource, args: ORPOConfig | None = None, data_collator: DataCollator | None = None,
        train_dataset: Dataset = None, eval_dataset: Dataset = None, processing_class: ProcessingClass | None = None,
        model_init: None = None, callbacks: Callbacks = None, optimizers: Optimizers = (None, None),
        preprocess_logits_for_metrics: LogitsFunction | None = None, peft_config: PeftConfig | None = None,
        compute_metrics: ComputeMetrics | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, processing_class, compute_metrics, callbacks,
            optimizers, preprocess_logits_for_metrics=preprocess_logits_for_metrics, peft_config=peft_config,
            model_init=model_init, **kwargs,
        )  # fmt: skip

    def prepare_steps(self, examples: Sequence[Pair], round: Round) -> Iterator[Step[TokenBatch]]:
        # As in TRL, the likelihood covers the chosen text's prompt too, and the odds cover only the answers.
        pairs, masks = [], []
        for chosen, rejected in (pair.sequences for pair in examples):
            pairs.append((whole := chosen.with_loss_from(0), rejected))
            masks.append(np.append(chosen.loss_mask[whole.loss_mask], np.ones(rejected.num_loss_tokens)))
        batches = self.make_micro_batches(pairs, round, is_answer=masks)
        yield Step(batches, self.count_items([tokens for pair in pairs for tokens in pair]))

    def loss_terms(self, batch: TokenBatch, scores: TokenScores) -> dict[str, Term]:
        is_answer, is_chosen = batch.extras["is_answer"], batch.sequence_ids % 2 == 0
        mean_logps = (batch.sum_by_sequence(scores.logprobs * is_answer) / batch.sum_by_sequence(is_answer)).view(-1, 2)
        log_odds = mean_logps - (-mean_logps.clamp(max=-1e-12).expm1()).log()
        log_odds_ratio = log_odds[:, 0] - log_odds[:, 1]
        return preference_metrics(mean_logps, self.args.beta * mean_logps) | {
            "nll_loss": Term(-torch.where(is_chosen, scores.logprobs, 0).sum(), per="chosen_tokens"),
            "log_odds_ratio": Term(logsigmoid(log_odds_ratio).sum(), per="pairs", weight=-self.args.beta),
            "log_odds_chosen": metric(log_odds_ratio, per="pairs"),
        }
