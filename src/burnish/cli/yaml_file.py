"""Reads the YAML file of `--config`, so that a value means what it does on the command line."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from burnish.config.settings import MAX_DEPTH, Settings, field_types, parse_constant, type_members, user_path
from burnish.utils import InputError, logger, suggest
from burnish.utils.text import read_text_file

_MAX_MEGABYTES = 1
_TAG = "tag:yaml.org,2002:"


class _ValueLoader(yaml.SafeLoader):
    """Unlike YAML 1.1, it reads 010 as ten and 1e-6 as a number, and leaves 1:30 and dates as text."""

    def construct_word(self, node: yaml.ScalarNode) -> object:
        text = self.construct_scalar(node)
        if node.style is None and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
            return int(text) if text.lstrip("-+").isdecimal() else float(text)
        is_number = node.tag in (f"{_TAG}int", f"{_TAG}float") and ":" not in text
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node) if is_number else text


class _TextLoader(yaml.SafeLoader):
    """Leaves everything but null as it is written, such as the name 1.10."""

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return node.value


for _kind in ("int", "float", "timestamp", "str"):
    _ValueLoader.add_constructor(_TAG + _kind, _ValueLoader.construct_word)
for _kind in ("int", "float", "timestamp", "bool"):
    _TextLoader.add_constructor(_TAG + _kind, _TextLoader.construct_text)


def parse_value(text: str, place: str) -> object:
    """Return the value that a YAML text holds."""
    with _yaml_errors(place):
        root = _compose(text, place)
        return root and _ValueLoader("").construct_document(root)


def read_settings(name: str, owners: Mapping[str, type[Settings]]) -> dict[str, Any]:
    """Return the file's settings, and export the environment variables under its `env` key, as TRL does."""
    path = Path(user_path(name, "config"))
    text = read_text_file(path, _MAX_MEGABYTES)
    with _yaml_errors(str(path)):
        root = _compose(text, str(path))
        if not isinstance(root, yaml.MappingNode) or root.tag != f"{_TAG}map":
            raise InputError(f"{path} must hold lines of the form `name: value`.")
        _warn_of_repeats(root, path)
        values, texts = (loader("").construct_document(root) for loader in (_ValueLoader, _TextLoader))
    environment = values.pop("env", None) or {}
    settings = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in owners:
            raise InputError(f"{path}: there is no setting {key!r}.{suggest(name, owners)}")
        hint = field_types(owners[name]).get(name)
        members = type_members(hint or type(None))
        is_text = (str in members or name == "datasets") and not (isinstance(value, bool) and bool in members)
        settings[name] = parse_constant(texts[key] if is_text else value, members)
    _export(environment, texts.get("env"), path)
    return settings


def _compose(text: str, place: str) -> yaml.Node | None:
    """Parse a document. Aliases can multiply its size, so that is measured before any value is built."""
    root = yaml.compose(text, yaml.SafeLoader)
    size, stack = 0, [(root, 1)] if root else []
    while stack:
        node, depth = stack.pop()
        size += 1 + len(node.value)
        if size > _MAX_MEGABYTES * 10**6:
            raise InputError(f"{place}: its aliases expand to more than {_MAX_MEGABYTES} MB, the limit for settings.")
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            stack += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            stack += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.ScalarNode) and node.style == '"' and re.match("[A-Za-z]:[\0-\x1f]", node.value):
            problem = f"{place}, line {node.start_mark.line + 1}: a backslash in double quotes starts an escape"
            raise InputError(f"{problem}. Put a Windows path in single quotes.")
    return root


@contextmanager
def _yaml_errors(place: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{place}: it is nested too deeply; the limit is {MAX_DEPTH} levels.") from None
    except (yaml.YAMLError, ValueError, KeyError) as error:
        mark = getattr(error, "problem_mark", None)
        reason = getattr(error, "problem", None) or getattr(error, "reason", None) or error
        is_escape = "double-quoted" in (getattr(error, "context", None) or "") and "escape" in str(reason)
        advice = " Put a Windows path in single quotes." if is_escape else ""
        location = f"{place}, line {mark.line + 1}" if mark else place
        raise InputError(f"{location}: it is not valid YAML ({reason}).{advice}") from None


def _warn_of_repeats(root: yaml.MappingNode, path: Path) -> None:
    lines: dict[str, int] = {}
    for key in (key for key, _ in root.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
        name, line = key.value.replace("-", "_"), key.start_mark.line + 1
        if name in lines:
            logger.warning(f"{path}: {name} is set on lines {lines[name]} and {line}. The later one counts.")
        lines[name] = line


def _export(values: object, texts: Any, path: Path) -> None:
    if not isinstance(values, dict):
        raise InputError(f"{path}: env must hold lines of the form `NAME: value`.")
    for name, value in values.items():
        try:  # TRL exports true as True.
            os.environ[str(name)] = str(value if isinstance(value, bool) else texts.get(name, value))
        except (ValueError, OSError) as error:
            raise InputError(f"{path}: env cannot set {name!r}: {error}.") from None
