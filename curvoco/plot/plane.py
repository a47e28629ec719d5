"""The picture of a set in the plane, with its optimum, its enclosing sphere and learners' paths."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from curvoco.base import checks
from curvoco.base.x64 import switch_x64
from curvoco.plot.outline import outline
from curvoco.plot.style import add_legend, distinct_looks

# The radius of the largest sphere that is shown whole, over the length of the set.
_LARGEST_IN_VIEW, _LARGEST_BESIDE_PATHS = 1.5, 0.7
_MARGIN = 0.14  # around what is in view, over its length; the arrow fits in it
_FLATTEST = 0.5  # the shorter side of the view over the longer
_ARROW_POINTS = 24
_MAX_DOTTED = 200  # the longest path that has a dot for each decision
_BELOW = {"borderaxespad": 4.5}  # in font sizes

type Entry = tuple[Any, str]  # of the legend


def geometry(
    domain: Any, g: ArrayLike | None = None, path: Any = None, ax: Axes | None = None
) -> Figure:
    """Draw a two-dimensional set to scale. Returns the figure.

    With a gradient `g`, it shows the minimiser of `<g, x>` and the enclosing sphere there; of a
    large sphere, only the arc near the set. `path` is a `[T, 2]` array of decisions, one seed's
    `decisions` from a result, or a dict of names to such. A path runs from a ring to a square.
    """
    _check_domain(domain)
    gradient = None if g is None else _checked_gradient(g)
    paths = _checked_paths(path)
    with switch_x64(True):
        boundary, best = outline(domain), None if gradient is None else _optimum(domain, gradient)

    panel = ax or plt.figure(figsize=(6.4, 4.8), layout="constrained").add_subplot()
    (body,) = panel.fill(*boundary.T, facecolor="0.92", edgecolor="0.25", linewidth=1.5)
    if not np.ptp(boundary, axis=0).any():
        panel.plot(*boundary[0], "o", color="0.25")
    entries: list[Entry] = [(body, type(domain).__name__)]
    in_view = [boundary, *paths.values()]
    if best is not None:
        optimum, inward, radius, caption = best
        entries.append(_draw_optimum(panel, optimum, inward))
        if np.isfinite(radius):
            length = np.hypot(*np.ptp(boundary, axis=0))
            circle = _circle(optimum, inward, radius, length)
            entries.append((panel.plot(*circle.T, "--", color="0.25", linewidth=1)[0], caption))
            if radius <= length * (_LARGEST_BESIDE_PATHS if paths else _LARGEST_IN_VIEW):
                panel.plot(*(optimum + radius * inward), "+", color="0.25")
                in_view.append(circle)
        else:
            entries.append((Line2D([], [], linestyle="none"), caption))
    for (name, points), look in zip(paths.items(), distinct_looks(len(paths)), strict=True):
        entries.append((_draw_path(panel, points, look), name))

    _frame(panel, np.concatenate(in_view))
    handles, names = zip(*entries, strict=True)
    figure: Any = panel.get_figure(root=True)
    if ax is None:
        add_legend(figure, handles, names, loc="outside lower center", ncols=2)
    elif figure.get_layout_engine():  # it makes room for a legend under the axis label
        add_legend(panel, handles, names, loc="upper center", bbox_to_anchor=(0.5, 0), **_BELOW)
    else:
        add_legend(panel, handles, names, loc="upper right")
    return figure


def _check_domain(domain: Any) -> None:
    sized_by = "shape" if hasattr(domain, "shape") else "center"
    checks.has_members("domain", domain, ["minimize_linear", sized_by], "sets.Ball(2)")
    shape = tuple(domain.shape if sized_by == "shape" else np.shape(domain.center))
    if shape != (2,):
        raise ValueError(f"domain must be two-dimensional, but its points have shape {shape}")


def _checked_gradient(g: ArrayLike) -> np.ndarray:
    gradient = checks.reals("g", g, ndim=1).astype(float)
    if gradient.shape != (2,):
        raise ValueError(f"g must have 2 entries, got {gradient.size}")
    if not gradient.any():
        raise ValueError("g must not be zero, which makes every point optimal")
    return gradient


def _checked_paths(path: Any) -> dict[str, np.ndarray]:
    if path is None:
        return {}
    if isinstance(path, xr.Dataset):
        raise TypeError("path must be decisions, not a result: try result['decisions'].sel(seed=0)")
    if isinstance(path, Mapping):
        return {str(key): _checked_path(f"path[{key!r}]", part) for key, part in path.items()}
    if isinstance(path, xr.DataArray) and "learner" in path.coords:
        parts = path if "learner" in path.dims else path.expand_dims("learner")
        return {
            str(part["learner"].item()): _checked_path("path", part)
            for part in parts.transpose("learner", ...)
        }
    return {"path": _checked_path("path", path)}


def _checked_path(name: str, path: Any) -> np.ndarray:
    if isinstance(path, xr.DataArray) and "round" in path.dims:
        others = [str(dim) for dim in path.dims if dim not in ("round", "coordinate")]
        if open_dims := [dim for dim in others if path.sizes[dim] > 1]:
            raise ValueError(f"{name} must be one trajectory: select one {', '.join(open_dims)}")
        path = path.squeeze(others).transpose("round", ...)
    try:
        points = np.ma.filled(np.ma.asarray(path, float), np.nan)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of numbers, got {checks.shown(path)}") from None
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"{name} must have shape [T, 2], got {points.shape}")
    # A result has NaN past a run's horizon, and after a learner has failed.
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        raise ValueError(f"{name} must have a finite point")
    return points


def _optimum(domain: Any, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray, float, str]:
    """The minimiser, the unit normal that points from it into the set, and the sphere there."""
    point = np.asarray(domain.minimize_linear(gradient), float)
    return point, gradient / np.hypot(*gradient), *_sphere(domain, gradient)


def _sphere(domain: Any, gradient: np.ndarray) -> tuple[float, str]:
    """The radius of the enclosing sphere, infinite if none is known, and its caption."""
    unknown = np.inf, "the set cannot tell its enclosing sphere"
    if not hasattr(domain, "enclosing_sphere"):
        return unknown
    try:
        sphere = domain.enclosing_sphere(gradient)
    except ValueError:
        return unknown
    radius, exact = float(sphere.radius), bool(getattr(sphere, "exact", True))
    if np.isfinite(radius):
        caption = "enclosing sphere, ρ = {:.3g}" if exact else "a bound on the sphere, ρ ≤ {:.3g}"
        return radius, caption.format(radius)
    return (radius, "no enclosing sphere, ρ = ∞") if exact and radius > 0 else unknown


def _circle(point: np.ndarray, inward: np.ndarray, radius: float, length: float) -> np.ndarray:
    """The circle through `point`, or its arc within many times the set's `length` of it."""
    widest = np.pi if np.pi * radius <= 20 * length else 20 * length / radius
    angles = np.linspace(-widest, widest, 721)[:, None]
    # Measured from the point, since the centre of a huge circle has no digits left for the set.
    along, across = np.sin(angles), 2 * np.sin(angles / 2) ** 2
    return point + radius * (along * inward[::-1] * [1, -1] + across * inward)


def _draw_optimum(panel: Axes, optimum: np.ndarray, inward: np.ndarray) -> Entry:
    panel.annotate(
        "",
        tuple(optimum),
        tuple(-_ARROW_POINTS * inward),
        textcoords="offset points",
        arrowprops={"arrowstyle": "<-", "shrinkA": 0, "shrinkB": 0},
    )
    (star,) = panel.plot(*optimum, "*", color="black", mec="white", mew=0.5, ms=13, zorder=4)
    return star, "optimum, with the direction −g"


def _draw_path(panel: Axes, points: np.ndarray, look: dict[str, Any]) -> Line2D:
    marker = "." if len(points) <= _MAX_DOTTED else None
    (line,) = panel.plot(*points.T, linewidth=0.9, alpha=0.75, marker=marker, ms=4, **look)
    panel.plot(*points[0], "o", color=look["color"], markerfacecolor="white", zorder=3)
    panel.plot(*points[-1], "s", color=look["color"], markeredgecolor="white", zorder=3)
    return line


def _frame(panel: Axes, points: np.ndarray) -> None:
    """Show the points with equal scales, in a view that is not too flat to read."""
    low, sides = points.min(axis=0), np.ptp(points, axis=0)
    length = sides.max() or max(np.abs(low).max(), 1.0)
    halves = np.maximum(sides, _FLATTEST * length) / 2 + _MARGIN * length
    xlim, ylim = (low + sides / 2 + np.outer([-1, 1], halves)).T
    panel.set(xlim=xlim, ylim=ylim, aspect="equal", xlabel="$x_1$", ylabel="$x_2$")
