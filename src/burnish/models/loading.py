"""Loading models, adapters, tokenizers and processors by name or folder, with errors that a user can act on."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from peft import PeftConfig, PeftModel, get_peft_model, load_peft_weights
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file, logging

from burnish.models.parts import Model, module_name
from burnish.utils import BurnishError, InputError, first_line, is_main_process, logger, require_package

ModelSource = str | PathLike[str] | nn.Module
AutoClass = type[AutoModelForCausalLM]  # or another of transformers' auto classes
LoadOptions = dict[str, Any]  # the user's keyword arguments for `from_pretrained`
Reader = Callable[[AutoClass, str, LoadOptions], PreTrainedModel]  # such as `from_pretrained`
LOADING_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    ImportError,
    RuntimeError,
    SafetensorError,
    StrictDataclassError,
)
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


def model_name(model: ModelSource) -> str:
    """Return the name or folder that a model comes from, or "" if it was built in memory."""
    if isinstance(model, nn.Module):
        return str(getattr(getattr(model, "config", None), "_name_or_path", ""))
    if not isinstance(model, str | PathLike):
        raise InputError(f"A model is a name, a folder or a loaded model, not {type(model).__name__}.")
    return fspath(model)


def from_pretrained(auto: AutoClass, name: str, options: LoadOptions) -> PreTrainedModel:
    """Load a full model, and note in `weights_not_stored` which of its weights are new."""
    model, report = auto.from_pretrained(name, **{"dtype": "auto", **options}, output_loading_info=True)
    model.weights_not_stored = weights_not_stored(report)
    return model


def weights_not_stored(report: dict[str, Any]) -> set[str]:
    """Return the weights that `from_pretrained` has reported as missing, or as stored in another shape."""
    return {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def load_model(
    source: ModelSource, options: LoadOptions, auto: AutoClass | None = None, meta: bool = False,
    read: Reader = from_pretrained, adapter: PeftConfig | None = None, is_trainable: bool = True,
) -> Model:  # fmt: skip
    """Load a model in its stored precision, or with `meta` from its config alone.

    An adapter comes with its base, and `adapter` replaces its stored config.
    """
    if isinstance(source, nn.Module):
        return source
    name = model_name(source)
    with _loading(name), torch.device("meta") if meta else nullcontext():
        adapter = adapter or adapter_config(name, options)
        if adapter is None:
            auto = auto or auto_class(load_config(name, options))
            if not meta:
                return read(auto, name, options)
            config = AutoConfig.from_pretrained(name, **without(options, "dtype", "device_map", "quantization_config"))
            return auto.from_config(config, trust_remote_code=options.get("trust_remote_code", False))
        if not meta and Path(name).is_dir() and not any(Path(name).rglob("adapter_model.*")):
            raise InputError(f"{name} has an adapter's config, but lacks its weights, adapter_model.safetensors.")
        model = load_model(str(adapter.base_model_name_or_path), base_options(options), auto, meta, read)
        if meta:
            return get_peft_model(model, replace(adapter, inference_mode=False))
        fit_embeddings(model, name, options)
        if model.can_generate():
            with suppress(OSError):  # Not every adapter has one.
                model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub_options(options))
        placement = {"torch_device": "cpu", **hub_options(options)}
        try:
            return PeftModel.from_pretrained(
                model, name, is_trainable=is_trainable, config=deepcopy(adapter), **placement
            )
        except RuntimeError as error:
            if (mismatch := re.search(r"size mismatch for (?:base_model\.model\.)?(\S+):", str(error))) is None:
                raise
            raise misfit_error(name, adapter, f"{mismatch[1]} has another shape") from error


def misfit_error(name: str, adapter: PeftConfig, reason: str) -> InputError:
    base = adapter.base_model_name_or_path
    return InputError(f"The adapter {name} does not fit {base}: {reason}. It was trained on another base model.")


def adapter_config(name: str, options: LoadOptions) -> PeftConfig | None:
    """Return the config of the adapter of this name, or None if it is a full model."""
    with _loading(name):
        is_adapter = find_adapter_config_file(name, **hub_options(options)) is not None
        return PeftConfig.from_pretrained(name, **hub_options(options)) if is_adapter else None


def fit_embeddings(model: PreTrainedModel, adapter: str, options: LoadOptions) -> None:
    """Resize a base model's embeddings to those that an adapter holds, if it holds any."""
    embeddings = model.get_input_embeddings()
    prefix = f"base_model.model.{module_name(model, embeddings)}."
    for key, values in load_peft_weights(adapter, device="cpu", **hub_options(options)).items():
        if key == f"{prefix}lora_embedding_A":
            rows = values.shape[-1]
        elif key.startswith(prefix) and key.endswith(".weight") and values.ndim == 2:
            rows = len(values)
        else:
            continue
        if rows != len(embeddings.weight):
            model.resize_token_embeddings(rows, mean_resizing=False)
            return


def load_tokenizer(source: ModelSource, options: LoadOptions) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer. For an adapter's folder that has none, load its base's."""
    if not (name := model_name(source)):
        raise InputError("The model was built in memory, so pass its tokenizer as processing_class.")
    with _loading(name):
        if lacks_tokenizer(name, options) and (adapter := adapter_config(name, options)) is not None:
            return load_tokenizer(str(adapter.base_model_name_or_path), base_options(options))
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **_code_and_hub_options(options))
        except ValueError as error:
            if not Path(name).is_dir() or any(Path(name).rglob("tokenizer.json")):
                raise
            raise InputError(f"{name} holds no tokenizer that can be opened: it lacks tokenizer.json.") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # without files, transformers builds an empty one
        raise InputError(f"{name} holds no tokenizer. Save one there, or pass it as processing_class.")
    return tokenizer


def lacks_tokenizer(name: str, options: LoadOptions) -> bool:
    """Return whether this is a local folder without a tokenizer, as peft leaves an adapter's."""
    return Path(name).is_dir() and not any(Path(name, options.get("subfolder", "")).glob("tokenizer*"))


def try_load_tokenizer(source: ModelSource, options: LoadOptions) -> PreTrainedTokenizerBase | None:
    """Return the model's tokenizer, or None if it cannot be loaded."""
    with suppress(InputError):
        return load_tokenizer(source, options)
    return None


def load_processor(
    source: ModelSource, options: LoadOptions, config: PretrainedConfig | None = None
) -> "transformers.ProcessorMixin | None":
    """Return a vision-language model's processor. Return None for other models, or if it cannot be loaded."""
    if not (name := model_name(source)):
        return None
    places = [(name, options)]
    with _loading(name):
        if not isinstance(source, nn.Module) and (adapter := adapter_config(name, options)) is not None:
            places.append((str(adapter.base_model_name_or_path), base_options(options)))
        config = config or (source.config if isinstance(source, nn.Module) else load_config(*places[-1]))
    if auto_class(config) is AutoModelForCausalLM:
        return None
    for place, place_options in places:
        try:
            processor = transformers.AutoProcessor.from_pretrained(place, **_code_and_hub_options(place_options))
            if hasattr(processor, "image_processor"):
                return processor
            reason = "there is none beside it"
        except (OSError, ValueError, ImportError, TypeError) as error:
            reason = first_line(error)
    logger.warning(f"The processor of {name} cannot be opened, so rows can hold only text: {reason}")
    return None


def auto_class(config: PretrainedConfig) -> AutoClass:
    """Return the auto class that loads a model with this config for generating text."""
    has_vision = getattr(config, "vision_config", None) is not None
    if has_vision and type(config) in transformers.AutoModelForImageTextToText._model_mapping:
        return transformers.AutoModelForImageTextToText
    return AutoModelForCausalLM


def with_quantization(options: LoadOptions, device: torch.device, dtype: torch.dtype) -> LoadOptions:
    """Complete the options so that a quantized model loads on `device` and computes in `dtype`."""
    if (config := options.get("quantization_config")) is None:
        return options
    if isinstance(config, dict):
        config = transformers.BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": dtype} | config)
    if isinstance(config, transformers.BitsAndBytesConfig):
        require_package("bitsandbytes", "A quantized model")
    return {"device_map": {"": device}} | options | {"quantization_config": config}


def without(options: LoadOptions, *names: str) -> LoadOptions:
    """Return the options that are not named."""
    return {name: value for name, value in options.items() if name not in names}


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bars inside the block."""
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def hub_options(options: LoadOptions) -> LoadOptions:
    """Return the options that say where a model's files are."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def base_options(options: LoadOptions) -> LoadOptions:
    """Return an adapter's options for its base, which has a revision and a folder of its own."""
    return without(options, "revision", "subfolder")


def _code_and_hub_options(options: LoadOptions) -> LoadOptions:
    return {"trust_remote_code": options.get("trust_remote_code", False), **hub_options(options)}


def load_config(name: str, options: LoadOptions) -> PretrainedConfig:
    """Load the config of a full model."""
    with _loading(name):
        return AutoConfig.from_pretrained(name, **_code_and_hub_options(options))


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn a library's error into one that names the model, and show progress bars only in a terminal."""
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path and not Path(name).exists():
        raise InputError(f"Cannot open the model {name}: there is no such folder.")
    try:
        with nullcontext() if sys.stderr.isatty() and is_main_process() else without_progress_bars():
            yield
    except BurnishError:
        raise
    except LOADING_ERRORS as error:
        raise InputError(f"Cannot open the model {name}: {first_line(error)}") from error
