"""HTML pages that work offline. The template engine escapes everything that goes into a page."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from burnish.utils import InputError, escape_control_chars, io
from burnish.utils.text import open_text_file


def _file_matches(path: Path, pattern: str, max_chars: int = 1 << 20) -> bool:
    """Return whether `path` is a text file with this pattern near its start. An editor may have saved it again."""
    if path.is_file():
        with suppress(InputError), open_text_file(path) as text:
            return re.search(pattern, text.read(max_chars)) is not None
    return False


def check_page(path: Path, kind: str) -> None:
    """Refuse to overwrite anything but an earlier page of this kind."""
    if any(parent.is_file() for parent in path.parents):
        raise InputError(f"Cannot write {path}: one of its folders is a file.")
    if path.exists() and not _file_matches(path, f'content="burnish {kind}"', 1000):
        raise InputError(f"{path} is not a page of `burnish {kind}`, so it stays. Choose another place.")


def check_output_dir(folder: Path, kind: str, patterns: Mapping[str, str]) -> None:
    """Refuse a folder in which `burnish {kind}` would replace what it did not write.

    `patterns` has, for each file that it writes beside report.html, a regular expression that such a file matches.
    """
    check_page(folder / "report.html", kind)
    for name, pattern in patterns.items():
        entry = folder / Path(name).parts[0]  # A subfolder is replaced whole.
        if entry.exists() and not _file_matches(folder / name, pattern):
            raise InputError(f"{entry} was not written by `burnish {kind}`, so it stays. Choose another output_dir.")


def write_page(path: Path, kind: str, **values: object) -> None:
    """Render `templates/{kind}.html` and replace `path` atomically, because a browser may be reloading it."""
    engine = Environment(loader=PackageLoader("burnish.tools"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    engine.undefined = StrictUndefined
    engine.finalize = lambda value: escape_control_chars(value) if type(value) is str else value
    engine.filters["visible"] = lambda token: token.translate(str.maketrans({"\n": r"\n", "\t": r"\t", " ": "␣"}))
    io.write_text(path, engine.get_template(f"{kind}.html").render(kind=kind, **values))
