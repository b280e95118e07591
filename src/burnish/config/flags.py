"""Reads the value of a field's flag, in burnish's parser and in transformers' HfArgumentParser."""

import argparse
import dataclasses
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

from burnish.utils import InputError
from burnish.utils.yaml_text import parse_value

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


class FlagAction(argparse.Action):
    """Stores a flag's words. Numbers and JSON are left to validation, unless the field's type is `object`."""

    def __init__(self, field: dataclasses.Field, hint: type, **options: Any) -> None:
        # HfArgumentParser has just simplified the field's type and derived options from it. Undo both.
        field.type = hint
        self.members = members = type_members(hint)
        nargs = "*" if hint is object else "?" if bool in members else "+" if list in members else None
        options.update(type=None, choices=None, nargs=nargs, const="true" if nargs == "?" else None)
        super().__init__(**options)

    def __call__(self, parser: object, namespace: object, values: Any, option_string: str | None = None) -> None:
        value = parse_untyped(values) if self.nargs == "*" else parse_constant(values, self.members)
        setattr(namespace, self.dest, False if option_string == f"--no_{self.dest}" else value)


def parse_untyped(words: list[str]) -> object:
    """Read the value of a TRL-only flag, which has no type hint."""
    with suppress(InputError):
        return parse_constant(parse_value(" ".join(words), "a flag"), [type(None)]) if words else True
    return " ".join(words)


def parse_constant(value: object, members: list[object]) -> object:
    """Return the value of a word such as "none" or "true" if a field of these types takes it, and else the word."""
    word = value[0] if isinstance(value, list) and len(value) == 1 else value
    word = word.lower() if isinstance(word, str) else ""
    is_constant = word in _CONSTANTS and word not in members and type(_CONSTANTS[word]) in members
    return _CONSTANTS[word] if is_constant else value


def type_members(hint: object) -> list[object]:
    """Return the plain types and the literal values that a type hint mentions."""
    hint = getattr(hint, "__value__", hint)  # Look inside a TypeAliasType.
    origin = get_origin(hint)
    if origin is None or origin is dict:
        return [origin or hint]
    members = [member for argument in get_args(hint) for member in type_members(argument)]
    return members if origin is Literal else [origin, *members]
