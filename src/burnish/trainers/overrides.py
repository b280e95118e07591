"""The methods of transformers' `Trainer` that work on padded rows. Overriding one selects the padded path."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn
from transformers.utils import ModelOutput

from burnish.trainers.accelerator import Accelerator
from burnish.trainers.collators import Inputs
from burnish.trainers.padded import PaddedPath, as_scalar

LogitsFunction = Callable[..., Tensor]


class PaddedMixin:
    """Gives a trainer `compute_loss` and `training_step`, which a run calls only on the padded path."""

    accelerator: Accelerator
    loss_is_scaled_for_ga: bool | None = False  # as in transformers: whether `compute_loss` covers the whole step
    model_accepts_loss_kwargs = True  # as in transformers: whether it gets `num_items_in_batch`
    compute_loss_func: LogitsFunction | None = None
    _padded: PaddedPath

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        """Return the method's loss on padded `inputs`, which have TRL's columns, and optionally the model's outputs."""
        loss, outputs = self._padded.default_loss(model, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Tensor | None = None) -> Tensor:
        """Run the forward and backward pass of one padded micro-batch, and return its share of the step's loss."""
        with self.compute_loss_context_manager():
            loss = as_scalar(self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch), "compute_loss")
        has_step_count = num_items_in_batch is not None or self.compute_loss_func is not None
        if not (has_step_count if self.loss_is_scaled_for_ga is None else self.loss_is_scaled_for_ga):
            loss = loss / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()

    def compute_loss_context_manager(self) -> AbstractContextManager[object]:
        """Return the context of `compute_loss`. The weights are in the compute dtype, so there is no autocast."""
        return nullcontext()

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> AbstractContextManager[object]:
        """Return a context that changes nothing, for the same reason."""
        return nullcontext()

    @property
    def current_gradient_accumulation_steps(self) -> float:
        """The number of micro-batches per rank in the current step."""
        return self._padded.accumulation_steps

    def _prepare_inputs(self, inputs: Inputs) -> Inputs:
        return self._padded.to_device(inputs)

    def _backward(self, loss: Tensor) -> None:
        self._padded.backward(loss)
