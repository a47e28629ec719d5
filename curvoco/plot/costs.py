"""The picture of a table of projection costs."""

import itertools
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from curvoco.base import checks
from curvoco.plot.style import AS_TEXT, COLOURS, add_legend

_KEYS = ("set", "dim", "batch", "dtype", "operation")
_MEASURES = {
    "point_seconds": "seconds per point",
    "compile_seconds": "seconds to compile",
    "error": "relative error",
}
_MARKERS = "os^Dv<>P"
_NO_ERROR = 1e-17  # where a log scale shows an error of zero: below the rounding of float64
_BAND = 0.6  # the part of a set's row that its marks spread over


def projection_costs(table: pd.DataFrame) -> Figure:
    """Draw the table of `cv.projection_costs`, or some of its rows. Returns the figure.

    Each operation has a column of panels: time per point, compile time and error. A mark's colour
    is its dimension and its shape is its batch size; float64 is hollow.
    """
    table = _checked(table)
    table["error"] = table["error"].clip(lower=_NO_ERROR)
    names, operations = list(table["set"].unique()), list(table["operation"].unique())
    colours = dict(zip(sorted(table["dim"].unique()), itertools.cycle(COLOURS)))
    markers = dict(zip(sorted(table["batch"].unique()), itertools.cycle(_MARKERS)))
    series: list[Any] = list(table.groupby(["dim", "batch", "dtype"]))
    shifts = _BAND * ((np.arange(len(series)) + 0.5) / len(series) - 0.5)

    height = 0.8 + len(names) * min(0.18 + 0.02 * len(series), 0.5)
    size = (max(1.2 + 2.9 * len(operations), 6.4), min(0.8 + len(_MEASURES) * height, 40))
    figure = plt.figure(figsize=size, layout="constrained")
    panels = figure.subplots(
        len(_MEASURES), len(operations), sharex="row", sharey=True, squeeze=False
    )
    for row, (measure, label) in zip(panels, _MEASURES.items(), strict=True):
        for panel, operation in zip(row, operations, strict=True):
            _frame(panel, names, label)
            for ((dim, batch, dtype), part), shift in zip(series, shifts, strict=True):
                part = part[part["operation"] == operation]
                places = part["set"].map(names.index).to_numpy(float) + shift
                look = _look(colours[dim], markers[batch], dtype)
                _marks(panel, part[measure].to_numpy(float), places, look)
        _whole_decades(row[0], table[measure].to_numpy(float))
    for panel, operation in zip(panels[0], operations, strict=True):
        panel.set_title(operation, **AS_TEXT)

    looks = {f"dim {dim}": _look(colour, "o") for dim, colour in colours.items()}
    for batch, dtype in table.groupby(["batch", "dtype"]).size().index:
        looks[f"batch {batch}, {dtype}"] = _look("0.4", markers[batch], dtype)
    handles = [Line2D([], [], **look) for look in looks.values()]
    add_legend(figure, handles, list(looks), loc="outside upper center", ncols=int(size[0] / 1.6))
    return figure


def _checked(table: Any) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"table must come from cv.projection_costs, got {checks.shown(table)}")
    table = table.reset_index()
    if missing := [name for name in (*_KEYS, *_MEASURES) if name not in table]:
        raise ValueError(f"table has no column {', '.join(missing)}: use cv.projection_costs")
    if table.empty:
        raise ValueError("table must not be empty")
    return table.astype({"set": str})


def _look(colour: str, marker: str, dtype: str | None = None) -> dict[str, Any]:
    face = "none" if dtype == "float64" else colour
    return {"color": colour, "marker": marker, "markerfacecolor": face, "ms": 5, "ls": "none"}


def _frame(panel: Axes, names: list[str], label: str) -> None:
    panel.set(xscale="log", xlabel=label, ylim=(len(names) - 0.5, -0.5))
    panel.set_yticks(range(len(names)), names, **AS_TEXT)
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.grid(axis="x", alpha=0.3)
    for place in range(0, len(names), 2):
        panel.axhspan(place - 0.5, place + 0.5, color="0.95", linewidth=0, zorder=0)


def _marks(panel: Axes, values: np.ndarray, places: np.ndarray, look: dict[str, Any]) -> None:
    finite = np.isfinite(values)
    panel.plot(values[finite], places[finite], scalex=False, **look)
    for place in places[~finite]:  # a failure must not look like a gap in the table
        where: dict[str, Any] = {"transform": panel.get_yaxis_transform(), "ha": "right"}
        panel.text(0.99, place, "NaN", color=look["color"], size="small", va="center", **where)


def _whole_decades(panel: Axes, values: np.ndarray) -> None:
    exponents = np.log10(values[np.isfinite(values) & (values > 0)])
    low, high = (exponents.min(), exponents.max()) if exponents.size else (0, 0)
    panel.set_xlim(10 ** np.floor(low - 0.1), 10 ** np.ceil(high + 0.1))
