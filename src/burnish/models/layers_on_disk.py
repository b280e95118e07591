"""A model whose decoder layers stay on disk, so that a process can shard, merge or convert one that it cannot hold."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from accelerate import init_empty_weights
from peft import PEFT_TYPE_TO_TUNER_MAPPING, LoraConfig, PeftConfig, PeftModel
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.data.cache import cache_dir
from burnish.models.loading import AutoClass, LoadOptions, from_pretrained, load_config, load_model
from burnish.models.parts import Model, split_model
from burnish.models.placement import cast_weights
from burnish.models.reopening import quietly, replace_offloaded
from burnish.utils import InputError, first_line, logger
from burnish.utils.fingerprint import values_of
from burnish.utils.hardware import HeapTrimmer
from burnish.utils.modules import during_calls, override_attributes, set_tensor
from burnish.utils.seeds import preserve_rng_state

_OUTSIDE_LAYERS = {"embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "score", "classifier"}
_trim_heap = HeapTrimmer()


def needs_no_layers(adapter: PeftConfig | None) -> bool:
    """Return whether adding this adapter can leave the decoder layers on disk. peft cannot copy one from there."""
    copied = set(getattr(adapter, "modules_to_save", None) or ())
    return not getattr(adapter, "layer_replication", None) and copied <= _OUTSIDE_LAYERS


def load_without_layers(auto: AutoClass, name: str, options: LoadOptions) -> PreTrainedModel:
    """Load a model whose decoder layers' matrices stay on disk. They hold NaN, and `values_of` reads each.

    A model that transformers cannot leave there, or that lacks some of those weights, is loaded whole.
    """
    offloaded = _scratch_folder()
    random_state = torch.get_rng_state()

    def leave_on_disk(key: str, weight: Tensor, read: Callable[[], Tensor]) -> nn.Parameter:
        if key in model.weights_not_stored:
            raise ValueError(f"it lacks {key}")
        if weight.ndim < 2:
            return nn.Parameter(read().to(weight.dtype), weight.requires_grad)
        return _placeholder(weight, partial(_read_from, offloaded, read, weight.dtype))

    try:
        with preserve_rng_state(torch.device("cpu")), quietly():
            empty = load_model(name, options, auto, meta=True)
        if getattr(empty.config, "quantization_config", None) or options.get("quantization_config"):
            raise ValueError("they are quantized")
        # The rest is loaded as usual, so that a new head starts as it does in one process.
        device_map = _device_map(empty, set(split_model(empty).layers))
        with override_attributes([logging.getLogger("accelerate.big_modeling")], disabled=True):
            model = from_pretrained(auto, name, options | {"device_map": device_map, "offload_folder": offloaded.name})
        replace_offloaded(model, leave_on_disk)
        if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            raise ValueError("some of its tensors cannot be found there")
    except Exception as error:  # Loading it whole reports what is wrong with the model itself.
        torch.set_rng_state(random_state)
        model = from_pretrained(auto, name, options)
        logger.info(f"{name} is loaded whole, since its weights cannot stay on disk: {first_line(error)}")
    return model


def load_in_fp32(auto: AutoClass, name: str, options: LoadOptions) -> PreTrainedModel:
    """Do the same in fp32, also if the model is stored quantized. transformers would read all weights to cast them."""
    options = options | {"dtype": "auto"}
    if getattr(load_config(name, options), "quantization_config", None):
        model = _dequantize_when_read(from_pretrained(auto, name, options | {"device_map": {"": "cpu"}}))
    else:
        model = load_without_layers(auto, name, options)
    for weight in filter(is_on_disk, model.parameters()):
        weight.data = _blank(weight.shape, torch.float32)
        vars(weight)["read_from_disk"] = partial(lambda read: read().float(), vars(weight)["read_from_disk"])
    cast_weights(model.parameters(), torch.float32)
    with init_empty_weights(include_buffers=False), preserve_rng_state(torch.device("cpu")), quietly():
        fresh = type(model)._from_config(model.config, dtype=torch.float32)
    stored = model.state_dict().keys()
    for key, buffer in fresh.named_buffers():  # Some have been rounded, such as the scale of Gemma's embeddings.
        if key not in stored:
            set_tensor(model, key, buffer)
    return model


def _dequantize_when_read(model: PreTrainedModel) -> PreTrainedModel:
    """Give a model that bitsandbytes has quantized plain fp32 layers. `values_of` dequantizes each of their weights."""
    if not getattr(model, "is_quantized", False):  # transformers loads some kinds as plain weights.
        return model
    if (method := model.quantization_method) != "bitsandbytes":
        problem = f"{model.name_or_path} is stored with {getattr(method, 'value', method)} quantization"
        raise InputError(f"{problem}, which cannot be undone. Use the model that it was made from.")
    for name, layer in list(model.named_modules()):
        if type(layer).__module__.startswith("bitsandbytes"):
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight = _placeholder(plain.weight, partial(lambda old: dequantize_module_weight(old).float(), layer))
            plain.bias = layer.bias
            model.set_submodule(name, plain)
    model.is_quantized = model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    model._weight_conversions = None  # They would pack the weights again when they are saved.
    del model.hf_quantizer, model.quantization_method, model.config.quantization_config
    return model


def _placeholder(like: Tensor, read: Callable[[], Tensor]) -> nn.Parameter:
    def read_after_trimming() -> Tensor:
        _trim_heap()
        return read()

    weight = nn.Parameter(_blank(like.shape, like.dtype), like.requires_grad)
    vars(weight)["read_from_disk"] = read_after_trimming
    return weight


def _blank(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype).expand(shape)


def _device_map(module: nn.Module, layers: set[nn.Module], name: str = "") -> dict[str, str]:
    """accelerate needs entries that do not overlap."""
    if module in layers or layers.isdisjoint(module.modules()):
        return {name: "disk" if module in layers else "cpu"}
    own = (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False))
    parts = (_device_map(child, layers, f"{name}.{key}".lstrip(".")) for key, child in module.named_children())
    return {key: "cpu" for key, _ in own} | {key: place for part in parts for key, place in part.items()}


def _scratch_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(dir=cache_dir(), prefix="offload-", ignore_cleanup_errors=True)


def _read_from(folder: TemporaryDirectory[str], read: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    """`folder` holds the weights that are no longer as they are stored, and is removed with its last reference."""
    return read().to(dtype)


def is_on_disk(weight: Tensor) -> bool:
    """Return whether `load_without_layers` has left this weight there."""
    return hasattr(weight, "read_from_disk")


@contextmanager
def reading_layers(model: Model) -> Iterator[None]:
    """Inside the block, each decoder layer has its weights while it runs."""

    def read_in(layer: nn.Module) -> AbstractContextManager[None]:
        return _read_in(layer.parameters())

    with ExitStack() as stack:
        if any(map(is_on_disk, model.parameters())):
            for layer in split_model(model).layers:
                stack.enter_context(during_calls(layer, partial(read_in, layer)))
        yield


@contextmanager
def reading_targets(adapter: PeftConfig | None) -> Iterator[None]:
    """Inside the block, a layer has its weights while peft adapts it. DoRA reads them, and PiSSA changes them."""
    tuner = PEFT_TYPE_TO_TUNER_MAPPING.get(getattr(adapter, "peft_type", None))
    create = None if _is_plain_lora(adapter) else getattr(tuner, "_create_and_replace", None)

    def create_with_weights(
        model: object, config: object, name: str, target: nn.Module, *more: Any, **named: Any
    ) -> Any:
        with _changing(target.parameters()):
            return create and create(model, config, name, target, *more, **named)

    with patch.object(tuner, "_create_and_replace", create_with_weights) if create else nullcontext():
        yield


def _is_plain_lora(adapter: PeftConfig | None) -> bool:
    """It reads no weights when it is added, which saves the time for that."""
    if not isinstance(adapter, LoraConfig) or adapter.use_dora:
        return False
    variants = (value for name, value in vars(adapter).items() if name.endswith("_config") and name != "runtime_config")
    return adapter.init_lora_weights in (True, False, "gaussian") and not any(variants)


def merge_on_disk(model: PeftModel) -> None:
    """Merge the adapter into the weights that are on disk. peft then takes those layers for merged."""

    def merge(layer: BaseTunerLayer) -> None:
        with quietly(), torch.no_grad():
            layer.merge()

    def read_merged(layer: LoraLayer, weight: Tensor, read: Callable[[], Tensor]) -> Tensor:
        blank, weight.data = weight.data, read().clone()
        layer.merged_adapters.clear()
        merge(layer)
        merged, weight.data = weight.data, blank
        return merged

    for layer in [module for module in model.modules() if isinstance(module, BaseTunerLayer)]:
        base = layer.get_base_layer()
        weights = [layer.get_param()] if isinstance(layer, ParamWrapper) else list(base.parameters(recurse=False))
        for weight in filter(is_on_disk, weights[:1]):
            # A LoRA is merged at each reading, which needs no space on disk. That would add its bias again and again.
            if isinstance(layer, LoraLayer) and not any(layer.lora_bias.values()):
                vars(weight)["read_from_disk"] = partial(read_merged, layer, weight, vars(weight)["read_from_disk"])
                layer.merged_adapters.append(model.active_adapter)
            else:
                with _changing(weights):
                    merge(layer)


@contextmanager
def _changing(weights: Iterable[Tensor]) -> Iterator[None]:
    """Read weights in for the block, and put those that it changes in a scratch folder."""
    weights = list(filter(is_on_disk, weights))
    with _read_in(weights):
        yield
        for weight in (weight for weight in weights if not torch.equal(weight.data, values_of(weight))):
            folder = _scratch_folder()
            file = Path(folder.name, "weight.safetensors")
            save_file({"weight": weight.data.contiguous()}, file)
            read = partial(lambda path: load_file(path)["weight"], file)
            vars(weight)["read_from_disk"] = partial(_read_from, folder, read, weight.dtype)


@contextmanager
def _read_in(weights: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for weight in filter(is_on_disk, weights):
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = values_of(weight).clone()
        yield
