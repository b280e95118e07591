"""Parses YAML within limits of size and depth, and with errors that name the line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import yaml

from burnish.utils.errors import InputError

MAX_DEPTH = 100  # of lists and objects in a setting
MAX_MEGABYTES = 1
TAG = "tag:yaml.org,2002:"


class ValueLoader(yaml.SafeLoader):
    """A YAML loader that reads 010 as ten and 1e-6 as a number, and leaves 1:30 and dates as text, unlike YAML 1.1."""

    def construct_word(self, node: yaml.ScalarNode) -> object:
        """Return a scalar as a number if it is written like one, and else as text."""
        text = self.construct_scalar(node)
        if node.style is None and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
            return int(text) if text.lstrip("-+").isdecimal() else float(text)
        is_number = node.tag in (f"{TAG}int", f"{TAG}float") and ":" not in text
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node) if is_number else text


class TextLoader(yaml.SafeLoader):
    """Leaves everything but null as it is written, such as the name 1.10."""

    def construct_text(self, node: yaml.ScalarNode) -> str:
        """Return a scalar as it is written."""
        return node.value


for _kind in ("int", "float", "timestamp", "str"):
    ValueLoader.add_constructor(TAG + _kind, ValueLoader.construct_word)
for _kind in ("int", "float", "timestamp", "bool"):
    TextLoader.add_constructor(TAG + _kind, TextLoader.construct_text)


def parse_value(text: str, place: str) -> object:
    """Return the value that a YAML text holds."""
    with yaml_errors(place):
        root = compose(text, place)
        return root and ValueLoader("").construct_document(root)


def compose(text: str, place: str) -> yaml.Node | None:
    """Parse a document. Aliases can multiply its size, so that is measured before any value is built."""
    root = yaml.compose(text, yaml.SafeLoader)
    size, stack = 0, [(root, 1)] if root else []
    while stack:
        node, depth = stack.pop()
        size += 1 + len(node.value)
        if size > MAX_MEGABYTES * 10**6:
            raise InputError(f"{place}: its aliases expand to more than {MAX_MEGABYTES} MB, the limit for settings.")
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
def yaml_errors(place: str) -> Iterator[None]:
    """Turn an error in parsing or building YAML into one that names the place."""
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
