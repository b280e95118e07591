"""A model whose decoder layers stay on disk, so that the main process can shard or merge one that it cannot hold."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, PeftConfig, PeftModel
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.data.cache import cache_dir
from burnish.models.loading import AutoClass, LoadOptions, Model, from_pretrained, load_model, split_model
from burnish.models.reopening import quietly, remove_offloading
from burnish.utils import first_line, logger
from burnish.utils.modules import override_attributes
from burnish.utils.seeds import preserve_rng_state

_OUTSIDE_LAYERS = {"embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "score", "classifier"}


def needs_no_layers(adapter: PeftConfig | None) -> bool:
    """Return whether adding this adapter can leave the decoder layers on disk. That is known of LoRA and DoRA."""
    if not isinstance(adapter, LoraConfig):
        return adapter is None
    variants = (value for name, value in vars(adapter).items() if name.endswith("_config") and name != "runtime_config")
    is_plain = adapter.init_lora_weights in (True, False, "gaussian") and not any(variants)
    return is_plain and not adapter.layer_replication and set(adapter.modules_to_save or ()) <= _OUTSIDE_LAYERS


def load_without_layers(auto: AutoClass, name: str, options: LoadOptions) -> PreTrainedModel:
    """Load a model whose decoder layers' matrices stay on disk. They hold NaN, and `values_of` reads each.

    A model that transformers cannot leave there, or that lacks some of those weights, is loaded whole.
    """
    offloaded = TemporaryDirectory(dir=cache_dir(), prefix="offload-", ignore_cleanup_errors=True)
    random_state = torch.get_rng_state()
    try:
        with preserve_rng_state(torch.device("cpu")), quietly():
            empty = load_model(name, options, auto, meta=True)
        # The rest is loaded as usual, so that a new head starts as it does in one process.
        device_map = _device_map(empty, set(split_model(empty)[2]))
        with override_attributes([logging.getLogger("accelerate.big_modeling")], disabled=True):
            model = from_pretrained(auto, name, options | {"device_map": device_map, "offload_folder": offloaded.name})
        if getattr(model.config, "quantization_config", None) or getattr(model, "hf_quantizer", None):
            raise ValueError("it is stored quantized")
        made: dict[Tensor, nn.Parameter] = {}
        for key, weight in list(model.named_parameters(remove_duplicate=False)):
            owner, _, attribute = key.rpartition(".")
            module = model.get_submodule(owner)
            if weight.is_meta and key in model.weights_not_stored:
                raise ValueError(f"it lacks {key}")
            if weight.is_meta and weight not in made:
                read = partial(_read_offloaded, module._hf_hook.weights_map, attribute, weight.dtype, offloaded)
                is_left = weight.ndim > 1
                values = torch.full((), torch.nan, dtype=weight.dtype).expand(weight.shape) if is_left else read()
                made[weight] = nn.Parameter(values, weight.requires_grad)
                vars(made[weight]).update({"read_from_disk": read} if is_left else {})
            setattr(module, attribute, made.get(weight, weight))
        if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            raise ValueError("some of its tensors cannot be found there")
    except Exception as error:  # Loading it whole reports what is wrong with the model itself.
        torch.set_rng_state(random_state)
        model = from_pretrained(auto, name, options)
        logger.info(f"The main process loads {name} whole, since its weights cannot stay on disk: {first_line(error)}")
        return model
    remove_offloading(model)
    return model


def _device_map(module: nn.Module, layers: set[nn.Module], name: str = "") -> dict[str, str]:
    """accelerate needs entries that do not overlap."""
    if module in layers or layers.isdisjoint(module.modules()):
        return {name: "disk" if module in layers else "cpu"}
    own = (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False))
    parts = (_device_map(child, layers, f"{name}.{key}".lstrip(".")) for key, child in module.named_children())
    return {key: "cpu" for key, _ in own} | {key: place for part in parts for key, place in part.items()}


def _read_offloaded(weights: Mapping[str, Tensor], name: str, dtype: torch.dtype, folder: object) -> Tensor:
    """`folder` holds the weights that transformers has converted, and is removed with its last reference."""
    return weights[name].to(dtype)


def is_on_disk(weight: Tensor) -> bool:
    """Return whether `load_without_layers` has left this weight there."""
    return hasattr(weight, "read_from_disk")


@contextmanager
def reading_layers(model: Model) -> Iterator[None]:
    """Inside the block, each decoder layer has its weights while it runs."""
    with ExitStack() as stack:
        for layer in split_model(model)[2] if any(map(is_on_disk, model.parameters())) else ():
            running = stack.enter_context(ExitStack())
            read = partial(lambda own, into, *_: into.enter_context(_read_in(own.parameters())), layer, running)
            stack.enter_context(layer.register_forward_pre_hook(read))
            stack.enter_context(layer.register_forward_hook(lambda *_, own=running: own.close()))
        yield


def initialize_dora(model: PeftModel) -> None:
    """Set the magnitudes of a new adapter, which peft has computed from weights that were not there."""
    name = model.active_adapter
    for layer in _adapted_on_disk(model):
        if name in layer.lora_magnitude_vector:
            with _read_in([_adapted_weight(layer)]):
                magnitudes = layer.lora_magnitude_vector[name]
                layer.lora_variant[name].init(layer, name)
            magnitudes.weight.data.copy_(layer.lora_magnitude_vector[name].weight.data)
            layer.lora_magnitude_vector[name] = magnitudes


def merge_when_read(model: PeftModel) -> None:
    """Have each weight on disk read with its adapter merged. peft then takes that layer for merged."""

    def read_merged(layer: LoraLayer, weight: Tensor, read: Callable[[], Tensor]) -> Tensor:
        blank, weight.data = weight.data, read().clone()
        layer.merged_adapters.clear()
        with quietly(), torch.no_grad():
            layer.merge()
        merged, weight.data = weight.data, blank
        return merged

    for layer in _adapted_on_disk(model):
        if not any(layer.lora_bias.values()):  # Each reading would add that to the bias again.
            weight = _adapted_weight(layer)
            vars(weight)["read_from_disk"] = partial(read_merged, layer, weight, vars(weight)["read_from_disk"])
            layer.merged_adapters.append(model.active_adapter)


def _adapted_on_disk(model: PeftModel) -> list[LoraLayer]:
    return [layer for layer in model.modules() if isinstance(layer, LoraLayer) and is_on_disk(_adapted_weight(layer))]


def _adapted_weight(layer: LoraLayer) -> Tensor:
    return layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight


@contextmanager
def _read_in(weights: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for weight in filter(is_on_disk, weights):
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = vars(weight)["read_from_disk"]()
        yield
