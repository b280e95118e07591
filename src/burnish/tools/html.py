"""One HTML file that works offline. The template engine escapes all that goes into it."""

from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from io import BytesIO
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from burnish.utils import io
from burnish.utils.errors import InputError
from burnish.utils.logging import escape_control_chars


def check_page(path: Path, kind: str) -> None:
    """Refuse to write over anything but an earlier page of this kind."""
    if any(each.is_file() for each in path.parents):
        raise InputError(f"Cannot write {path}: one of its folders is a file.")
    if path.is_dir() or (path.exists() and f'content="burnish {kind}"'.encode() not in path.read_bytes()[:1000]):
        raise InputError(f"{path} is not a page of `burnish {kind}`, so it stays. Choose another place.")


def write_page(path: Path, kind: str, **values: Any) -> None:
    engine = Environment(
        loader=PackageLoader("burnish.tools"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_chars(value) if type(value) is str else value,
    )
    engine.filters["spelt"] = lambda token: token.replace("\n", "\\n").replace("\t", "\\t").replace(" ", "\N{OPEN BOX}")
    page = engine.get_template(f"{kind}.html").render(kind=kind, **values)
    with io.report_write_errors(str(path)), io.staging_dir(path) as folder:  # a browser may be reloading it
        (folder / "page").write_text(page, encoding="utf-8", errors="backslashreplace")
        (folder / "page").replace(path)


COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_MOST_POINTS = 600

Series = tuple[Sequence[float], Sequence[float]]


def lines(series: Sequence[Series], x_label: str, y_label: str = "") -> str:
    axes = _axes(x_label, y_label)
    for (x, y), colour in zip(series, cycle(COLOURS)):
        if len(x) > _MOST_POINTS:
            x, y = ([float(part.mean()) for part in np.array_split(np.array(each), _MOST_POINTS)] for each in (x, y))
        axes.plot(x, y, color=colour, linewidth=1.4, marker="o" if len(x) <= 40 else "", markersize=3)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _image(axes)


def points(series: Sequence[Series], x_label: str, y_label: str) -> str:
    """Numbered from 1, through all series."""
    axes, numbers = _axes(x_label, y_label), count(1)
    for (x, y), colour in zip(series, cycle(COLOURS)):
        axes.scatter(x, y, color=colour)
        for place in zip(x, y, strict=True):
            axes.annotate(str(next(numbers)), place, xytext=(5, -3), textcoords="offset points")
    axes.margins(0.12)
    return _image(axes)


def bars(values: Mapping[str, float], x_label: str, marked: Collection[int] = ()) -> str:
    axes = _axes(x_label, "")
    colours = [COLOURS[0] if index in marked else "#b4bcc4" for index in range(len(values))]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt="%.0f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.grid(False)
    return _image(axes)


def histogram(values: Sequence[float], x_label: str, y_label: str) -> str:
    axes = _axes(x_label, y_label)
    axes.hist(values, bins=40, color=COLOURS[0])
    return _image(axes)


def _axes(x_label: str, y_label: str) -> Any:
    axes = Figure(figsize=(4.4, 2.6), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8ebee")
    return axes


def _image(axes: Any) -> str:
    with rc_context({"svg.hashsalt": "burnish"}):
        axes.figure.savefig(file := BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + b64encode(file.getvalue()).decode()
