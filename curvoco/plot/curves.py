"""The picture of a result's regret curves."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from curvoco.plot.style import AS_TEXT, add_legend, distinct_looks
from curvoco.results.layout import find_violations, swept
from curvoco.results.selection import validate_selection

_MAX_PANELS = 12
_MAX_IN_LEGEND = 8
_LEGEND_WIDTH = 1.3  # inches
_NEUTRAL = "0.35"
_MARKERS = {"C1": "", "C2": "s", "C3": "^", "C4": "v", "C5": "D", "C6": "x", "F": "+", "F17": "*"}
_BOUND_LOOKS = {name: {"linestyle": "--", "marker": mark} for name, mark in _MARKERS.items()} | {
    "exact": {"linestyle": "", "marker": "o"},
    "floor": {"linestyle": "-.", "marker": ""},
}
_BOUND_LABELS = {"exact": "FTL, exact", "floor": "Bayes floor"}


def regret(
    result: xr.Dataset,
    ax: Axes | None = None,
    *,
    bounds: bool | str | Iterable[str] = False,
    domain: Any = None,
    env: Any = None,
) -> Figure:
    """Mean regret against the round, with its interval as a band. Returns the figure.

    Rounds are on a log scale, so logarithmic regret is a straight line. A sweep gets a panel for
    each point or, past twelve points, a panel for each learner. `ax` takes a single panel.

    `bounds` adds what `theory` knows, in the colour of each learner for which it holds. It names
    certificates, "exact" for FTL's regret, or "floor". True picks each learner's least certificate
    and both of the others. Certificates lie far above the runs, so with one the regret is on a log
    scale too. `domain` and `env` are needed only where the result cannot describe them.
    """
    result = validate_selection(result)
    names = swept(result)
    learners = [({"learner": i}, name) for i, name in enumerate(_label_learners(result))]
    points = [
        (dict(zip(names, at, strict=True)), _point_title(result, names, at))
        for at in itertools.product(*(range(result.sizes[name]) for name in names))
    ]
    by_point = len(points) <= _MAX_PANELS
    panels, lines = (points, learners) if by_point else (learners, points)
    known = {}
    if bounds is not False and bounds is not None:
        from curvoco.plot.bounds import known_curves  # it loads JAX, which a plain picture does not

        places = [place | at for place, _ in panels for at, _ in lines]
        curves = known_curves(result, [result.isel(place) for place in places], bounds, domain, env)
        known = dict(
            zip(itertools.product(range(len(panels)), range(len(lines))), curves, strict=True)
        )
    figure, axes = _panels(len(panels), ax)
    looks = distinct_looks(len(lines)) if by_point else _graded_looks(len(lines))
    listed = np.unique(
        np.linspace(0, len(lines) - 1, len(lines) if by_point else _MAX_IN_LEGEND)
        .round()
        .astype(int)
    )
    for i, (panel, (place, title)) in enumerate(zip(axes, panels, strict=False)):
        drawn = [
            _curve(panel, result.isel(place | at), name, look)
            for (at, name), look in zip(lines, looks, strict=True)
        ]
        _bounds(panel, [known.get((i, j), {}) for j in range(len(lines))], looks, by_point)
        notion = result.attrs.get("regret")
        ylabel = {None: "regret", "pseudo": "pseudo-regret"}.get(notion, f"{notion} regret")
        panel.set(xscale="log", xlabel="round", ylabel=f"mean {ylabel}")
        panel.set_title(title, fontsize="medium", **AS_TEXT)
        panel.grid(alpha=0.3)
        if panel is axes[0]:
            handles, labels = [drawn[j] for j in listed], [lines[j][1] for j in listed]
            kinds = [kind for kind in _BOUND_LOOKS if any(kind in own for own in known.values())]
            handles += [Line2D([], [], color=_NEUTRAL, **_bound_look(kind)) for kind in kinds]
            labels += [_BOUND_LABELS.get(kind, kind) for kind in kinds]
            if kinds and ax is None:  # the bounds leave no corner free
                figure.set_figwidth(figure.get_figwidth() + _LEGEND_WIDTH)
                add_legend(figure, handles, labels, loc="outside right upper")
            else:
                add_legend(panel, handles, labels, loc="best" if kinds else "upper left")
    return figure


def _bounds(
    panel: Axes, known: list[dict[str, Any]], looks: list[dict[str, Any]], one_floor: bool
) -> None:
    """For each line of the panel, its bounds as rounds and values."""
    for j, (own, look) in enumerate(zip(known, looks, strict=True)):
        for kind, curve in own.items():
            shared = kind == "floor" and one_floor
            if not (shared and j):
                colour = _NEUTRAL if shared else look["color"]
                panel.plot(*curve, color=colour, label=f"_{kind}", **_bound_look(kind))
    if any(kind not in _BOUND_LABELS for own in known for kind in own):
        values = np.concatenate([line.get_ydata() for line in panel.lines])
        values = values[np.isfinite(values)]
        if not (values > 0).any():
            return
        if values.min() > 0:
            panel.set_yscale("log")
        else:
            panel.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(values.max()) - 3))


def _bound_look(kind: str) -> dict[str, Any]:
    return {"linewidth": 1, "markersize": 4, "fillstyle": "none", "markevery": 0.08} | _BOUND_LOOKS[
        kind
    ]


def _label_learners(result: xr.Dataset) -> list[str]:
    """A learner's name, with each violation that it has at any sweep point."""
    labels = [str(name) for name in result["learner"].to_numpy()]
    for violation, flags in find_violations(result).items():
        for i in np.flatnonzero(flags.reshape(len(labels), -1).any(axis=1)):
            labels[i] += f" ({violation.replace('_', ' ')})"
    return labels


def _point_title(result: xr.Dataset, names: list[str], at: tuple[int, ...]) -> str:
    return "\n".join(
        f"{name} = {result[name].to_numpy()[i]!s}" for name, i in zip(names, at, strict=True)
    )


def _panels(count: int, ax: Axes | None) -> tuple[Any, list[Axes]]:
    if ax is not None:
        if count > 1:
            raise ValueError(
                f"ax holds one panel, but this sweep needs {count}; select a point first"
            )
        return ax.get_figure(root=True), [ax]
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = (6.4, 4.4) if count == 1 else (4.4 * columns, 3.4 * rows)
    figure = plt.figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _graded_looks(count: int) -> list[dict[str, Any]]:
    return [{"color": colour} for colour in plt.colormaps["viridis"](np.linspace(0, 0.9, count))]


def _curve(panel: Axes, curve: xr.Dataset, name: str, look: dict[str, Any]) -> Any:
    rounds = curve["round"].to_numpy()
    # A log scale needs positive data limits, which a curve of NaN does not set.
    panel.update_datalim(np.column_stack([rounds, rounds]), updatey=False)
    panel.fill_between(
        rounds, curve["lower"], curve["upper"], color=look["color"], alpha=0.2, linewidth=0
    )
    marker = "o" if len(rounds) < 10 else None
    return panel.plot(rounds, curve["regret"], label=name, marker=marker, **look)[0]
