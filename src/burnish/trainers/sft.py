"""Supervised fine-tuning: the negative log-likelihood of the trained tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

from peft import PeftConfig

from burnish.config import SFTConfig
from burnish.data.sft import Formatter, SFTExample, SFTPreprocessor
from burnish.data.tokenization import ProcessingClass
from burnish.kernels.lm_head import TokenScores
from burnish.models import ModelSource, TokenBatch
from burnish.trainers.base import Callbacks, Dataset, OptimizerClass, Optimizers
from burnish.trainers.model_trainer import ComputeMetrics, DataCollator, LogitsFunction
from burnish.trainers.unprepared import UnpreparedMixin
from burnish.utils import InputError, logger
from burnish.utils.terms import Round, Step, Term, metric


class SFTTrainer(UnpreparedMixin):
    """Supervised fine-tuning on rows of `text`, `messages`, `prompt` with `completion`, or `input_ids`.

    `model` is a Hub name, a folder or a loaded model, and `args` is an `SFTConfig`. A dataset is a file, a folder, a
    Hub name, a `datasets` object or any iterable of rows. `eval_dataset` may also be a dict of named sets.
    `processing_class` is the tokenizer or the processor, by default the model's own. With a `peft_config`, an adapter
    is trained. `formatting_func` turns any other row into text.

    `data_collator` and `compute_loss_func` make the run use padded batches and full logits, which is slower.
    `compute_metrics` does the same to evaluation. The other arguments mean what they do in TRL.
    """

    method_id = "SFT"
    config_class = SFTConfig
    preprocessor_class = SFTPreprocessor
    loss_is_scaled_for_ga = None  # It is whenever it gets `num_items_in_batch`.

    def __init__(
        self, model: ModelSource, args: SFTConfig | None = None, data_collator: DataCollator | None = None,
        train_dataset: Dataset = None, eval_dataset: Dataset = None, processing_class: ProcessingClass | None = None,
        compute_loss_func: LogitsFunction | None = None, compute_metrics: ComputeMetrics | None = None,
        callbacks: Callbacks = None, optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: OptimizerClass | None = None,
        preprocess_logits_for_metrics: LogitsFunction | None = None, quantization_config: object = None,
        peft_config: PeftConfig | None = None, formatting_func: Formatter | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        if compute_loss_func is not None and args is not None and args.label_smoothing_factor:
            raise InputError("compute_loss_func replaces the loss, so it must do the label smoothing itself.")
        if compute_loss_func is not None and getattr(args, "loss_type", None) == "dft":
            logger.warning("compute_loss_func replaces the loss, so loss_type='dft' has no effect.")
        self.compute_loss_func, self._preprocessor_options = compute_loss_func, {"formatting_func": formatting_func}
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, processing_class, compute_metrics, callbacks,
            optimizers, optimizer_cls_and_kwargs, preprocess_logits_for_metrics, quantization_config, peft_config,
            **kwargs,
        )  # fmt: skip

    def prepare_steps(self, examples: Sequence[SFTExample], round: Round) -> Iterator[Step[TokenBatch]]:
        sequences = [tokens for example in examples for tokens in example]  # With packing, an example holds several.
        groups: Sequence[SFTExample] = examples
        if not self._is_padded(round):  # Sorted by their tokens, neighbors share the longest prefixes.
            groups = [[tokens] for tokens in sorted(sequences, key=lambda tokens: tokens.ids.tobytes())]
        yield Step(self.make_micro_batches(groups, round), self.count_items(sequences))

    def loss_terms(self, batch: TokenBatch, scores: TokenScores) -> dict[str, Term]:
        losses = -scores.logprobs
        if self.args.loss_type == "dft":  # Dynamic fine-tuning weights a token by its probability.
            losses = losses * scores.logprobs.detach().exp()
        elif smoothing := self.args.label_smoothing_factor:
            losses = (1 - smoothing) * losses - smoothing * scores.mean_logprob
        return {
            "loss": Term(losses.sum(), per="trained_tokens"),
            "entropy": metric(scores.entropy, per="trained_tokens"),
            "mean_token_accuracy": metric(scores.correct, per="trained_tokens"),
        }
