"""Merging a saved adapter into its base, for `merge_adapter`."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.data.tokenization import ProcessingClass
from burnish.models.adapters import token_layers
from burnish.models.export import Exporter, MergeError
from burnish.models.export_check import check_full_export, open_adapter
from burnish.models.loading import cast_weights, move_to_device
from burnish.models.reopening import fp32_logits, quietly
from burnish.utils import InputError, first_line

_CPU = torch.device("cpu")


def check_can_merge(model: PeftModel) -> None:
    """Refuse, before any training, an adapter that no full model can stand for."""
    method = getattr(model, "quantization_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise InputError(f"merge_adapter cannot undo {getattr(method, 'value', method)} quantization. Leave it out.")
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and any(layer.lora_bias.values()) and layer.get_base_layer().bias is None:
            raise InputError(f"merge_adapter has no place for lora_bias, because {name} has no bias. Leave one out.")


def export_merged(
    live: PeftModel, load_base: Callable[[], tuple[PreTrainedModel, bool]], adapter: Path, folder: Path,
    tokenizer: ProcessingClass, dtype: str | None, ids: Tensor,
) -> None:  # fmt: skip
    """Merge the saved adapter of `live` in fp32, and check the result against the adapter on the same base."""
    try:
        with quietly():
            base, is_stored = load_base()
            if getattr(base, "is_quantized", False):
                base = _dequantize(base)
            cast_weights(move_to_device(base, _CPU).parameters(), torch.float32)
            model = open_adapter(base, live, adapter, is_stored)
            expected = None
            with suppress(Exception):  # The check then fails to run the merged model too, and says so.
                expected = fp32_logits(model, ids, _CPU)
            merged = _merge(model).requires_grad_()
        if hasattr(live, "generation_config"):
            merged.generation_config = live.generation_config
        Exporter(merged, tokenizer, torch.float32, dtype or "float32").export(folder, exact=False)
        check_full_export(merged, folder, ids, _CPU, expected, torch.float32)
    except Exception as error:  # Whatever fails here, the adapter must not be lost with it.
        shutil.rmtree(folder, ignore_errors=True)
        raise MergeError(f"The adapter cannot be merged: {first_line(error).rstrip('.')}.") from error


def _dequantize(model: PreTrainedModel) -> PreTrainedModel:
    model = model.dequantize(torch.float32)
    model._weight_conversions = None  # They would pack the weights again when they are saved.
    return model


def _merge(model: PeftModel) -> PreTrainedModel:
    """Merge into copies, because a weight may be tied to another layer's, or be the live model's."""
    for layer in model.modules():
        if isinstance(base_layer := getattr(layer, "base_layer", None), nn.Module):
            for name, weight in list(base_layer.named_parameters(recurse=False)):
                setattr(base_layer, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    merged, seen = model.merge_and_unload(), set()
    embeddings, *heads = token_layers(merged)
    for module in merged.modules():  # Repeated layers share the weights that have no adapter.
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen and module not in heads:
                setattr(module, name, nn.Parameter(weight.detach().clone()))
            seen.add(weight)
    if was_tied and heads and torch.equal(heads[0].weight, embeddings.weight):
        heads[0].weight, merged.config.tie_word_embeddings = embeddings.weight, True
    return merged
