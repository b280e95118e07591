"""Reads configs from flags and a YAML file, spelled as they are for TRL's command."""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import psutil

from burnish.cli.flag_groups import group_flags
from burnish.cli.launch import Launch, launch_if_asked
from burnish.config.flags import FlagAction, parse_untyped, type_members
from burnish.config.settings import Settings, field_types, setting_types, user_path
from burnish.config.yaml_file import parse_settings
from burnish.utils import InputError, suggest
from burnish.utils.text import read_text_file
from burnish.utils.yaml_text import MAX_MEGABYTES

Owners = Mapping[str, type[Settings]]  # the class that takes each name
_PROCESS_BYTES = 400_000_000  # A process takes this much for importing torch and transformers.


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(command: str, summary: str, classes: list[type[Settings]], argv: Sequence[str], **defaults: Any) -> list[Any]:
    """Return an instance of every class. Flags override the `--config` file, which overrides `defaults`."""
    parser = _Parser(f"burnish {command}", "%(prog)s [flags]", summary, allow_abbrev=False, argument_default=SUPPRESS)
    owners = {name: config_class for config_class in classes for name in config_class.trl_only_fields}
    owners |= {name: config_class for config_class in classes for name in field_types(config_class)}
    _add_flags(parser, classes, owners)
    namespace, unknown = parser.parse_known_args(list(map(_with_underscores, argv)))
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        raise InputError(f"burnish {command} has no flag {unknown[0]!r}.{suggest(name, owners)}")
    flags = vars(namespace)
    values = defaults | (_read_config(flags.pop("config"), owners) if "config" in flags else {})
    for name, value in flags.items():
        values[name] = value if value is False or name in field_types(owners[name]) else parse_untyped(value)
    # Launch first, because a config's batch size may depend on the world size. A tool, as in `plan sft`, starts none.
    count = Launch(**{name: value for name, value in values.items() if owners[name] is Launch}).prepare()
    if " " not in command:
        if count and count > (limit := max(psutil.virtual_memory().total // _PROCESS_BYTES, 1)):
            raise InputError(f"num_processes cannot be {count:,}: this machine has the memory for {limit} at most.")
        launch_if_asked(count, [command, *argv])
    return [cls(**{name: value for name, value in values.items() if owners[name] is cls}) for cls in classes]


def positional(arguments: Sequence[str]) -> list[str]:
    """Return the arguments before the first flag."""
    return list(takewhile(lambda argument: not argument.startswith("-"), arguments))


def require(settings: Settings, *names: str) -> None:
    """Raise if any of these flags is unset."""
    for name in names:
        if getattr(settings, name) is None:
            raise InputError(f"--{name} is required.")


def _add_flags(parser: ArgumentParser, classes: list[type[Settings]], owners: Owners) -> None:
    names = ["config"] if classes else []
    names += [name for cls in classes for name in field_types(cls) if owners[name] is cls]
    for title, group_names in group_flags(names).items():
        group = parser.add_argument_group(title)
        for name in group_names:
            if name == "config":
                group.add_argument("--config", metavar="FILE", help="A YAML file of settings, which flags override.")
                continue
            field, hint = owners[name].__dataclass_fields__[name], field_types(owners[name])[name]
            action: Any = partial(FlagAction, field, hint)
            group.add_argument(f"--{name}", action=action, metavar="VALUE", help=_help_text(field, type_members(hint)))
    for name, owner in owners.items():
        if name not in field_types(owner):
            parser.add_argument(f"--{name}", nargs="*", help=SUPPRESS)
        if bool in type_members(field_types(owner).get(name) or owner.__dataclass_fields__[name].type):
            parser.add_argument(f"--no_{name}", dest=name, action="store_const", const=False, help=SUPPRESS)


def _read_config(file: str, owners: Owners) -> dict[str, Any]:
    path = Path(user_path(file, "config"))
    hints = {name: setting_types(owner)[name] for name, owner in owners.items()}
    settings = parse_settings(read_text_file(path, MAX_MEGABYTES), path, hints)
    for name in settings:
        if name not in owners:
            raise InputError(f"{path}: there is no setting {name!r}.{suggest(name, owners)}")
    return settings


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


def _with_underscores(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return "--" + name[2:].replace("-", "_") + equals + value if name.startswith("--") else argument
