"""Opening models and tokenizers by name or folder, with errors that a user can act on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import find_adapter_config_file, logging

from burnish.utils.errors import BurnishError, InputError, first_line, require_package
from burnish.utils.logging import get_logger
from burnish.utils.process import is_main_process

logger = get_logger(__name__)
ModelSource = str | PathLike[str] | nn.Module
_has_no_weights = ContextVar("has_no_weights", default=False)
_NOT_CONFIG = ("dtype", "device_map", "quantization_config")
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


def model_name(model: ModelSource) -> str:
    """Where a model comes from; empty for one that was built in memory."""
    if isinstance(model, nn.Module):
        return str(getattr(getattr(model, "config", None), "_name_or_path", ""))
    if not isinstance(model, str | PathLike):
        raise InputError(f"A model is a name, a folder or a loaded model, not {type(model).__name__}.")
    return fspath(model)


def load_model(source: ModelSource, options: dict[str, Any], auto: Any = None) -> Any:
    """A model in its stored precision. An adapter's folder gives its base with the adapter, trainable."""
    if isinstance(source, nn.Module):
        return source
    name = model_name(source)
    with _opening("model", name):
        base = _base_of_adapter(name, options)
        auto = auto or (_auto_class(_config(name, options)) if base is None else None)
        if _has_no_weights.get():
            return _empty_model(name, base, options, auto)
        if base is None:
            return auto.from_pretrained(name, **{"dtype": "auto", **options})
        model = load_model(base, _for_base(options), auto)
        tokens = len(load_tokenizer(name, options))
        if tokens > model.get_input_embeddings().weight.shape[0]:
            model.resize_token_embeddings(tokens, mean_resizing=False)  # the adapter holds the new rows
        return PeftModel.from_pretrained(model, name, is_trainable=True, **_hub_options(options))


@contextmanager
def without_weights() -> Iterator[None]:
    """In this block, models open on the meta device, from their configs alone."""
    token = _has_no_weights.set(True)
    try:
        yield
    finally:
        _has_no_weights.reset(token)


def _empty_model(name: str, base: str | None, options: dict[str, Any], auto: Any) -> Any:
    with torch.device("meta"):
        if base is not None:
            adapter = replace(PeftConfig.from_pretrained(name, **_hub_options(options)), inference_mode=False)
            return get_peft_model(
                load_model(base, {key: options[key] for key in options.keys() - _HUB_OPTIONS}, auto), adapter
            )
        config = AutoConfig.from_pretrained(
            name, **{key: each for key, each in options.items() if key not in _NOT_CONFIG}
        )
        return auto.from_config(config, trust_remote_code=options.get("trust_remote_code", False))


def model_like(config: Any, generation: Any, adapter: Any, auto: Any, trust_remote_code: bool) -> Any:
    """On the meta device, from the configs of one that another process has loaded."""
    with torch.device("meta"):
        model = (auto or _auto_class(config)).from_config(config, trust_remote_code=trust_remote_code)
        if generation is not None:
            model.generation_config = generation
        return model if adapter is None else get_peft_model(model, adapter)


def split_model(model: Any) -> tuple[Any, Any, list[nn.Module]]:
    """The model without its adapter's wrapper, the part of that which reads text, and that part's layers."""
    network = model.get_base_model() if isinstance(model, PeftModel) else model
    decoder = network if network.config.get_text_config() is network.config else network.get_decoder()
    return network, decoder, [each for each in decoder.modules() if isinstance(each, GradientCheckpointingLayer)]


def load_tokenizer(source: ModelSource, options: dict[str, Any]) -> Any:
    name = model_name(source)
    if not name:
        raise InputError("The model was built in memory, so pass its tokenizer as processing_class.")
    trust = options.get("trust_remote_code", False)
    with _opening("model", name):
        if Path(name).is_dir() and not any(Path(name, options.get("subfolder", "")).glob("tokenizer*")):
            base = _base_of_adapter(name, options)
            if base is not None:
                return load_tokenizer(base, {"trust_remote_code": trust})
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust, **_hub_options(options))
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers builds an empty one
        raise InputError(f"{name} holds no tokenizer. Save one there, or pass it as processing_class.")
    return tokenizer


def try_load_tokenizer(source: ModelSource, options: dict[str, Any]) -> Any:
    try:
        return load_tokenizer(source, options)
    except InputError:
        return None


def load_processor(source: ModelSource, options: dict[str, Any]) -> Any:
    """That of a model that sees images; None for any other, or if it cannot be opened."""
    if not (name := model_name(source)):
        return None
    with _opening("model", name):
        base = None if isinstance(source, nn.Module) else _base_of_adapter(name, options)
        own = options if base is None else _for_base(options)
        config = source.config if isinstance(source, nn.Module) else _config(base or name, own)
    if _auto_class(config) is AutoModelForCausalLM:
        return None
    from transformers import AutoProcessor

    for each in filter(None, (name, base)):
        try:
            found = AutoProcessor.from_pretrained(each, **_code_and_hub_options(options if each is name else own))
            if hasattr(found, "image_processor"):
                return found
            reason = "there is none beside it"
        except (OSError, ValueError, ImportError, TypeError) as error:
            reason = first_line(error)
    logger.info(f"The processor of {name} cannot be opened, so rows can hold only text: {reason}")
    return None


def _for_base(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in ("revision", "subfolder")}


def _config(name: str, options: dict[str, Any]) -> Any:
    return AutoConfig.from_pretrained(name, **_code_and_hub_options(options))


def _auto_class(config: Any) -> Any:
    if getattr(config, "vision_config", None) is None:
        return AutoModelForCausalLM
    from transformers import AutoModelForImageTextToText

    return (
        AutoModelForImageTextToText
        if type(config) in AutoModelForImageTextToText._model_mapping
        else AutoModelForCausalLM
    )


def _code_and_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {"trust_remote_code": options.get("trust_remote_code", False), **_hub_options(options)}


def position_limit(model: Any) -> int | None:
    """The size of the model's table of positions. Rotary positions have none."""
    config = model.config.get_text_config()
    return None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)


def freeze(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Make a model of our own a reference: held once, in the compute precision."""
    model.requires_grad_(False).eval()
    cast_weights(model.parameters(), dtype)
    return move_to_device(model, device)


def cast_weights(weights: Iterator[nn.Parameter], dtype: torch.dtype) -> None:
    """Unlike `Module.to`, this leaves buffers alone: rotary frequencies need fp32."""
    for weight in weights:
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)


def move_to_device(model: Any, device: torch.device) -> Any:
    """Move a model, keeping tied weights tied, which `Module.to` does not on every device."""
    if _has_no_weights.get():
        return model
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError(
            "The model is spread over several devices, but a process trains on one. Use fsdp, not device_map."
        )
    holders = [(module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)]
    first: dict[int, tuple[nn.Module, str]] = {}
    ties = [(module, name, first.setdefault(id(weight), (module, name))) for module, name, weight in holders]
    del holders
    model.to(device)
    for module, name, original in ties:
        setattr(module, name, getattr(*original))
    return model


@contextmanager
def without_progress_bars() -> Iterator[None]:
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _HUB_OPTIONS if key in options}


def _base_of_adapter(name: str, options: dict[str, Any]) -> str | None:
    if find_adapter_config_file(name, **_hub_options(options)) is None:
        return None
    return str(PeftConfig.from_pretrained(name, **_hub_options(options)).base_model_name_or_path)


@contextmanager
def _opening(kind: str, name: str) -> Iterator[None]:
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path and not Path(name).exists():
        raise InputError(f"Cannot open the {kind} {name}: there is no such folder.")
    try:
        if sys.stderr.isatty() and is_main_process():
            yield
        else:
            with without_progress_bars():
                yield
    except BurnishError:
        raise
    except (OSError, ValueError, KeyError, TypeError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot open the {kind} {name}: {first_line(error)}") from error


def quantizing(options: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Arguments for `from_pretrained`, completed so that a quantized model lands where the run computes."""
    if (config := options.get("quantization_config")) is None:
        return options
    if isinstance(config, dict):
        config = BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": dtype} | config)
    if isinstance(config, BitsAndBytesConfig):
        require_package("bitsandbytes", "A quantized model")
    return {"device_map": {"": device}} | options | {"quantization_config": config}


def keep_trainable(model: Any) -> None:
    """On some CPUs, a pass without gradients would repack the weights into a form that has no backward."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
