"""The functions of `trl.models.utils` that scripts call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from burnish.models.reference import create_reference_model

__all__ = ["create_reference_model", "unwrap_model_for_generation"]


@contextmanager
def unwrap_model_for_generation(
    model: nn.Module, accelerator: object, gather_deepspeed3_params: bool = True,
    generation_kwargs: Mapping[str, object] | None = None,
    gradient_checkpointing_kwargs: Mapping[str, object] | None = None,
) -> Iterator[nn.Module]:  # fmt: skip
    """Yield the model, which burnish never wraps. As in TRL, `generate` needs the `generation_kwargs` itself."""
    yield model
