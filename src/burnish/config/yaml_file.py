"""Reads the YAML file of `--config`, so that a value means what it does on the command line."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from burnish.config.flags import parse_constant, type_members
from burnish.utils import InputError, logger
from burnish.utils.yaml_text import TAG, TextLoader, ValueLoader, compose, yaml_errors


def parse_settings(text: str, path: Path, hints: Mapping[str, object]) -> dict[str, Any]:
    """Return the file's settings, and export the environment variables under its `env` key, as TRL does.

    `hints` has the types of burnish's settings. Any other name is a script's own, and is read as plain YAML.
    """
    with yaml_errors(str(path)):
        root = compose(text, str(path))
        if not isinstance(root, yaml.MappingNode) or root.tag != f"{TAG}map":
            raise InputError(f"{path} must hold lines of the form `name: value`.")
        _warn_of_repeats(root, path)
        settings, environment = {}, {}
        yaml.SafeLoader("").flatten_mapping(root)
        for key, node in root.value:
            name = str(TextLoader("").construct_document(key)).replace("-", "_")
            if name == "env":
                environment = _read_environment(node, path)
            elif name in hints:
                settings[name] = _read_value(name, node, hints[name])
            else:
                settings[name] = yaml.SafeLoader("").construct_document(node)
    for name, value in environment.items():
        try:
            os.environ[name] = value
        except (ValueError, OSError) as error:
            raise InputError(f"{path}: env cannot set {name!r}: {error}.") from None
    return settings


def _read_value(name: str, node: yaml.Node, hint: object) -> object:
    value, members = ValueLoader("").construct_document(node), type_members(hint)
    is_text = (str in members or name == "datasets") and not (isinstance(value, bool | dict) and type(value) in members)
    return parse_constant(TextLoader("").construct_document(node) if is_text else value, members)


def _read_environment(node: yaml.Node, path: Path) -> dict[str, str]:
    values, texts = (loader("").construct_document(node) or {} for loader in (ValueLoader, TextLoader))
    if values and not isinstance(values, dict):
        raise InputError(f"{path}: env must hold lines of the form `NAME: value`.")
    # TRL exports true as True.
    return {str(key): str(value if isinstance(value, bool) else texts.get(key, value)) for key, value in values.items()}


def _warn_of_repeats(root: yaml.MappingNode, path: Path) -> None:
    lines: dict[str, int] = {}
    for key in (key for key, _ in root.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
        name, line = key.value.replace("-", "_"), key.start_mark.line + 1
        if name in lines:
            logger.warning(f"{path}: {name} is set on lines {lines[name]} and {line}. The later one counts.")
        lines[name] = line
