"""Opening a finished model for the commands that come after training: `chat`, `eval`, `merge` and `export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

import torch
from peft import PeftConfig, PeftModel
from peft.utils import ModulesToSaveWrapper
from transformers import AutoModelForSequenceClassification, PretrainedConfig

from burnish.config.settings import user_path
from burnish.data.tokenization import ProcessingClass
from burnish.models import loading
from burnish.models.layers_on_disk import load_in_fp32, needs_no_layers, reading_targets
from burnish.models.loading import LoadOptions, hub_options
from burnish.models.parts import Model, learns_prompt, split_model
from burnish.utils import InputError, process_info
from burnish.utils.text import read_json_file

_MAX_CONFIG_MEGABYTES = 10


@dataclass(frozen=True)
class StoredModel:
    """A Hub name, a model's folder, an adapter's folder or a checkpoint. Opening it reads only its configs."""

    name: str
    options: LoadOptions
    adapter: PeftConfig | None
    config: PretrainedConfig  # An adapter has that of its base.

    @classmethod
    def open(cls, name: str | PathLike[str], options: LoadOptions, base: str | None = None) -> Self:
        """`base` replaces the base model that an adapter names."""
        if process_info().size > 1:
            raise InputError("This command runs in one process. Start it without torchrun.")
        if not isinstance(name, str | PathLike):
            raise InputError(f"A model is a name or a folder here, not {type(name).__name__}. Save it first.")
        name = user_path(name, "A model")
        _check_folder(Path(name, options.get("subfolder", "")))
        if (adapter := loading.adapter_config(name, options)) is None:
            if base is not None:
                raise InputError(f"{name} is a full model, so leave out base_model_name_or_path.")
            return cls(name, options, None, loading.load_config(name, options))
        adapter.base_model_name_or_path = base or adapter.base_model_name_or_path
        advice = "If it has moved, give its place as base_model_name_or_path."
        if not adapter.base_model_name_or_path:
            raise InputError(f"The adapter {name} names no base model. Give it as base_model_name_or_path.")
        try:
            stored_base = cls.open(adapter.base_model_name_or_path, loading.base_options(options))
        except InputError as error:
            raise InputError(f"{name} is an adapter, and needs its base. {error} {advice}") from error
        if stored_base.adapter is not None:
            problem = f"The base of {name} is {stored_base.name}, which is an adapter too"
            raise InputError(f"{problem}. Merge that one, and give the result as base_model_name_or_path.")
        return cls(name, options, adapter, stored_base.config)

    @classmethod
    def open_all(cls, names: Sequence[str | PathLike[str]], options: LoadOptions, base: str | None) -> list[Self]:
        """`base` applies to the adapters among several models, of which there must be one."""
        is_adapter = [len(names) == 1 or not base or cls._is_adapter(name, options) for name in names]
        bases = [base if has_base or not any(is_adapter) else None for has_base in is_adapter]
        return [cls.open(name, options, each) for name, each in zip(names, bases, strict=True)]

    @staticmethod
    def _is_adapter(name: str | PathLike[str], options: LoadOptions) -> bool:
        return loading.adapter_config(user_path(name, "A model"), options) is not None

    @property
    def names(self) -> list[str]:
        """Return where the model is, and then where an adapter's base is."""
        return [self.name, *([] if self.adapter is None else [str(self.adapter.base_model_name_or_path)])]

    @property
    def is_reward_model(self) -> bool:
        if self.adapter is not None:
            return self.adapter.task_type == "SEQ_CLS"
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype in which the weights, or those of the base, are stored."""
        return self.config.dtype or self.config.get_text_config().dtype or torch.float32

    def processing_class(self) -> ProcessingClass:
        """Return the processor or the tokenizer. An adapter that has none gets its base's."""
        name, options = self.name, self.options
        if self.adapter is not None and loading.lacks_tokenizer(name, options):
            name, options = str(self.adapter.base_model_name_or_path), loading.base_options(options)
        return loading.load_processor(name, options, self.config) or loading.load_tokenizer(name, options)

    def load(self, **changes: object) -> Model:
        """Return the model in its stored precision, with its adapter unmerged. `changes` go to `from_pretrained`."""
        return self._load(self.options | changes, loading.from_pretrained)

    def load_on_disk(self) -> Model:
        """Return the model in fp32 on the CPU, with its adapter unmerged. `values_of` reads its layers' weights."""
        read = load_in_fp32 if needs_no_layers(self.adapter) else loading.from_pretrained
        with reading_targets(self.adapter):
            return self._load(self.options | {"dtype": torch.float32}, read)

    def _load(self, options: LoadOptions, read: loading.Reader) -> Model:
        auto = AutoModelForSequenceClassification if self.is_reward_model else None
        options = options | ({"num_labels": 1} if self.is_reward_model and self.adapter is not None else {})
        model = loading.load_model(self.name, options, auto, read=read, adapter=self.adapter, is_trainable=False)
        base = split_model(model).base
        own = tuple(f"{path}." for path, module in base.named_modules() if isinstance(module, ModulesToSaveWrapper))
        if lacking := sorted(key for key in base.weights_not_stored if not key.startswith(own)):
            raise InputError(f"{self.names[-1]} is not a whole language model: it lacks {lacking[0]}.")
        if isinstance(model, PeftModel) and not learns_prompt(model):
            self._check_adapter_fits(model)
        return model.requires_grad_(False).eval()

    def _check_adapter_fits(self, model: PeftModel) -> None:
        """peft passes over weights that have no layer, and layers that have no weights. Only this call names them."""
        keys = model.load_adapter(self.name, model.active_adapter, torch_device="cpu", **hub_options(self.options))
        for reason, found in (("has no layer in it", keys.unexpected_keys), ("is not stored", keys.missing_keys)):
            if found := [key.removeprefix("base_model.model.") for key in found if model.base_model.prefix in key]:
                raise loading.misfit_error(self.name, model.active_peft_config, f"{found[0]} {reason}")


def _check_stop_tokens(path: Path) -> None:
    """transformers passes over a generation config that it cannot read, and with it the stop tokens."""
    stops = read_json_file(path, _MAX_CONFIG_MEGABYTES).get("eos_token_id") if path.is_file() else None
    if stops is not None and not all(type(token) is int for token in (stops if isinstance(stops, list) else [stops])):
        raise InputError(f"In {path}, eos_token_id must be the id of a token or a list of those, not {stops!r:.80}.")


def _check_folder(folder: Path) -> None:
    """Say what a folder holds in place of a model."""
    _check_stop_tokens(folder / "generation_config.json")
    if folder.is_file():
        raise InputError(f"{folder} is a file, but a model is a folder or a name on the Hub.")
    if folder.is_dir() and not any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        steps = [int(step) for path in folder.glob("checkpoint-*") if (step := path.name.partition("-")[2]).isdigit()]
        advice = (
            f" Its run has not saved one, so name a checkpoint: {folder / f'checkpoint-{max(steps)}'}" if steps else ""
        )
        raise InputError(f"{folder} holds no model: it has no config.json and no adapter_config.json.{advice}")
