"""Finding the parts of a loaded model, with or without an adapter."""

from typing import NamedTuple, TypeAlias

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

Model: TypeAlias = PreTrainedModel | PeftModel


def module_name(model: nn.Module, module: nn.Module) -> str:
    """Return the name under which a model holds a module."""
    return next(name for name, other in model.named_modules() if other is module)


class ModelParts(NamedTuple):
    base: PreTrainedModel
    decoder: PreTrainedModel
    layers: list[nn.Module]


def split_model(model: Model) -> ModelParts:
    """Return the model without peft's wrapper, its text decoder, and the decoder's layers."""
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    decoder = base if base.config.get_text_config() is base.config else base.get_decoder()
    return ModelParts(base, decoder, transformer_layers(decoder))


def transformer_layers(model: nn.Module) -> list[nn.Module]:
    """Return the repeated blocks of a model, which in a whole model include those of a vision tower."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def embedding_rows(model: Model) -> int:
    """Return how many tokens the input embeddings have a row for. A config or a tokenizer may give another number."""
    return model.get_input_embeddings().weight.shape[0]


def position_limit(model: Model) -> int | None:
    """Return the size of the model's table of positions, or None for rotary positions, which have no table."""
    config = model.config.get_text_config()
    limit = None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
    limit = limit if limit and limit > 0 else None
    return limit - model.active_peft_config.num_virtual_tokens if limit and learns_prompt(model) else limit


def learns_prompt(model: nn.Module) -> bool:
    """Return whether the model has an adapter that adds virtual tokens, and leaves the layers as they are."""
    return isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning
