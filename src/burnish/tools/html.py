"""Charts, and HTML pages that work offline. The template engine escapes everything that goes into a page."""

import re
from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import count, cycle
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from burnish.utils import InputError, escape_control_chars, io
from burnish.utils.text import open_text_file

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_MAX_POINTS = 600
Series = tuple[Sequence[float], Sequence[float]]  # The x values and the y values.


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


def line_chart(series: Sequence[Series], x_label: str, y_label: str = "") -> str:
    """Draw a line for every series, averaging long ones. Like the other charts, it is returned as an SVG data URL."""
    axes = _new_axes(x_label, y_label)
    for (x, y), color in zip(series, cycle(COLORS)):
        if len(x) > _MAX_POINTS:
            x, y = ([float(part.mean()) for part in np.array_split(np.array(axis), _MAX_POINTS)] for axis in (x, y))
        axes.plot(x, y, color=color, linewidth=1.4, marker="o" if len(x) <= 40 else "", markersize=3)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _data_url(axes)


def scatter_chart(series: Sequence[Series], x_label: str, y_label: str) -> str:
    """Draw points that are numbered from 1 across all series."""
    axes, numbers = _new_axes(x_label, y_label), count(1)
    for (x, y), color in zip(series, cycle(COLORS)):
        axes.scatter(x, y, color=color)
        for point in zip(x, y, strict=True):
            axes.annotate(str(next(numbers)), point, xytext=(5, -3), textcoords="offset points")
    axes.margins(0.12)
    return _data_url(axes)


def bar_chart(values: Mapping[str, float], x_label: str, highlighted: Collection[int]) -> str:
    """Draw horizontal bars, in gray except at the `highlighted` indices."""
    axes = _new_axes(x_label, "")
    colors = [COLORS[0] if index in highlighted else "#b4bcc4" for index in range(len(values))]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colors), fmt="%.0f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.grid(False)
    return _data_url(axes)


def histogram(values: Sequence[float], x_label: str, y_label: str) -> str:
    """Draw a histogram of 40 bins."""
    axes = _new_axes(x_label, y_label)
    axes.hist(values, bins=40, color=COLORS[0])
    return _data_url(axes)


def _new_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.4, 2.6), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8ebee")
    return axes


def _data_url(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    with rc_context({"svg.hashsalt": "burnish"}):  # With a fixed salt and no date, equal data gives equal bytes.
        axes.figure.savefig(file := BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + b64encode(file.getvalue()).decode()
