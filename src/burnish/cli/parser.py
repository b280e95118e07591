"""Configs from flags and a YAML file, spelt as TRL's command spells them."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import yaml

from burnish.cli.launch import Launch, launch_if_asked
from burnish.config.settings import Settings, field_types
from burnish.utils.errors import InputError, suggest

_WORDS = {"true": True, "false": False, "none": None, "null": None}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(
    command: str,
    summary: str,
    kinds: Sequence[type[Settings]],
    arguments: Sequence[str],
    defaults: Mapping[str, Any] | None = None,
) -> list[Any]:
    """One instance of each kind. Flags override the file that `--config` names."""
    parser = _Parser(f"burnish {command}", "%(prog)s [flags]", summary, allow_abbrev=False)
    if kinds:
        parser.add_argument("--config", metavar="FILE", help="A YAML file of these settings, which flags override.")
    for kind in kinds:
        _add_flags(parser, kind)
    flags, unknown = parser.parse_known_args([_with_underscores(each) for each in arguments])
    known = {name: kind for kind in kinds for name in kind.names()}
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        raise InputError(f"burnish {command} has no flag {unknown[0]!r}.{suggest(name, known)}")
    given = vars(flags)
    path = given.pop("config", None)
    values = dict(defaults or {}) | ({} if path is None else _read_yaml(Path(path), known))
    values |= {name: _value(known[name], name, text) for name, text in given.items()}
    # Before the others are made, since a batch size may depend on the processes. A command about a job starts none.
    if Launch in kinds and " " not in command:
        launch_if_asked(Launch(num_processes=values.get("num_processes")).num_processes, [command, *arguments])
    return [kind(**{name: value for name, value in values.items() if known[name] is kind}) for kind in kinds]


def require(settings: Settings, *names: str) -> None:
    for name in names:
        if getattr(settings, name) is None:
            raise InputError(f"--{name} is required.")


def _add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    group = parser.add_argument_group(kind.__name__)
    for field in fields(kind):
        forms = _forms(field_types(kind)[field.name])
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": _help(field, forms), "metavar": "VALUE"}
        if bool in forms:
            options |= {"nargs": "?", "const": "true"}
            negation: dict[str, Any] = {"dest": field.name, "const": "false", "default": argparse.SUPPRESS}
            group.add_argument(f"--no_{field.name}", action="store_const", help=argparse.SUPPRESS, **negation)
        elif list in forms and field.name != "datasets":
            options["nargs"] = "+"
        group.add_argument(f"--{field.name}", **options)
    for name in kind.trl_only_fields.keys() - field_types(kind).keys():
        group.add_argument(f"--{name}", nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def _forms(hint: Any) -> list[Any]:
    """The plain types and the literal values that a type hint mentions."""
    origin = get_origin(hint)
    if origin is Literal:
        return list(get_args(hint))
    if origin is None or origin is dict:
        return [origin or hint]
    return [origin, *(form for each in get_args(hint) for form in _forms(each))]


def _help(field: Field[Any], forms: list[Any]) -> str:
    text = field.metadata["help"]
    if (choices := [form for form in forms if isinstance(form, str)]) and bool not in forms:
        text += f" One of: {', '.join(choices)}."
    default = field.default_factory() if field.default_factory is not MISSING else field.default
    if default not in (None, []):
        shown = " ".join(map(str, default)) if isinstance(default, list) else str(default)
        text += f" (default: {shown.lower() if isinstance(default, bool) else shown})"
    return text.replace("%", "%%")


def _value(kind: type[Settings], name: str, text: Any) -> Any:
    """Numbers and JSON are left to the field's own validation."""
    if name not in field_types(kind):
        try:
            return yaml.safe_load(" ".join(text)) if text else True
        except yaml.YAMLError:
            return " ".join(text)
    forms = _forms(field_types(kind)[name])
    word = (text[0] if isinstance(text, list) and len(text) == 1 else text).__str__().lower()
    return _WORDS[word] if word in _WORDS and word not in forms and type(_WORDS[word]) in forms else text


def _with_underscores(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return "--" + name[2:].replace("-", "_") + equals + value if name.startswith("--") else argument


def _read_yaml(path: Path, known: dict[str, type[Settings]]) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        reason = getattr(error, "problem", None) or getattr(error, "reason", None) or error
        raise InputError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: it is not valid YAML ({reason})."
        ) from None
    environment = values.pop("env", None) or {} if isinstance(values, dict) else None
    if not isinstance(environment, dict):
        raise InputError(f"{path} must hold lines of the form `name: value`.")
    for name in values:
        if name not in known:
            raise InputError(f"{path}: there is no setting {name!r}.{suggest(str(name), known)}")
    os.environ.update({str(name): str(value) for name, value in environment.items()})
    return values
