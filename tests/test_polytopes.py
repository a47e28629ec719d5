"""Polytopes as people write them: redundant, badly scaled, degenerate and flat."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.spatial import ConvexHull
from zoo import random_rotation, random_rows

from curvoco.sets import Box, Polytope, Simplex, Truncated
from curvoco.sets.solvers import blocks
from curvoco.sets.solvers.rows import Rows

SQUARE = np.array([[1.0, 0], [0, 1], [-1, 0], [0, -1]])


@jax.jit
def answers(domain, points):
    nearest, lowest = jax.vmap(domain.project)(points), jax.vmap(domain._minimize_linear)(points)
    return nearest, lowest, jax.vmap(domain.contains)(nearest) & jax.vmap(domain.contains)(lowest)


def awkward(kind, rng, dim=12, count=40):
    """All of one shape, so that they compile once."""
    normals, bounds = random_rows(rng, dim, count)
    if kind == "repeated":
        scales = 10 ** rng.uniform(-15, 15, count)
        normals, bounds = random_rows(rng, dim, count // 2)
        return np.tile(normals, (2, 1)) * scales[:, None], np.tile(bounds, 2) * scales
    if kind == "equations":
        inner, outer = random_rows(rng, dim, count - 12)
        flat, through = normals[:6], normals[:6] @ rng.normal(size=dim) / 100
        return np.vstack([inner, flat, -3 * flat]), np.r_[outer, through, -3 * through]
    if kind == "cone":  # all rows but one meet at the origin
        normals[:, 0] = -np.linalg.norm(normals[:, 1:], axis=1)
        normals[count // 2 :, 1:] = -normals[: count // 2, 1:]
        return np.vstack([normals[:-1], np.eye(dim)[0]]), np.r_[np.zeros(count - 1), 1]
    return {
        "point": (normals, normals @ rng.normal(size=dim)),
        "thin": (normals * np.geomspace(1, 1e6, dim), bounds),
        "offset": (normals, bounds + normals @ np.full(dim, 100)),
    }[kind]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", ["repeated", "equations", "cone", "point", "thin", "offset"])
def test_awkward_rows_give_feasible_and_optimal_answers(kind, dtype):
    rng = np.random.default_rng(0)
    normals, bounds = awkward(kind, rng)
    points = rng.normal(size=(300, 12)) * 10 ** rng.uniform(-1, 20, (300, 1)) ** (np.c_[:300] % 2)
    with jax.enable_x64(dtype == "float64"):
        found = answers(Polytope(normals, bounds), points.astype(dtype))
    nearest, lowest, inside = (np.asarray(answer, float) for answer in found)
    assert inside.all()
    lengths = np.linalg.norm(normals, axis=1)
    rows = normals / lengths[:, None], bounds / lengths
    tolerance = (1e-4 if dtype == "float32" else 1e-6) * (1 + np.abs(lowest).max())
    for y, x, vertex in zip(points[:4], nearest, lowest, strict=False):
        for g, best in (x - y, x), (y, vertex):
            g = g / np.linalg.norm(g)
            least = linprog(g, *rows, bounds=(None, None), options={"presolve": False}).fun
            assert g @ best == pytest.approx(least, abs=tolerance)


@pytest.mark.slow
def test_in_many_dimensions_a_guess_is_used_only_where_it_is_right(x64):
    rng, dim = np.random.default_rng(0), blocks.FROM_DIM
    normals, bounds = random_rows(rng, dim, 4 * dim)
    normals[1], bounds[1], bounds[2] = 3 * normals[0], 3 * bounds[0], np.inf
    points = rng.normal(size=(40, dim)) * np.geomspace(0.05, 1e3, 40)[:, None]
    domain = Polytope(normals, bounds)

    def one(y):
        found = blocks.guess(Rows.of(normals, bounds), y)[1]
        return domain.project(y), domain.project(y, np.eye(dim)), found

    quick, exact, found = jax.jit(jax.vmap(one))(points)
    assert_allclose(quick, exact, rtol=0, atol=1e-11)
    assert 8 < found.sum() < 40


def test_an_equation_that_is_met_still_shapes_the_derivative():
    segment = Polytope(SQUARE, [1, 0, 1, 0])
    slopes = jax.jit(jax.vmap(jax.jacfwd(segment.project)))(np.array([[0.2, 0], [0, 0]]))
    assert_allclose(slopes, 2 * [np.diag([1, 0])])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bounds", "g", "radius"),
    [
        ([1e3, 1e-3, 1e3, 1e-3], [1, 0], np.inf),
        ([1e3, 1e-3, 1e3, 1e-3], [1, 1e-7], 1e4),
        ([1e6 + 1, 1e6 + 1, 1 - 1e6, 1 - 1e6], [1, 1], 2**0.5),
        ([101, 101, -99, -99], [1, 1e-4], 1e4),
    ],
)
def test_thin_and_distant_squares_keep_their_corners_in_float32(bounds, g, radius):
    domain, box = Polytope(SQUARE, bounds), Box(np.negative(bounds[2:]), bounds[:2])
    assert_allclose(traced_geometry(domain, np.array(g, "f")), [box.diameter, radius], rtol=1e-6)


@jax.jit
def traced_geometry(domain, g):
    return domain.diameter, domain._enclosing_radius(g) * jax.numpy.linalg.norm(g)


@pytest.mark.slow
def test_rows_repeated_to_within_rounding_add_no_vertex():
    turn = random_rotation(np.random.default_rng(0), 3)
    faces = ConvexHull(np.array(list(itertools.product([0, 1], repeat=3))) @ turn).equations
    domain = Polytope(
        faces[:, :-1] * np.linspace(1, 3, 12)[:, None], -faces[:, -1] * np.linspace(1, 3, 12)
    )
    assert_allclose([domain.diameter, *domain.center], [3**0.5, *turn.sum(axis=0) / 2])


@pytest.mark.slow
def test_rows_that_say_nothing_change_nothing():
    rows = np.vstack([SQUARE * [[1e-60], [1e60], [1], [1]], [0, 0], [1, 1], [1, 2], [1, 0]])
    domain = Polytope(rows, [1e-60, 2e60, 1, 0, 0, np.inf, 1e300, 1])
    assert_allclose(jax.jit(domain.project)(np.array([3.0, 3.0])), [1, 2])  # the rows as constants
    assert_allclose(domain.center, [0, 1], atol=1e-15)
    assert (domain.diameter, domain.circumradius) == pytest.approx((8**0.5, 2**0.5))
    assert domain.upper_bounds == ()


def test_a_thin_diamond_keeps_its_tips_in_float32():
    domain = Polytope([[a * 1e6, b] for a, b in itertools.product([1, -1], repeat=2)], np.ones(4))
    assert_allclose(domain.project([0.0, 1.5]), [0, 1], atol=1e-6)
    assert not domain.contains([0.0, 1.01])


def test_a_flat_polytope_is_measured_like_the_simplex_that_it_is():
    simplex = Simplex(4)
    domain = Polytope(*simplex._halfspaces())
    assert_allclose(domain.center, simplex.center)
    assert (domain.diameter, domain.circumradius) == pytest.approx((2**0.5, 0.75**0.5))


@pytest.mark.slow
def test_a_large_polytope_gives_labelled_bounds_or_refuses():
    box = Box(np.zeros(14), np.arange(1.0, 15))
    domain = Polytope(*box._halfspaces())
    assert domain.upper_bounds == ("circumradius", "diameter")
    assert_allclose(domain.center, box.center)
    assert (domain.diameter, domain.circumradius) == pytest.approx((box.diameter, box.circumradius))
    with pytest.raises(ValueError, match="too many to list"):
        domain._enclosing_radius(np.ones(14))


def test_sizes_follow_traced_bounds(x64):
    sizes = jax.jit(jax.value_and_grad(lambda b: Polytope(SQUARE, b).diameter))
    diameter, slopes = sizes(np.array([3.0, 4, 0, 0]))
    assert_allclose([diameter, *slopes], [5, 0.6, 0.8, 0.6, 0.8])


def test_an_empty_or_unbounded_polytope_that_is_traced_gives_no_answer():
    project = jax.jit(lambda b: Polytope(SQUARE, b).project([3.0, 0.0]))
    assert np.isnan(project(np.array([1.0, 1, -2, 1]))).all()
    lowest = jax.jit(lambda b: Polytope(SQUARE, b)._minimize_linear(np.ones(2, "f")))
    assert np.isnan(lowest(np.array([1.0, 1, np.inf, 1]))).all()


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
@pytest.mark.parametrize(
    ("rows", "bounds", "message"),
    [
        (SQUARE, [1, 1, -1.000001, 1], r"empty: rows \[0, 2\]"),
        ([*SQUARE, [0, 0]], [1, 1, 1, 1, -1], "empty: no point meets row 4"),
        (SQUARE[:3], [1, 1, 1], "unbounded"),
        (SQUARE, [1, 1, np.inf, 1], "unbounded"),
        ([[1, 1], [-1, -1], [2, 2]], [1, 1, 1], "unbounded"),
        (SQUARE, [1, 1, 1], "A has 4 rows, but b has 3"),
        (SQUARE, [1, 1, 1, np.nan], "b must be a number"),
    ],
)
def test_bad_rows_are_named(rows, bounds, message, unit):
    with pytest.raises(ValueError, match=message):
        Polytope(rows, np.multiply(bounds, unit))


@pytest.mark.slow
def test_traced_unbounded_polytope_has_infinite_sizes():
    @jax.jit
    def measure(slope):
        polytope = Polytope([[-1, 0], [0, -1], [slope, 1]], [0, 0, 1])
        sphere = polytope.enclosing_sphere([1.0, 1.0])
        return polytope.diameter, sphere.radius, Truncated(polytope, [0, 1], 5).diameter

    np.testing.assert_allclose(measure(1.0), [2**0.5, 0.5**0.5, 2**0.5], rtol=1e-6)
    assert np.isposinf([measure(0.0), measure(-1.0)]).all()
