"""The charts of the HTML pages, as SVG data URLs."""

from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from io import BytesIO
from itertools import count, cycle

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_MAX_POINTS = 600
Series = tuple[Sequence[float], Sequence[float]]  # The x values and the y values.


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
