"""The picture of a set in the plane."""

from types import SimpleNamespace

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import curvoco as cv
from curvoco.plot.outline import outline

CORNERS = np.array([[0.0, 0], [2, -0.01], [4, 0], [3, 1], [1, 1]])
BOX = cv.sets.Box([-1.0, -1.0], [1.0, 1.0])


def hull(corners, **members):
    """A user's polygon."""

    def minimize_linear(g):
        return jnp.asarray(corners)[jnp.argmin(corners @ g)]

    return SimpleNamespace(shape=(2,), minimize_linear=minimize_linear, **members)


def captions(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.fixture(autouse=True)
def closing():
    yield
    plt.close("all")


@pytest.mark.parametrize("corners", [CORNERS, CORNERS[2:4], CORNERS[:1]], ids=len)
def test_an_outline_has_exactly_the_corners(x64, corners):
    np.testing.assert_array_equal(
        np.unique(outline(hull(corners)), axis=0), np.unique(corners, axis=0)
    )


def test_a_thin_far_off_curve_is_smooth(x64):
    axes, center = np.array([1.0, 1e-4]), np.array([1e6, -3.0])
    unit = (outline(cv.sets.Ellipsoid(axes, center)) - center) / axes
    np.testing.assert_allclose(np.hypot(*unit.T), 1, atol=1e-8)
    turns = np.diff(np.unwrap(np.arctan2(*unit.T[::-1])))
    assert turns.min() > 0 and turns.max() < 0.04 and turns.sum() > 2 * np.pi - 0.04


@pytest.mark.parametrize("tilt", [1.0, 1e-3])
def test_the_sphere_is_drawn_and_the_set_stays_large(tilt):
    g = np.array([1.0, tilt])
    figure = cv.plot.geometry(BOX, g)
    (panel,) = figure.axes
    star, circle = (line.get_xydata() for line in panel.lines[:2])
    radius = np.hypot(*g) / tilt
    np.testing.assert_array_equal(star, [[-1, -1]])
    np.testing.assert_allclose(np.hypot(*(circle - (star + g / tilt)).T), radius)
    assert f"enclosing sphere, ρ = {radius:.3g}" in captions(figure)
    assert np.ptp(panel.get_xlim()) < 4 and np.ptp(panel.get_ylim()) < 4


def test_the_legend_says_what_is_known_of_the_sphere():
    def refuse(g):
        raise ValueError("too large")

    for enclosing_sphere, words in [
        (lambda g: SimpleNamespace(radius=np.inf, exact=True), "no enclosing sphere"),
        (lambda g: SimpleNamespace(radius=9.0, exact=False), "ρ ≤ 9"),
        (lambda g: SimpleNamespace(radius=np.inf, exact=False), "cannot tell"),
        (refuse, "cannot tell"),
    ]:
        figure = cv.plot.geometry(hull(CORNERS, enclosing_sphere=enclosing_sphere), [0, -1])
        assert words in captions(figure)[-1]


def test_paths_come_from_arrays_or_results_and_names_stay_text():
    names, points = ["$a_$", "_b"], np.linspace(-1, 1, 12).reshape(2, 1, 3, 2)
    dims = ("learner", "seed", "round", "coordinate")
    decisions = xr.DataArray(points, {"learner": names}, dims)
    for path in (decisions.T, dict(zip(names, points[:, 0], strict=True))):
        figure = cv.plot.geometry(BOX, path=path)
        assert captions(figure) == ["Box", *names]
        np.testing.assert_array_equal(figure.axes[0].lines[3].get_xydata(), points[1, 0])
    figure.canvas.draw()  # fails if a name is read as mathematics
    assert cv.plot.geometry(BOX, path=decisions[0], ax=figure.axes[0]) is figure


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((cv.sets.Ball(3),), "domain must be two-dimensional"),
        ((BOX, [1, 2, 3]), "g must have 2 entries"),
        ((BOX, [0, 0]), "g must not be zero"),
        ((BOX, None, {"a": np.zeros((2, 5))}), r"path\['a'\] must have shape \[T, 2\]"),
        (
            (BOX, None, xr.DataArray(np.zeros((2, 2, 2)), dims=("seed", "round", "coordinate"))),
            "select one seed",
        ),
    ],
)
def test_a_mistake_is_refused_before_a_figure_opens(compilations, arguments, message):
    opened = plt.get_fignums()
    with compilations() as seen, pytest.raises(ValueError, match=message):
        cv.plot.geometry(*arguments)
    assert not seen and plt.get_fignums() == opened
