"""Distillation (Agarwal et al., 2024): match a teacher's distribution, on sampled completions or on given ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor, nn

from burnish.config import DistillationConfig
from burnish.data.prompts import Prompt
from burnish.kernels.head import LMHead
from burnish.models import ModelSource, ProcessingClass, Reference, ReferenceModule, TokenBatch
from burnish.trainers import compat
from burnish.trainers.base import Callbacks, Dataset, Optimizers
from burnish.trainers.collators import Unpadded
from burnish.trainers.model_trainer import TermsAndOutputs
from burnish.trainers.online import OnlineTrainer
from burnish.utils import InputError
from burnish.utils.seeds import derive_seed
from burnish.utils.terms import Round, Step, Term, metric

Scores = tuple[Tensor, Tensor, dict[str, Term]]  # weighted divergences [targets], entropies [targets], and metrics


class DistillationTrainer(OnlineTrainer[DistillationConfig, Scores]):
    """Teaches the model a teacher's distribution. A share `lmbda` of the completions is sampled, and the rest given."""

    method_id = "Distillation"
    config_class = DistillationConfig
    loss_is_scaled_for_ga = True
    beta = compat.setting("beta")
    _reference: Reference

    def __init__(
        self, model: ModelSource, teacher_model: ModelSource | None = None, args: DistillationConfig | None = None,
        train_dataset: Dataset = None, eval_dataset: Dataset = None, processing_class: ProcessingClass | None = None,
        callbacks: Callbacks = None, optimizers: Optimizers = (None, None), quantization_config: object = None,
        peft_config: PeftConfig | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        self._teacher = getattr(args, "teacher_model_name_or_path", None) if teacher_model is None else teacher_model
        super().__init__(
            model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, processing_class=processing_class,
            callbacks=callbacks, optimizers=optimizers, quantization_config=quantization_config,
            peft_config=peft_config, **kwargs,
        )  # fmt: skip

    def setup_models(self, meta: bool = False) -> None:
        if self._teacher is None:
            raise InputError("Distillation needs a teacher_model (--teacher_model_name_or_path).")
        super().setup_models(meta)

    def prepare_steps(self, examples: Sequence[Prompt], round: Round) -> Iterator[Step[TokenBatch]]:
        to_sample, sequences = [], []
        for index, prompt in enumerate(examples):
            is_on_policy = derive_seed(self.args.seed, "source", round.index, index) < self.args.lmbda * 2**63
            if is_on_policy or prompt.with_answer is None:
                to_sample.append(prompt)
            else:
                sequences.append(prompt.with_answer)
        sampling_logps = [np.full(tokens.num_loss_tokens, np.nan, np.float32) for tokens in sequences]
        metrics: dict[str, float] = {}
        if to_sample:
            groups, metrics = self._generator.generate(to_sample, round, 1)
            self._generator.report(groups, round)
            sequences += [group.prompt.sequence.with_completion(group.completions[0].ids) for group in groups]
            sampling_logps += [group.completions[0].logprobs for group in groups]
        singles = [[tokens] for tokens in sequences]
        batches = self.make_micro_batches(singles, round, sampling_per_token_logps=sampling_logps)
        counts = self.count_items(sequences)
        for batch in batches:
            batch.extras["num_items_in_batch"] = torch.tensor(counts["trained_tokens"])  # TRL's overrides read it.
        yield Step(batches, counts, metrics)

    def packed_terms(self, batch: TokenBatch, **score_options: object) -> dict[str, Term]:
        with self._reference.active() as teacher:
            (hidden,), head = teacher.read(batch), teacher.head
            # `.data` keeps the values that the head has now, after the block has put the teacher's own weights back.
            weight, bias = (None if tensor is None else tensor.data for tensor in (head.weight, head.bias))
        return super().packed_terms(batch, teacher=(hidden, replace(head, weight=weight, bias=bias)))

    def padded_terms(self, model: nn.Module, rows: Unpadded, **score_options: object) -> TermsAndOutputs:
        logits = rows.at_targets(self.teacher_model(**rows.model_inputs, use_cache=False).logits)
        return super().padded_terms(model, rows, teacher=(logits, LMHead()))

    def compute_scores(self, batch: TokenBatch, hidden: Tensor, **head_options: Any) -> Scores:
        teacher: tuple[Tensor, LMHead] = head_options.pop("teacher")
        options = head_options | self._head_options
        divergences, entropy = self.model_wrapper.divergence(hidden, *teacher, self.args.beta, **options)
        weights, terms = self._server_weights(batch, hidden, **head_options)
        return weights * divergences, entropy, terms

    def loss_terms(self, batch: TokenBatch, scores: Scores) -> dict[str, Term]:
        divergences, entropy, terms = scores
        loss = Term(divergences.sum(), per="trained_tokens")
        return terms | {"loss": loss, "entropy": metric(entropy, per="trained_tokens")}

    def _load_other_models(self) -> None:
        args, source = self.args, cast(ModelSource, self._teacher)
        revision = {} if args.teacher_model_revision is None else {"revision": args.teacher_model_revision}
        options = revision | (args.teacher_model_init_kwargs or {})
        self._reference = Reference.separate(self._policy, source, "teacher", options)
        self.teacher_model = ReferenceModule(self._reference)
