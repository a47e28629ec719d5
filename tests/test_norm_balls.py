"""The l_p and Schatten balls and the simplex, over their whole range."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from zoo import random_rotation

from curvoco.sets import Ball, LpBall, SchattenBall, Simplex

project_all = jax.jit(lambda domain, points: jax.vmap(domain.project)(points))
lowest_all = jax.jit(lambda domain, points: jax.vmap(domain.minimize_linear)(points))
contains_all = jax.jit(lambda domain, points: jax.vmap(domain.contains)(points).all())


def scattered(rng, dim, count=2000):
    points = rng.normal(size=(count, dim)) * 10 ** rng.uniform(-1, 3, (count, 1))
    points[::3] *= 10 ** rng.uniform(-8, 0, points[::3].shape)
    points[1::3] = np.round(points[1::3])
    return points


@pytest.mark.slow
@pytest.mark.parametrize("p", [1 + 1e-9, 1.001, 1.1, 1.9, 3, 50, 1e4, 1e12])
def test_every_exponent_closes_its_duality_gap(x64, p):
    rng, domain = np.random.default_rng(0), LpBall(9, p)
    y = scattered(rng, 9)
    x = np.asarray(project_all(domain, y))
    y = np.vstack([y[:1000], (x + (y - x) * 10 ** rng.uniform(-16, -2, (len(y), 1)))[1000:]])
    x = np.asarray(project_all(domain, y))
    top = np.abs(y - x).max(axis=1) + 1e-300
    dual = top * np.linalg.norm((y - x) / top[:, None], p / (p - 1), axis=1)
    assert np.all(dual - np.sum((y - x) * x, axis=1) <= 1e-12 * (1 + top))
    single = project_all(domain, y.astype("f"))
    assert contains_all(domain, x) and contains_all(domain, single)
    assert np.all(np.abs(single - x).max(axis=1) <= 1e-5 * (1 + top))


def test_a_traced_exponent_reaches_the_closed_forms(x64):
    y = np.array([2.0, -1.5, 0.0, 0.25])
    general = jax.jit(lambda p: LpBall(4, p).project(y))
    for p in 1.0, 2.0, np.inf:
        assert_allclose(general(p), LpBall(4, p).project(y), atol=1e-13)


@pytest.mark.parametrize("dim", [1, 2, 4, 5, 300])
def test_the_simplex_agrees_with_sorting_in_extended_precision(dim):
    rng = np.random.default_rng(dim)
    y = (scattered(rng, dim, 600) + np.c_[:600] % 2 * rng.normal(size=(600, 1)) * 1e6).astype("f")
    y[0] = np.r_[1, np.full(dim - 1, 1e-3)]  # many small entries, whose rounding adds up
    values = y.astype(np.longdouble) - y.max(axis=1, keepdims=True)
    levels = (np.cumsum(-np.sort(-values), axis=1) - 1) / np.arange(1, dim + 1)
    x = project_all(Simplex(dim), y)
    assert_allclose(x, np.maximum(values - levels.max(axis=1, keepdims=True), 0), atol=2e-7)
    assert contains_all(Simplex(dim), x)


@pytest.mark.parametrize("unit", [1e-30, 1.0, 1e30])
def test_a_wide_ball_rescales_when_its_squares_leave_the_range(unit):
    y = np.outer([0, 1e-3, 1, 1e7], np.arange(9.0) - 2)
    expected = y / np.maximum(np.linalg.norm(y, axis=1, keepdims=True), 1)
    assert_allclose(project_all(Ball(9, unit), y * unit) / unit, expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "p"), [((4, 4), 1), ((3, 4), 3), ((6, 5), np.inf)])
def test_equal_and_zero_singular_values(shape, p):
    rng, side = np.random.default_rng(0), min(shape)
    sizes = rng.choice([0, 1e-9, 0.125, 2, 2, 2 + 1e-6, 50], size=(200, side))
    left, right = (np.stack([random_rotation(rng, n)[:side] for _ in sizes]) for n in shape)
    domain, y = SchattenBall(shape, p), left.mT * sizes[:, None] @ right
    expected = left.mT * np.asarray(project_all(LpBall(side, p), sizes))[:, None] @ right
    x = project_all(domain, y)
    assert_allclose(x, expected, atol=3e-5)
    assert contains_all(domain, x) and contains_all(domain, lowest_all(domain, y))


def test_small_singular_values_count_beside_a_huge_one():
    assert_allclose(SchattenBall((2, 2), np.inf).project(np.diag([1e9, 3])), np.eye(2), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[2, 2, 0], [3, 0, 0], [2, 2 + 1e-12, 2]])
def test_the_derivative_where_singular_values_meet(x64, sizes):
    rng = np.random.default_rng(0)
    y = random_rotation(rng, 4)[:, :3] * sizes @ random_rotation(rng, 3)
    domain, heading = SchattenBall((4, 3), 3.5), rng.normal(size=(4, 3))
    differences = (domain.project(y + 1e-6 * heading) - domain.project(y - 1e-6 * heading)) / 2e-6
    assert_allclose(jax.jvp(domain.project, (y,), (heading,))[1], differences, atol=1e-7)
