"""The padded path: micro-batches as TRL makes them, for overrides that need the ordinary model and its full logits.

Scaling follows transformers. `training_step` backpropagates a loss that is already divided by the accumulation steps,
and the ranks' gradients are averaged.
"""

from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, is_tensor, nn
from transformers.trainer_pt_utils import nested_concat, nested_numpify
from transformers.trainer_utils import EvalPrediction
from transformers.utils import ModelOutput

from burnish.data.sequence import TokenSequence
from burnish.models import Groups, TokenBatch
from burnish.trainers.collators import Collator, Inputs
from burnish.trainers.compat import is_overridden
from burnish.training.loaders import Collated
from burnish.utils import InputError, RunError
from burnish.utils.modules import override_attributes, preserve_modes
from burnish.utils.terms import Backward, Round, Step, Term, weighted_loss

if TYPE_CHECKING:
    from burnish.trainers.model_trainer import ModelTrainer

_STEP_EXTRAS = ("kl", "expert_choices", "from_step", "teachers")  # No collator can supply these.


@dataclass(frozen=True)
class PaddedBatch:
    """A micro-batch of the padded path, with the `inputs` that `compute_loss` gets."""

    inputs: Inputs
    packed: TokenBatch  # the micro-batch before it was collated
    counts: Mapping[str, float]  # of the whole step
    round: Round


class PaddedPath:
    """Runs a trainer's micro-batches through its `training_step` and `compute_loss`."""

    def __init__(self, trainer: "ModelTrainer[Any, Any, Any]", collator: Collator) -> None:
        self._trainer, self.collator, self._ranks = trainer, collator, trainer.model_wrapper.mesh.data
        # A subclass may set the flag for its own `compute_loss`, which does not change what `super()` returns.
        method: Any = next(cls for cls in type(trainer).__mro__ if "loss_terms" in vars(cls))
        self._default_covers_step = method.loss_is_scaled_for_ga is not False
        self._current: PaddedBatch | None = None
        self._backward: Backward | None = None
        self._has_called_backward = False
        self._terms: dict[str, Term] = {}  # what `default_loss` found for the current micro-batch
        self._predictions: dict[tuple[int, ...], Any] = {}  # logits and labels, by round, first example and rank
        self.is_predicting = False
        self.predictions: tuple[Any, Any] = (None, None)  # the logits and labels of all ranks, for `predict`

    @property
    def accumulation_steps(self) -> float:
        """The micro-batches of the current step, for every rank."""
        return 1 if self._current is None else self._current.counts["micro_batches"] / self._ranks.size

    @contextmanager
    def predicting(self, is_predicting: bool) -> Iterator[None]:
        """Keep the logits and labels of the block's evaluation in `predictions`."""
        self.is_predicting = is_predicting
        try:
            yield
        finally:
            self.is_predicting, self.predictions, self._predictions = False, (None, None), {}

    def local_parts(self, count: int, round: Round) -> list[tuple[slice, bool]]:
        """Cut `count` examples by the per-device batch size, and return this rank's parts as (slice, is_dummy)."""
        args, ranks = self._trainer.args, self._ranks
        size = args.per_device_train_batch_size if round.training else args.per_device_eval_batch_size
        parts = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        local = [(part, False) for part in parts[ranks.rank :: ranks.size]]
        if len(local) * ranks.size < len(parts):  # All ranks make as many calls, because an override may gather.
            local.append((parts[-1], True))
        return local

    def split(self, groups: Groups, round: Round) -> list[TokenBatch]:
        """Return this rank's micro-batches, which share no prefixes."""
        device = self._trainer.model_wrapper.runner.device
        return [
            replace(TokenBatch.from_groups(groups, part, device, False), is_dummy=is_dummy)
            for part, is_dummy in self.local_parts(len(groups), round)
        ]

    def unpad_step(self, loaded: Sequence[Any]) -> Step[TokenBatch]:
        """Return the step of some `Collated` batches. `pad_step` counts their tokens."""
        batches = []
        for index, batch in enumerate(loaded):
            if missing := [name for name in self.collator.required if not is_tensor(batch.inputs.get(name))]:
                raise InputError(f"The batches of your data loader need the column {missing[0]!r}, as a tensor.")
            packed = self.collator.uncollate(self.to_device(batch.inputs)).batch
            batches.append(replace(packed, groups=slice(index, index + 1), is_dummy=batch.is_dummy))
        return Step(batches, {})

    def pad_step(self, step: Step[TokenBatch], examples: Sequence[object], round: Round) -> Step[PaddedBatch]:
        """Collate a step's micro-batches, with the user's `data_collator` if there is one."""
        trainer, counts = self._trainer, dict(step.counts)
        local_counts: Counter[str] = Counter()
        batches = []
        for batch in step.batches:
            inputs = self._collate(batch, examples[batch.groups])
            batches.append(PaddedBatch(inputs, batch, counts, round))
            if not batch.is_dummy:
                local_counts.update(micro_batches=1, sequences=len(batch.sequences))
                # A user's collator or loader decides which tokens are trained.
                if trainer._data_collator is not None or isinstance(examples[0], Collated):
                    local_counts.update(self._count(inputs, batch))
        by_rank = self._ranks.all_gather_object(local_counts)
        counts |= {name: sum(local[name] for local in by_rank) for name in by_rank[0]} | {"processes": len(by_rank)}
        exposes_grads = is_overridden(trainer, "training_step")
        return Step(batches, counts, step.metrics, step.dummy_batches, exposes_grads, substeps=len(batches))

    def run_batch(self, batch: PaddedBatch, backward: Backward | None) -> dict[str, Term]:
        """Return the loss that the trainer's methods give, and the metrics if they called the default loss."""
        trainer = self._trainer
        inputs = self.to_device(batch.inputs)
        num_tokens = len(batch.packed.sequences) * batch.packed.longest
        self._current, self._backward, self._has_called_backward, self._terms = batch, backward, False, {}
        try:
            with trainer.model_wrapper.runner.unpacked_forward(num_tokens):
                loss = self._evaluate(batch, inputs) if backward is None else self._train(batch, inputs, backward)
            return {name: replace(term, weight=0) for name, term in self._terms.items()} | {"loss": loss}
        finally:
            self._current, self._backward, self._terms = None, None, {}

    def default_loss(self, model: nn.Module, inputs: Inputs, num_items: Tensor | None) -> tuple[Tensor, ModelOutput]:
        """Return the method's own loss and the model's outputs: what `compute_loss` does unless it is overridden."""
        trainer, is_training = self._trainer, self._backward is not None
        if missing := [name for name in self.collator.required if name not in inputs]:
            raise InputError(f"{type(trainer).__name__}'s loss needs the column {missing[0]!r}, which the batch lacks.")
        unpadded = self.collator.uncollate(inputs)
        if self._current is not None:
            extras = self._current.packed.extras
            unpadded.batch.extras.update({name: extras[name] for name in _STEP_EXTRAS if name in extras})
        terms, outputs = trainer.padded_terms(model, unpadded)
        self._terms = {name: replace(term, total=term.total.detach()) for name, term in terms.items()}
        counts, scale = self._own_counts(unpadded.batch.sequences), 1.0
        # As in transformers, SFT's loss is the mean of this micro-batch unless it gets the step's count.
        if self._current is not None and is_training and (num_items is not None or "labels" not in inputs):
            counts = dict(self._current.counts)
            scale = self._ranks.size * (1 if self._default_covers_step else self.accumulation_steps)
        if num_items is not None and ("labels" in inputs or trainer._divides_by_num_items):
            counts["trained_tokens"] = float(num_items)
        loss = weighted_loss(terms, counts)
        if trainer.compute_loss_func is not None:
            del self._terms["loss"]
            own = trainer.compute_loss_func(outputs, inputs["labels"], num_items_in_batch=num_items)
            aux_loss = weighted_loss({name: term for name, term in terms.items() if name != "loss"}, counts)
            loss = as_scalar(own, "compute_loss_func") + (0 if aux_loss is None else aux_loss)
        # Without a trained token, the loss is a zero that still has a graph.
        outputs["loss"] = outputs.logits[:0].sum() if loss is None else loss * scale
        return outputs["loss"], outputs

    def backward(self, loss: Tensor) -> None:
        """Backpropagate as `accelerator.backward` does."""
        if self._backward is None:
            raise InputError("accelerator.backward works only inside training_step.")
        if not loss.requires_grad:
            raise RunError("The loss has no gradient. Compute it from the model's outputs, without detach() or item().")
        self._has_called_backward = True
        self._backward({"loss": Term(as_scalar(loss, "compute_loss"), per="processes")})

    def pop_metrics(self) -> dict[str, float]:
        """Return `compute_metrics` of all ranks' predictions in this evaluation, in the order of the examples."""
        if not self._keeps_logits:
            return {}
        gathered = ChainMap(*self._ranks.all_gather_object(self._predictions))
        self._predictions = {}
        parts = zip(*(gathered[position] for position in sorted(gathered)), strict=True)
        logits, labels = (None if part[0] is None else reduce(nested_concat, part) for part in parts)  # It pads.
        self.predictions = (logits, labels) if self.is_predicting else (None, None)
        if self._trainer.compute_metrics is None:
            return {}
        metrics = self._trainer.compute_metrics(EvalPrediction(logits, labels))
        return {name.removeprefix("eval_"): np.asarray(value).tolist() for name, value in metrics.items()}

    def to_device(self, inputs: Mapping[str, Any]) -> Inputs:
        """Return the inputs with their tensors on the model's device."""
        device = self._trainer.model_wrapper.runner.device
        return {name: value.to(device, copy=True) if is_tensor(value) else value for name, value in inputs.items()}

    @property
    def _keeps_logits(self) -> bool:
        is_wanted = self.is_predicting or self._trainer.compute_metrics is not None
        return is_wanted and not self._trainer.args.prediction_loss_only

    def _train(self, batch: PaddedBatch, inputs: Inputs, backward: Backward) -> Term:
        trainer, model = self._trainer, self._trainer.model
        num_items = self._num_items(inputs, batch.counts)
        # Overrides read `model.training` and call `model.train()`, so `disable_dropout` cannot rest on the mode alone.
        dropouts = [module for module in model.modules() if isinstance(module, nn.Dropout) and not module.training]
        with preserve_modes(model), override_attributes(dropouts, p=0.0):
            model.training = True
            loss = trainer.training_step(model, inputs, num_items)
        if not self._has_called_backward and backward.scale != self._ranks.size:
            raise RunError("With fp16 or several processes, training_step must call self.accelerator.backward(loss).")
        return Term(as_scalar(loss, "training_step").detach(), per="processes")

    def _evaluate(self, batch: PaddedBatch, inputs: Inputs) -> Term:
        """Return the micro-batch's mean loss, weighted so that the whole evaluation is pooled as on the packed path."""
        trainer, counts = self._trainer, self._count(inputs, batch.packed)
        num_items = self._num_items(inputs, counts)
        model, labels = trainer.model, inputs.get("labels", inputs.get("input_ids"))
        if not self._keeps_logits:
            loss = trainer.compute_loss(model, inputs, num_items_in_batch=num_items)
        else:
            loss, outputs = trainer.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=num_items)
            self._record_predictions(batch, outputs["logits"] if isinstance(outputs, Mapping) else outputs, labels)
        per = "trained_tokens" if self._default_covers_step else "sequences"
        per = self._terms["loss"].per if "loss" in self._terms else per
        return Term(as_scalar(loss, "compute_loss") * (counts | {"sequences": len(batch.packed.sequences)})[per], per)

    def _record_predictions(self, batch: PaddedBatch, logits: Tensor, labels: Tensor | None) -> None:
        if (preprocess := self._trainer.preprocess_logits_for_metrics) is not None:
            logits = preprocess(logits, labels)
        if not batch.packed.is_dummy:
            position = batch.round.index, batch.packed.groups.start, self._ranks.rank
            self._predictions[position] = nested_numpify(logits), None if labels is None else nested_numpify(labels)

    def _collate(self, batch: TokenBatch, examples: Sequence[object]) -> Inputs:
        if examples and isinstance(examples[0], Collated):
            return dict(examples[0].inputs)
        if self._trainer._data_collator is None:
            return self.collator.collate(batch, examples)
        is_scored = "ref_logps" in batch.extras
        features: list[Inputs] = [row for example in examples for row in self.collator.features(example, is_scored)]
        inputs = self._trainer._data_collator(features)
        if not isinstance(inputs, Mapping):
            raise InputError(f"data_collator must return a dict of tensors, not a {type(inputs).__name__}.")
        return dict(inputs)

    def _count(self, inputs: Inputs, batch: TokenBatch) -> dict[str, float]:
        """Count in the collated inputs if they have the usual columns, and otherwise in the examples."""
        is_usual = self._trainer._data_collator is not None and all(name in inputs for name in self.collator.required)
        return self._own_counts((self.collator.uncollate(inputs).batch if is_usual else batch).sequences)

    def _own_counts(self, sequences: Sequence[TokenSequence]) -> dict[str, float]:
        return self._trainer.count_items(sequences) | {"routed_tokens": sum(map(len, sequences))}

    def _num_items(self, inputs: Inputs, counts: Mapping[str, float]) -> Tensor | None:
        is_wanted = "labels" in inputs and (self._trainer.model_accepts_loss_kwargs or self._trainer.compute_loss_func)
        return inputs["labels"].new_tensor(int(counts["trained_tokens"])) if is_wanted else None


def as_scalar(loss: object, method: str) -> Tensor:
    """Return the loss that a user's `method` gave as a tensor without dimensions, or raise a clear error."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        actual = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise RunError(f"{method} must return the loss as a scalar tensor, not {actual}.")
    return loss.reshape(())
