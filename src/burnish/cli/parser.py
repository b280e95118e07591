"""Reads configs from flags and a YAML file, spelled as they are for TRL's command."""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from functools import partial
from typing import Any, NoReturn

import psutil

from burnish.cli.launch import Launch, launch_if_asked
from burnish.cli.yaml_file import parse_value, read_settings
from burnish.config.settings import FlagAction, Settings, field_types, parse_constant, type_members
from burnish.utils import InputError, suggest

_PROCESS_BYTES = 400_000_000  # A process takes this much for importing torch and transformers.


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(command: str, summary: str, classes: list[type[Settings]], argv: Sequence[str], **defaults: Any) -> list[Any]:
    """Return an instance of every class. Flags override the `--config` file, which overrides `defaults`."""
    parser = _Parser(f"burnish {command}", "%(prog)s [flags]", summary, allow_abbrev=False, argument_default=SUPPRESS)
    if classes:
        parser.add_argument("--config", metavar="FILE", help="A YAML file of these settings, which flags override.")
    owners = {name: config_class for config_class in classes for name in config_class.trl_only_fields}
    owners |= {name: config_class for config_class in classes for name in field_types(config_class)}
    for config_class in classes:
        _add_flags(parser, config_class)
    for name in (name for name, owner in owners.items() if name not in field_types(owner)):
        parser.add_argument(f"--{name}", nargs="*", help=SUPPRESS)
    namespace, unknown = parser.parse_known_args(list(map(_with_underscores, argv)))
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        raise InputError(f"burnish {command} has no flag {unknown[0]!r}.{suggest(name, owners)}")
    flags = vars(namespace)
    values = defaults | (read_settings(flags.pop("config"), owners) if "config" in flags else {})
    for name, value in flags.items():
        values[name] = value if name in field_types(owners[name]) else _parse_untyped(value)
    # Launch first, because a config's batch size may depend on the world size. A tool, as in `plan sft`, starts none.
    if Launch in classes and " " not in command:
        count = Launch(num_processes=values.get("num_processes")).num_processes
        if count and count > (limit := max(psutil.virtual_memory().total // _PROCESS_BYTES, 1)):
            raise InputError(f"num_processes cannot be {count:,}: this machine has the memory for {limit} at most.")
        launch_if_asked(count, [command, *argv])
    return [cls(**{name: value for name, value in values.items() if owners[name] is cls}) for cls in classes]


def require(settings: Settings, *names: str) -> None:
    """Raise if any of these flags is unset."""
    for name in names:
        if getattr(settings, name) is None:
            raise InputError(f"--{name} is required.")


def _add_flags(parser: ArgumentParser, config_class: type[Settings]) -> None:
    group = parser.add_argument_group(config_class.__name__)
    hints = field_types(config_class)
    for field in fields(config_class):
        name, members = field.name, type_members(hints[field.name])
        if bool in members:
            group.add_argument(f"--no_{name}", dest=name, action="store_const", const=False, help=SUPPRESS)
        action: Any = partial(FlagAction, field, hints[name])
        group.add_argument(f"--{name}", action=action, metavar="VALUE", help=_help_text(field, members))


def _help_text(field: Field, members: list[object]) -> str:
    text = field.metadata["help"]
    choices = [member for member in members if isinstance(member, str)]
    if choices and bool not in members:
        text += f" One of: {', '.join(choices)}."
    default = field.default if field.default_factory is MISSING else field.default_factory()
    if default not in (None, []):
        shown = " ".join(map(str, default)) if isinstance(default, list) else str(default)
        text += f" (default: {shown.lower() if isinstance(default, bool) else shown})"
    return text.replace("%", "%%")


def _parse_untyped(words: list[str]) -> object:
    """Read the value of a TRL-only flag, which has no type hint."""
    with suppress(InputError):
        return parse_constant(parse_value(" ".join(words), "a flag"), [type(None)]) if words else True
    return " ".join(words)


def _with_underscores(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return "--" + name[2:].replace("-", "_") + equals + value if name.startswith("--") else argument
