"""One HTML file that works offline. The template engine escapes all that goes into it."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from burnish.core import storage
from burnish.core.console import visible
from burnish.core.errors import InputError


def check_page(path: Path, kind: str) -> None:
    """Refuse to write over anything but an earlier page of this kind."""
    if any(each.is_file() for each in path.parents):
        raise InputError(f"Cannot write {path}: one of its folders is a file.")
    if path.is_dir() or (path.exists() and f'content="burnish {kind}"'.encode() not in path.read_bytes()[:1000]):
        raise InputError(f"{path} is not a page of `burnish {kind}`, so it stays. Choose another place.")


def write_page(path: Path, kind: str, **values: Any) -> None:
    engine = Environment(
        loader=PackageLoader("burnish.inspect"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    engine.filters["spelt"] = lambda token: token.replace("\n", "\\n").replace("\t", "\\t").replace(" ", "\N{OPEN BOX}")
    page = engine.get_template(f"{kind}.html").render(kind=kind, **values)
    with storage.writing(str(path)), storage.staging(path) as folder:  # a browser may be reloading it
        (folder / "page").write_text(page, encoding="utf-8", errors="backslashreplace")
        (folder / "page").replace(path)
