"""Merging a saved adapter into its base, for `merge_adapter`, `burnish merge` and `burnish export`."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.data.tokenization import ProcessingClass
from burnish.models.adapter_base import base_weights
from burnish.models.adapters import token_layers
from burnish.models.export import Exporter, MergeError
from burnish.models.export_check import check_full_export, open_adapter
from burnish.models.layers_on_disk import is_on_disk, merge_on_disk
from burnish.models.parts import learns_prompt
from burnish.models.placement import cast_weights, move_to_device
from burnish.models.reopening import fp32_logits, quietly
from burnish.utils import InputError, first_line
from burnish.utils.fingerprint import sample_values, values_of

_CPU = torch.device("cpu")


def check_can_merge(model: PeftModel, what: str) -> None:
    """Refuse an adapter that no full model can stand for. `what` names the setting or the command that would merge."""
    advice = " Leave it out." if what == "merge_adapter" else ""
    method = getattr(model, "quantization_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise InputError(f"{what} cannot undo {getattr(method, 'value', method)} quantization.{advice}")
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and any(layer.lora_bias.values()) and layer.get_base_layer().bias is None:
            raise InputError(f"{what} has no place for lora_bias, because {name} has no bias.{advice}")
    problem = f"{what} cannot merge this {model.active_peft_config.peft_type.value} adapter"
    if learns_prompt(model) or not hasattr(model.base_model, "merge_and_unload"):
        raise InputError(f"{problem}.{advice}")
    for layer in _trial_layers(model):
        try:
            with quietly(), torch.no_grad():
                layer.merge()
        except Exception as error:  # peft refuses in many ways.
            raise InputError(f"{problem}: {first_line(error).rstrip('.')}.{advice}") from error


def _trial_layers(model: PeftModel) -> Iterator[BaseTunerLayer]:
    """Yield a copy of one adapted layer of each kind, as merging will find it. LoRA's are known to merge."""
    kinds: dict[tuple[type, type, bool], tuple[BaseTunerLayer, nn.Linear]] = {}
    for layer in model.modules():
        is_known = isinstance(layer, LoraLayer | TrainableTokensLayer) or type(layer).__module__.endswith(".bnb")
        if isinstance(layer, BaseTunerLayer) and not is_known and not next(layer.parameters()).is_meta:
            base = layer.get_base_layer()
            kinds.setdefault((type(layer), type(base), getattr(base, "bias", None) is None), (layer, base))
    for (*_, lacks_bias), (layer, base) in kinds.items():
        is_quantized = type(base).__module__.startswith("bitsandbytes")
        plain = {id(base): nn.Linear(base.in_features, base.out_features, not lacks_bias)} if is_quantized else {}
        yield deepcopy(layer, plain).to(_CPU, torch.float32)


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
        if hasattr(live, "generation_config"):
            base.generation_config = live.generation_config
        save_merged(model, folder, tokenizer, torch.float32, dtype or "float32", ids)
    except Exception as error:  # Whatever fails here, the adapter must not be lost with it.
        shutil.rmtree(folder, ignore_errors=True)
        raise MergeError(f"The adapter cannot be merged: {first_line(error).rstrip('.')}.") from error


def save_merged(
    model: PeftModel, folder: Path, tokenizer: ProcessingClass, base_dtype: torch.dtype, dtype: str | None, ids: Tensor
) -> None:
    """Merge and save a model in fp32, and check the folder against the adapter on `ids`. `model` is used up.

    Without a `dtype` it gets the base's, unless that would round away much of the adapter.
    """
    with quietly():
        expected = None
        with suppress(Exception):  # The check then fails to run the merged model too, and says so.
            expected = fp32_logits(model, ids, _CPU, values_of)
        before = None if dtype else {name: sample_values(weight) for name, weight in base_weights(model).items()}
        merged = merge_weights(model).requires_grad_()
    Exporter(merged, tokenizer, base_dtype, dtype, samples_before=before).export(folder, exact=False)
    check_full_export(merged, folder, ids, _CPU, expected, torch.float32)


def _dequantize(model: PreTrainedModel) -> PreTrainedModel:
    model = model.dequantize(torch.float32)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    model._weight_conversions = None  # They would pack the weights again when they are saved.
    return model


def merge_weights(model: PeftModel) -> PreTrainedModel:
    """Merge into copies, because a weight may be tied to another layer's, or be the live model's."""
    merge_on_disk(model)
    for layer in model.modules():
        if isinstance(base_layer := getattr(layer, "base_layer", None), nn.Module):
            for name, weight in list(base_layer.named_parameters(recurse=False)):
                if not (is_on_disk(weight) and layer.merged):
                    setattr(base_layer, name, nn.Parameter(values_of(weight).clone(), requires_grad=False))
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
