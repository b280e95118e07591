"""A trainer's config from the `args` that it was given, which may be transformers' `TrainingArguments`."""

from dataclasses import fields, is_dataclass
from enum import Enum
from typing import TypeVar

from burnish.config.language_model import LanguageModelConfig
from burnish.config.training import TrainingConfig
from burnish.utils import InputError

Config = TypeVar("Config", bound=TrainingConfig)


def as_config(args: object, config_class: type[Config]) -> Config:
    """Return `args` as a `config_class`. As in TRL, `TrainingArguments` bring their own defaults along."""
    if isinstance(args, config_class):
        return args
    from transformers.training_args import TrainingArguments  # It imports accelerate, which most runs do not need.

    # The libraries' own subclasses have fields that their trainers act on.
    bases = (cls for cls in type(args).__mro__ if cls.__module__.startswith(("transformers.", "trl.")))
    if next(bases, None) is not TrainingArguments or not issubclass(config_class, LanguageModelConfig):
        actual = f"{type(args).__module__}.{type(args).__name__}"
        raise InputError(f"args must be a burnish.{config_class.__name__}, not a {actual}.")
    assert is_dataclass(args) and is_dataclass(TrainingArguments)
    known, defaults = config_class.names(), {field.name: field.default for field in fields(TrainingArguments)}
    settings, added = {}, {}
    for name in (field.name for field in fields(args) if field.init):
        value = getattr(args, name)
        value = value.value if isinstance(value, Enum) else value
        if name not in known and name not in defaults:
            added[name] = value
        elif name in known or value != defaults[name]:
            settings[name] = value
    if not settings["fsdp"]:  # transformers fills in its config all the same.
        del settings["fsdp"], settings["fsdp_config"]
    for name in ("gradient_checkpointing", "activation_checkpointing"):  # False is the default, and no choice.
        if settings.get(name) is False:
            del settings[name]
    config = config_class(**settings)
    vars(config).update(added)  # A user's subclass has fields for the user's own code.
    return config
