"""Adding one of peft's adapters to a model, and describing it."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from warnings import catch_warnings

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from peft.utils.constants import MIN_TARGET_MODULES_FOR_OPTIMIZATION
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from burnish.config.script import MAX_RANK
from burnish.models.experts import NO_DROPOUT, fused_experts, report_unadapted_experts, target_experts
from burnish.models.loading import LoadOptions
from burnish.models.parts import Model, module_name
from burnish.utils import InputError, first_line, logger, plural
from burnish.utils.modules import override_attributes, set_tensor

_SCALING_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout")
# These take their first B @ A out of the base's weights.
_SUBTRACTING_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
# Their kernels read the weight of `out_proj` without calling it, so peft refuses that layer.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


@dataclass(frozen=True)
class AdapterSummary:
    """What the model card says of an adapter, and of how to open it."""

    base: str
    settings: dict[str, object]
    auto_class: str
    load_options: LoadOptions
    resized_to: int | None
    generates: bool


def add_adapter(model: Model, config: PeftConfig, task: str, trains_embeddings: bool, rows: list[int]) -> PeftModel:
    """Return the model with a new adapter. A LoRA also trains the embeddings and the head, or these `rows` of them."""
    if isinstance(model, PeftModel):
        raise InputError("The model already has an adapter. Merge it, or leave out peft_config (--use_peft).")
    ranks = [getattr(config, "r", None), *(getattr(config, "rank_pattern", None) or {}).values()]
    if (rank := max(filter(None, ranks), default=0)) > MAX_RANK:
        raise InputError(f"The adapter's r or rank_pattern cannot be {rank:,}: it should be at most {MAX_RANK:,}.")
    requested = getattr(config, "target_modules", None)
    config = deepcopy(config)
    config.task_type = task
    if isinstance(config, LoraConfig):
        _check_lora_init(model, config)
        if model.device.type == "meta":  # Some initialisations would read the weights.
            config.init_lora_weights = bool(config.init_lora_weights)
        _choose_targets(model, config)
        target_experts(model, config)
        head = module_name(model, token_layers(model)[-1])
        if subtracts_from_base(config) and has_tied_head(model) and check_target_module_exists(config, head):
            problem = f"init_lora_weights={config.init_lora_weights!r} on a tied head also changes the embeddings"
            logger.warning(f"{problem}, so training starts from another model. Leave the head out of target_modules.")
        config.fan_in_fan_out |= any(isinstance(module, Conv1D) for module in model.modules())
        if trains_embeddings:
            embeddings = {module_name(model, layer).rpartition(".")[2] for layer in token_layers(model)}
            config.modules_to_save = sorted(embeddings.union(config.modules_to_save or ()))
        elif rows and not config.trainable_token_indices:
            _train_rows(model, config, rows)
    targets = deepcopy(getattr(config, "target_modules", None))
    try:
        adapted = get_peft_model(model, config)
    except (ValueError, TypeError, IndexError, ImportError) as error:
        is_of_experts = "ParamWrapper" in str(error) and "lora_dropout" in str(error)
        raise InputError(NO_DROPOUT if is_of_experts else f"Cannot add the adapter: {first_line(error)}") from error
    if isinstance(config, LoraConfig):
        if isinstance(targets, set) and len(targets) >= MIN_TARGET_MODULES_FOR_OPTIMIZATION and fused_experts(model):
            adapted.active_peft_config.target_modules = targets  # It would read its shortened names as the experts'.
        report_unadapted_experts(adapted, requested)
    return adapted


def unify_wrappers(model: Model) -> Model:
    """Return a user's model without torch.compile's wrapper, and in peft's if transformers has given it an adapter."""
    if hasattr(model, "_orig_mod"):
        logger.info("The model is trained without the wrapper of torch.compile. Set torch_compile instead.")
        model = model._orig_mod
    if isinstance(model, PeftModel) or not getattr(model, "_hf_peft_config_loaded", False):
        return model
    name = model.active_adapters()[0]
    config = model.peft_config[name]
    weights = [(key, weight, weight.requires_grad) for key, weight in model.named_parameters(remove_duplicate=False)]
    # peft makes the adapter's weights anew, and some initializations would change the base a second time.
    plain_init = {"init_lora_weights": True} if subtracts_from_base(config) else {}
    with override_attributes([config], **plain_init), catch_warnings(action="ignore"):
        wrapped = PeftModel(model, config, name)
    for key, weight, is_trained in weights:
        set_tensor(model, key, weight.requires_grad_(is_trained))
    return wrapped


def token_layers(model: Model) -> list[nn.Embedding | nn.Linear]:
    """Return the layers that have a row for each token: the input embeddings, and the LM head if there is one."""
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def has_tied_head(model: Model) -> bool:
    """Return whether the model has an LM head that shares its weight with the input embeddings."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def weight_and_bias(layer: nn.Linear | TrainableTokensWrapper) -> tuple[Tensor, Tensor | None]:
    """Return what a layer computes with. The weight has the layer's trained rows, unless the adapter is off."""
    if not isinstance(layer, TrainableTokensWrapper):
        return layer.weight, layer.bias
    rows = layer.token_adapter
    return rows.get_merged_weights([] if rows.disable_adapters else rows.active_adapters), rows.base_layer.bias


def tuner_layers(model: Model) -> dict[str, BaseTunerLayer]:
    """Return the layers that peft has adapted, by name."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, BaseTunerLayer)}


def merged_layers(model: Model) -> tuple[str, ...]:
    """Return how the names of those weights begin that peft's `merge_adapter` has changed in place."""
    return tuple(f"{name}.base_layer." for name, layer in tuner_layers(model).items() if layer.merged)


def subtracts_from_base(config: PeftConfig) -> bool:
    """Return whether the adapter's initialization moves a part of the base's weights into the adapter."""
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(_SUBTRACTING_INITS)


def adapter_settings(model: Model) -> dict[str, str]:
    """Return the settings that change what an adapter computes but not the shapes of its weights."""
    config = model.active_peft_config if isinstance(model, PeftModel) else None
    settings = {name: getattr(config, name) for name in _SCALING_SETTINGS if hasattr(config, name)}
    if rows := getattr(config, "trainable_token_indices", None):
        settings["trainable_token_indices"] = rows
    return {name: str(float(value) if type(value) is int else value) for name, value in settings.items()}


def describe_adapter(model: PeftModel) -> dict[str, object]:
    """Return the adapter's kind, rank and targets, and how much of the model it trains."""
    config = model.active_peft_config
    targets, others = [], []
    for name, module in model.named_modules():
        path = [part for part in name.split(".") if part != "base_layer" and not part.isdecimal()]
        if isinstance(module, AuxiliaryTrainingWrapper):
            others.append(f"rows of {path[-1]}" if isinstance(module, TrainableTokensWrapper) else path[-1])
        elif isinstance(module, BaseTunerLayer) and path[-1] != "token_adapter":
            targets.append(".".join(filter(None, [path[-1], getattr(module, "parameter_name", None)])))
    settings = {"peft_type": config.peft_type.value}
    names = ("r", "rank_pattern", "use_dora", "lora_bias", "init_lora_weights", *_SCALING_SETTINGS)
    settings |= {name: value for name in names if (value := getattr(config, name, None))}
    virtual = config.is_prompt_learning and plural(config.num_virtual_tokens, "virtual token")
    settings["targets"] = virtual or ", ".join(dict.fromkeys(targets))
    if others:
        settings["also trained"] = ", ".join(dict.fromkeys(others))
    trained, total = model.get_nb_trainable_parameters()
    return settings | {"trainable parameters": f"{trained:,} of {total:,} ({trained / total:.2%})"}


def is_blank_adapter(model: Model, trained: Iterable[str]) -> bool:
    """Return whether disabling the adapter will give the model as it is now, however the `trained` weights change."""
    if not isinstance(model, PeftModel) or not isinstance(model.active_peft_config, LoraConfig):
        return False

    def is_zero(factors: nn.Module) -> bool:
        return all(weight.is_meta or not weight.any() for weight in factors.parameters())

    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    return all(".lora_A." in name or ".lora_B." in name for name in trained) and all(
        is_zero(layer.lora_B) or (is_zero(layer.lora_A) and not any(layer.lora_bias.values())) for layer in layers
    )


def _check_lora_init(model: PreTrainedModel, config: LoraConfig) -> None:
    """Refuse or report the ways to start a LoRA that would not do here what they do in peft's own examples."""
    if subtracts_from_base(config) and getattr(model, "is_quantized", False):
        problem = f"init_lora_weights={config.init_lora_weights!r} changes the quantized weights"
        if str(config.init_lora_weights).lower() != "olora":  # peft can decompose them in no other way.
            raise InputError(f"{problem}, which an adapter cannot hold. Leave it out, or do not quantize.")
        logger.warning(f"{problem}, so the adapter is right only in peft, on a base quantized in the same way.")
    if getattr(config, "arrow_config", None):
        raise InputError("arrow_config routes between trained adapters, and trains none. Leave it out.")
    if config.init_lora_weights == "eva":
        advice = "Call peft's initialize_lora_eva_weights, and pass the adapted model."
        logger.warning(f"init_lora_weights='eva' has seen no data, so A starts at random. {advice}")


def _choose_targets(model: PreTrainedModel, config: LoraConfig) -> None:
    """Spell out the targets where peft would lose them, or take in layers that it then refuses."""
    linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    if not (config.target_modules or config.target_parameters):
        defaults = DEFAULT_TARGETS.get(model.config.model_type, ())
        if isinstance(defaults, str) or any(name.endswith(tuple(defaults)) for name in linears):
            config.target_modules = defaults if isinstance(defaults, str) else set(defaults)
        else:
            config.target_modules = "all-linear"
    targets = config.target_modules or ()
    if "all-linear" not in ([targets] if isinstance(targets, str) else targets):
        return
    unfit = {name for name, layer in linears.items() if not _is_linear(layer)}
    unfit |= {name for name in linears if name.endswith(".out_proj") and model.config.model_type in _MAMBAS}
    # On some models, "all-linear" takes in the experts, for which peft has none of these.
    spares_experts = fused_experts(model) and (config.lora_dropout or config.use_dora or config.lora_bias)
    if spares_experts or not isinstance(targets, str):
        head = model.get_output_embeddings() or getattr(model, "score", None)
        names = {name for name, layer in linears.items() if layer is not head} - unfit
        config.target_modules = names.union(() if isinstance(targets, str) else targets) - {"all-linear"}
    elif unfit and not isinstance(config.exclude_modules, str):
        config.exclude_modules = unfit.union(config.exclude_modules or ())


def _is_linear(layer: nn.Module) -> bool:
    """Some subclasses of `nn.Linear` return several tensors or take grouped inputs, so LoRA cannot add to them."""
    if not type(layer).__module__.startswith("transformers.models.") or not isinstance(layer, nn.Linear):
        return True
    with torch.no_grad(), suppress(RuntimeError):
        return isinstance(layer(layer.weight.new_zeros(1, layer.in_features)), Tensor)
    return False


def _train_rows(model: PreTrainedModel, config: LoraConfig, rows: list[int]) -> None:
    """Train `rows` of those of the embeddings and the head that the config leaves frozen."""
    names = [module_name(model, layer) for layer in token_layers(model)]
    saved = tuple(config.modules_to_save or ())
    frozen = [name for name in names if not (name.endswith(saved) or check_target_module_exists(config, name))]
    if has_tied_head(model):
        # peft carries the embeddings' rows over to a tied head, which must therefore be free too.
        if frozen == names:
            frozen = names[:1]
        elif frozen != names[1:] or config.ensure_weight_tying:
            return
    if frozen:
        config.trainable_token_indices = rows if frozen == names[:1] else dict.fromkeys(frozen, rows)
