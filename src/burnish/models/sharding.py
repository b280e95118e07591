"""Spreading a transformers model over the ranks of a run."""

import re
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import Linear as LoraLinear
from torch import nn

from burnish.distributed.mesh import Mesh
from burnish.distributed.sharding import ShardedModel
from burnish.distributed.world import run_on_main
from burnish.models.loading import ModelSource, load_model, model_like, move_to_device, split_model
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger
from burnish.utils.process import is_main_process

logger = get_logger(__name__)
_SPLIT = ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input")
_LEFT_WHOLE = ("embedding_rowwise", "replicate")


def load_for_mesh(mesh: Mesh, source: ModelSource, options: dict[str, Any], auto: Any) -> Any:
    """If it is to be sharded, only the first rank reads the weights."""
    if mesh.devices is None or isinstance(source, nn.Module):
        return load_model(source, options, auto)
    loaded = []

    def load() -> tuple[Any, ...]:
        loaded.append(load_model(source, options, auto))
        adapter = loaded[0].active_peft_config if isinstance(loaded[0], PeftModel) else None
        return loaded[0].config, getattr(loaded[0], "generation_config", None), adapter

    config, generation, adapter = run_on_main(load)
    return (
        loaded[0]
        if is_main_process()
        else model_like(config, generation, adapter, auto, options.get("trust_remote_code", False))
    )


def shard_model(model: Any, mesh: Mesh, device: torch.device, dtype: torch.dtype) -> ShardedModel:
    """Put a model on the device. A sharded one stays in `dtype` from then on."""
    found = ShardedModel(model, mesh, device)
    if not found.is_sharded:
        move_to_device(model, device)
        found.replicate()
        return found
    network, decoder, layers = split_model(model)
    if getattr(model, "is_quantized", False):
        raise InputError("A quantized model cannot be sharded. Leave out fsdp and tp_size.")
    if not layers:
        raise InputError(f"{type(network).__name__} has no decoder layers that could be sharded.")
    styles, partial = _tensor_plan(decoder, mesh.tensor.size) if mesh.tensor.size > 1 else ({}, set())
    in_layers = {id(each) for layer in layers for each in layer.parameters() if not each.requires_grad}
    found.partial = {name for name, each in model.named_parameters() if id(each) in partial}
    if isinstance(model, PeftModel):
        found.unsaved = {name for name, each in model.named_parameters() if id(each) in in_layers}
    found.shard(network, layers, styles, dtype)
    return found


def _tensor_plan(decoder: Any, size: int) -> tuple[dict[nn.Module, Any], set[int]]:
    """A style for each linear layer that the model's plan splits, and the weights whose gradients are partial."""
    config, kind = decoder.config, type(decoder).__name__
    if not (plan := config.base_model_tp_plan):
        raise InputError(f"tp_size needs a tensor-parallel plan, and {kind} has none. Use fsdp.")
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % size:
        raise InputError(f"tp_size={size} does not divide the model's {heads} key heads.")
    if any(".experts" in name for name in plan):
        logger.info("tp_size leaves the experts whole. fsdp shards them.")
    styles: dict[nn.Module, Any] = {}
    partial: set[int] = set()
    for name, module in (*decoder.base_model.named_modules(), *decoder.base_model.named_parameters()):
        style = plan.get(re.sub(r"(?<=\.)\d+(?=\.)", "*", name))
        if style is None or style in _LEFT_WHOLE or ".experts" in name:
            continue
        if style == "replicated_with_grad_allreduce":
            partial |= set(map(id, module.parameters()))
        elif style in _SPLIT and (linears := _linears(module, style)):
            if linears[0].weight.shape[style.startswith("row")] % size:
                raise InputError(f"tp_size={size} does not divide the width of {name}.")
            styles |= {each: _style(style) for each in linears}
        else:
            raise InputError(f"tp_size cannot split {name}, a {type(module).__name__} planned as {style}. Use fsdp.")
    return styles, partial


def _linears(module: Any, style: str) -> list[nn.Linear]:
    """Of LoRA's two factors, the one that has the split side."""
    if type(module) is LoraLinear and not any(module.use_dora.values()):
        return [module.base_layer, *(module.lora_B if style.startswith("col") else module.lora_A).values()]
    return [module] if type(module) is nn.Linear else []


def _style(name: str) -> Any:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    whole = Replicate() if "_" in name else None
    return ColwiseParallel(output_layouts=whole) if name.startswith("col") else RowwiseParallel(input_layouts=whole)
