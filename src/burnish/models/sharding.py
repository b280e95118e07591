"""Loading a transformers model for a device mesh, and sharding it with FSDP and tensor parallelism."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from peft.utils.other import TrainableTokensWrapper
from torch import nn
from transformers import PreTrainedModel

from burnish.distributed import Mesh, ShardedModel, run_on_main
from burnish.models import loading
from burnish.models.layers_on_disk import load_without_layers, needs_no_layers, reading_targets
from burnish.models.loading import AutoClass, LoadOptions, ModelSource
from burnish.models.parts import Model, split_model
from burnish.models.placement import move_to_device
from burnish.utils import InputError, logger

if TYPE_CHECKING:
    from torch.distributed.tensor.parallel import ParallelStyle

_SPLIT_STYLES = ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input")


def load_for_mesh(
    mesh: Mesh, source: ModelSource, options: LoadOptions, auto: AutoClass | None, meta: bool, on_disk: bool
) -> Model:
    """Load a model. If it will be sharded, only the main process reads weights, and the others get a meta model.

    With `on_disk`, it reads those of the decoder layers only as it shards them.
    """
    if mesh.devices is None or isinstance(source, nn.Module):
        return loading.load_model(source, options, auto, meta)
    model = None

    def load() -> tuple[Any, ...]:
        nonlocal model
        adapter = loading.adapter_config(loading.model_name(source), options)
        read = load_without_layers if on_disk and needs_no_layers(adapter) else loading.from_pretrained
        with reading_targets(adapter):
            model = loading.load_model(source, options, auto, meta, read)
        shared = ("config", "generation_config", "active_peft_config", "_weight_conversions")
        return tuple(getattr(model, name, None) for name in shared)

    config, generation_config, peft_config, conversions = run_on_main(load)
    if model is not None:
        return model
    with torch.device("meta"):
        auto = auto or loading.auto_class(config)
        empty = auto.from_config(config, trust_remote_code=options.get("trust_remote_code", False))
        empty._weight_conversions = conversions  # Every rank writes a part of an export, in the stored layout.
        if generation_config is not None:
            empty.generation_config = generation_config
        return empty if peft_config is None else get_peft_model(empty, peft_config)


def shard_model(
    model: Model, mesh: Mesh, device: torch.device, dtype: torch.dtype, saved: Collection[str] = ()
) -> ShardedModel:
    """Put a model on the device, sharded if the mesh says so. A sharded model stays in `dtype` from then on.

    `saved` names the frozen weights that an adapter's export needs.
    """
    if mesh.devices is None:
        replicated = ShardedModel(move_to_device(model, device), mesh, device)
        replicated.replicate()
        return replicated
    base, decoder, layers = split_model(model)
    if getattr(model, "is_quantized", False):
        raise InputError("A quantized model cannot be sharded. Leave out fsdp and tp_size.")
    if not layers:
        raise InputError(f"{type(base).__name__} has no decoder layers that could be sharded.")
    styles, partial_ids = _tensor_parallel_plan(decoder, mesh.tensor.size) if mesh.tensor.size > 1 else ({}, set())
    frozen_ids = {id(weight) for layer in layers for weight in layer.parameters() if not weight.requires_grad}
    partial = {name for name, weight in model.named_parameters() if id(weight) in partial_ids}
    gathered = [name for name, weight in model.named_parameters() if id(weight) not in frozen_ids or name in saved]
    sharded = ShardedModel(
        model, mesh, device, partial=partial, gathered=gathered if isinstance(model, PeftModel) else None
    )
    sharded.shard(base, layers, styles, dtype)
    for layer in model.modules():
        if isinstance(layer, TrainableTokensWrapper):  # peft computes its `weight` on each read, which shards cannot.
            vars(layer)["weight"] = layer.original_module.weight
    return sharded


def _tensor_parallel_plan(decoder: PreTrainedModel, size: int) -> tuple[dict[nn.Module, "ParallelStyle"], set[int]]:
    """Return a style for every linear layer to split, and the ids of whole weights whose gradients must be summed."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    if not (plan := decoder.config.base_model_tp_plan):
        raise InputError(f"tp_size needs a tensor-parallel plan, and {type(decoder).__name__} has none. Use fsdp.")
    heads = getattr(decoder.config, "num_key_value_heads", None) or decoder.config.num_attention_heads
    if heads % size:
        raise InputError(f"tp_size={size} does not divide the model's {heads} key heads.")
    if any(".experts" in name for name in plan):
        logger.info("tp_size leaves the experts whole. fsdp shards them.")
    styles: dict[nn.Module, ParallelStyle] = {}
    partial_ids: set[int] = set()
    for name, module in (*decoder.base_model.named_modules(), *decoder.base_model.named_parameters()):
        style = plan.get(re.sub(r"(?<=\.)\d+(?=\.)", "*", name))
        if style in (None, "embedding_rowwise", "replicate") or ".experts" in name:
            continue
        if style == "replicated_with_grad_allreduce":
            partial_ids |= set(map(id, module.parameters()))
            continue
        is_colwise = style.startswith("col")
        is_lora = type(module) is LoraLinear and not any(module.use_dora.values())
        if style not in _SPLIT_STYLES or not (is_lora or type(module) is nn.Linear):
            raise InputError(f"tp_size cannot split {name}, a {type(module).__name__} planned as {style}. Use fsdp.")
        # Of LoRA's two factors, only the one on the split side is split.
        factors = (module.lora_B if is_colwise else module.lora_A).values() if is_lora else ()
        linears = [module.base_layer if is_lora else module, *factors]
        if linears[0].weight.shape[0 if is_colwise else 1] % size:
            raise InputError(f"tp_size={size} does not divide the width of {name}.")
        whole = None if style in ("colwise", "rowwise") else Replicate()
        for part in linears:
            styles[part] = ColwiseParallel(output_layouts=whole) if is_colwise else RowwiseParallel(input_layouts=whole)
    return styles, partial_ids
