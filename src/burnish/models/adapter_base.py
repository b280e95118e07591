"""An adapter's base model: how to open it again, and where the live one differs from the stored one."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from burnish.models.adapters import merged_layers, subtracts_from_base, token_layers
from burnish.models.loading import LoadOptions, base_options, hub_options
from burnish.models.parts import Model, learns_prompt, split_model
from burnish.models.reopening import StoredWeights, equal_when_rounded, open_on_disk, quietly
from burnish.utils import first_line, logger
from burnish.utils.fingerprint import sample_values, values_of
from burnish.utils.modules import override_attributes

_WRAPPERS = ("base_layer", "token_adapter", "original_module")  # peft puts these between a layer and its weights.
_LOADING_FIELDS = {"dtype", "quantization_config", "use_cache", "pad_token_id", "output_router_logits"}
_ADAPTER_PARTS = ("lora_", "modules_to_save", "trainable_tokens_")


@dataclass
class AdapterBase:
    """Made before the adapter is added, and completed by `find_changes` after that."""

    name: str  # It is "" for a model that was built in memory.
    options: LoadOptions
    config: PretrainedConfig
    dtype: torch.dtype
    stored_rows: int | None  # of the stored embeddings, if there are any
    can_reopen: bool
    changed: list[str] = field(default_factory=list)  # the frozen weights that are not as they are stored
    subtracted: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # the A and B that each layer lost

    @classmethod
    def of(cls, model: Model, options: LoadOptions) -> Self:
        """Describe a model as it has just been loaded."""
        base = split_model(model).base
        options = hub_options(options if base is model else base_options(options))
        if revision := getattr(base.config, "_commit_hash", None):
            options["revision"] = revision
        options["local_files_only"] = True  # Loading has filled the cache.
        rows = None
        if name := str(base.config._name_or_path):
            with suppress(OSError, ValueError), quietly():
                rows = type(base.config).from_pretrained(name, **options).get_text_config().vocab_size
        # Quantized weights cannot stay on disk, and a model with repeated layers no longer has the stored config.
        is_replicated = base is not model and getattr(model.active_peft_config, "layer_replication", None)
        can_reopen = rows is not None and not (getattr(base, "is_quantized", False) or is_replicated)
        return cls(name, options, deepcopy(base.config), base.get_input_embeddings().weight.dtype, rows, can_reopen)

    def config_changes(self, options: LoadOptions) -> LoadOptions:
        """Return those of the options for `from_pretrained` that make another model of the stored weights."""
        fields = self.config.to_dict().keys() - _LOADING_FIELDS
        return {name: value for name, value in options.items() if name in fields and "dropout" not in name}

    def sample(self, model: Model, is_pristine: bool) -> dict[Tensor, Tensor | None]:
        """Before an adapter is added, return a sample of every weight, or None for one that is not as it is stored."""
        base = split_model(model).base
        weights = base_weights(base)
        differing = {weight for name, weight in weights.items() if name in getattr(base, "weights_not_stored", ())}
        if self.stored_rows not in (None, base.config.get_text_config().vocab_size):
            differing |= {weight for layer in token_layers(base) for weight in base_weights(layer).values()}
        if self.can_reopen and not is_pristine:
            differing |= self._compare(model, weights)
        return {weight: None if weight in differing else sample_values(weight) for weight in weights.values()}

    def note_subtracted(self, model: PeftModel) -> None:
        """Note what the initialization of an adapter that has just been added took out of the base."""
        for name, layer in _subtracting_layers(model).items():
            factors = (factor[model.active_adapter].weight.detach() for factor in (layer.lora_A, layer.lora_B))
            first, second = (factor.to("cpu", torch.float32, copy=True) for factor in factors)
            if second.any():
                self.subtracted[name] = (first, second)

    def find_changes(self, model: PeftModel, samples: dict[Tensor, Tensor | None]) -> list[str]:
        """Return the names of the frozen weights that the export must hold beside the adapter."""
        explained = {model.get_submodule(name).get_base_layer().weight for name in self.subtracted}
        names: dict[Tensor, str] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            if weight not in samples or weight.requires_grad or ".original_module." in name:
                continue
            sample = samples[weight]
            if sample is None or not (weight in explained or _have_same_bits(sample, sample_values(weight))):
                names.setdefault(weight, name)
        for name in names.values():  # A weight that is saved needs nothing added back.
            self.subtracted.pop(name.removesuffix(".base_layer.weight"), None)
        if names:
            count, first = sum(map(torch.numel, names)), _stored_name(next(iter(names.values())))
            problem = f"{count:,} frozen parameters, from {first} on, are not those of the stored base"
            logger.info(f"{problem}, so they will be saved with the adapter.")
        return list(names.values())

    @contextmanager
    def opened(self, model: PeftModel, scratch: Path) -> Iterator[tuple[PreTrainedModel, StoredWeights, bool]]:
        """Yield the base, its weights, and whether that is the stored one and not a stand-in made of the live one."""
        with ExitStack() as stack:
            opened = None
            try:
                opened = stack.enter_context(self._open(model, scratch)) if self.can_reopen else None
            except Exception as error:  # It may have been moved, or need more than its class to load.
                problem = f"{self.name} cannot be opened again, so the adapter is checked on the live base"
                logger.warning(f"{problem}: {first_line(error)}")
            yield (*opened, True) if opened else (self.copy(model), StoredWeights(), False)

    def copy(self, model: PeftModel) -> PreTrainedModel:
        """Return the live base without its adapter. It shares the values of the weights that the export leaves out."""
        # Tied LoRA layers keep views in their arguments, which cannot be copied.
        memo = {id(layer.kwargs): layer.kwargs for layer in model.modules() if isinstance(layer, LoraLayer)}
        for layer in model.modules():  # Nor can what a layer has kept of a training step.
            kept = (value for value in vars(layer).values() if isinstance(value, Tensor) and not value.is_leaf)
            memo |= {id(value): value.detach() for value in kept}
        merged = merged_layers(model)
        for name, weight in model.named_parameters():
            if type(weight) is not nn.Parameter:  # It is quantized.
                memo[id(weight)] = weight
            elif not (weight.requires_grad or name in self.changed or name.startswith(merged)):
                memo[id(weight)] = nn.Parameter(weight.data, requires_grad=False)
        clone = deepcopy(model, memo)
        if merged:
            clone.unmerge_adapter()
        for name, (first, second) in self.subtracted.items():
            layer = clone.get_submodule(name)
            linear = layer.get_base_layer()
            product = layer.scaling[model.active_adapter] * second @ first
            restored = linear.weight + (product.T if layer.fan_in_fan_out else product).to(linear.weight.device)
            linear.weight = nn.Parameter(restored.to(linear.weight.dtype), requires_grad=False)
        # Where peft cannot merge into quantized layers, it also refuses to unload from them.
        with override_attributes([clone.get_base_model()], is_loaded_in_4bit=False, is_loaded_in_8bit=False):
            return clone.get_base_model() if learns_prompt(clone) else clone.unload()

    @contextmanager
    def _open(self, model: Model, scratch: Path | None) -> Iterator[tuple[PreTrainedModel, StoredWeights]]:
        config = deepcopy(self.config)
        config.get_text_config().vocab_size = self.stored_rows
        options = self.options | {"config": config, "dtype": self.dtype, "ignore_mismatched_sizes": True}
        with open_on_disk(type(split_model(model).base), self.name, options, scratch) as opened:
            yield opened

    def _compare(self, model: Model, weights: dict[str, Tensor]) -> set[Tensor]:
        """Return the weights that differ from the stored ones by more than an initialization has subtracted."""
        layers = {layer.get_base_layer().weight: name for name, layer in _subtracting_layers(model).items()}
        differing = set()
        with ExitStack() as stack:
            try:
                stored_model, read = stack.enter_context(self._open(model, None))
            except Exception:  # The name may be that of a config alone, or the class may need more to load.
                self.can_reopen = False
                return set()
            for name, stored in stored_model.named_parameters(remove_duplicate=False):
                if (weight := weights.get(name)) is None or equal_when_rounded(read(stored), values_of(weight)):
                    continue
                if weight in layers and (factors := _factor(model.get_submodule(layers[weight]), read(stored))):
                    self.subtracted[layers[weight]] = factors
                else:
                    differing.add(weight)
        return differing


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    """4-bit values that are packed in floats may read as NaN, which does not equal itself."""
    return torch.equal(first.view(torch.int32), second.view(torch.int32))


def _subtracting_layers(model: Model) -> dict[str, LoraLayer]:
    """Leave out layers that share their weight, since the others that use it have lost the same part."""
    if not isinstance(model, PeftModel) or not subtracts_from_base(model.active_peft_config):
        return {}
    if getattr(model, "is_quantized", False):  # Its weights were rounded again, which no LoRA can undo.
        return {}
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, LoraLayer))
    return {name: layer for name, layer in layers if layer.lora_B and uses[layer.get_base_layer().weight] == 1}


def _factor(layer: LoraLayer, stored: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the A and B that a layer's weight lacks, if they explain it. Its own may have been trained since."""
    adapter = layer.active_adapters[0]
    rank = layer.r[adapter]
    live = layer.get_base_layer().weight.data
    difference = stored.float() - live.cpu()
    if layer.fan_in_fan_out:
        difference = difference.T
    left, values, right = torch.svd_lowrank(difference, min(rank + 8, *difference.shape), niter=4)
    first, second = right[:, :rank].T, left[:, :rank] * values[:rank]
    tolerance = max(torch.finfo(live.dtype).eps, 1e-5) * stored.float().norm()
    return (first, second / layer.scaling[adapter]) if (second @ first - difference).norm() <= tolerance else None


def _stored_name(name: str) -> str:
    """Return the name that a weight has without peft's wrappers."""
    return ".".join(part for part in name.removeprefix("base_model.model.").split(".") if part not in _WRAPPERS)


def base_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the weights that do not belong to an adapter, by their stored names."""
    weights = module.named_parameters(remove_duplicate=False)
    return {_stored_name(name): weight for name, weight in weights if not any(map(name.__contains__, _ADAPTER_PARTS))}
