"""Balls and ellipsoids."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from zoo import random_metric, random_rotation

from curvoco.sets import Ball, Ellipsoid

SEEDS = st.integers(0, 2**32 - 1)
DIMS = st.sampled_from([1, 2, 3, 7])


def random_set(rng, dim, decades=2):
    center = rng.normal(size=dim)
    if rng.random() < 0.25:
        return Ball(dim, rng.uniform(0.1, 3), center)
    return Ellipsoid(3 * 10 ** rng.uniform(-decades, 0, dim), center, random_rotation(rng, dim))


def to_unit(domain):
    """The matrix that takes offsets from the centre to the unit ball."""
    rotation = np.eye(domain.shape[0]) if domain.rotation is None else domain.rotation
    return rotation.T / domain.semi_axes[:, None]


@pytest.mark.parametrize("dim", [2, 5, 12])
def test_projection_agrees_with_a_general_solver(x64, dim):
    cp = pytest.importorskip("cvxpy")
    rng = np.random.default_rng(dim)
    for _ in range(4):
        domain, y = random_set(rng, dim, decades=1), 4 * rng.normal(size=dim)
        for metric in None, random_metric(rng, dim, decades=1):
            x, root = (
                cp.Variable(dim),
                np.eye(dim) if metric is None else np.linalg.cholesky(metric),
            )
            inside = cp.norm(to_unit(domain) @ (x - domain.center)) <= 1
            cp.Problem(cp.Minimize(cp.sum_squares(root.T @ (x - y))), [inside]).solve("CLARABEL")
            np.testing.assert_allclose(domain.project(y, metric), x.value, atol=1e-3)


@pytest.mark.slow
@given(SEEDS, DIMS, st.booleans())
def test_projection_meets_its_optimality_conditions(x64, seed, dim, in_metric):
    rng = np.random.default_rng(seed)
    domain, y = random_set(rng, dim), rng.normal(size=dim) * 10 ** rng.uniform(-1, 3)
    metric = random_metric(rng, dim) if in_metric else None
    x = np.asarray(domain.project(y, metric))
    u = to_unit(domain) @ (np.asarray(y) - domain.center)
    if u @ u <= 1:
        np.testing.assert_array_equal(x, y)
        return
    u = to_unit(domain) @ (x - domain.center)
    normal, pull = to_unit(domain).T @ u, (y - x if metric is None else metric @ (y - x))
    assert u @ u == pytest.approx(1, abs=1e-11)
    np.testing.assert_allclose(
        normal / np.linalg.norm(normal), pull / np.linalg.norm(pull), atol=1e-8
    )


@pytest.mark.slow
@given(SEEDS, DIMS, st.sampled_from(["float32", "float64"]), st.booleans())
def test_projection_is_feasible_idempotent_and_non_expansive(x64, seed, dim, dtype, in_metric):
    rng = np.random.default_rng(seed)
    domain = random_set(rng, dim, decades=1 if in_metric else 6)
    metric = random_metric(rng, dim) if in_metric else None
    a, b = (rng.normal(size=(2, dim)) * 10 ** rng.uniform(-1, 1)).astype(dtype)
    pa, pb = (np.asarray(domain.project(y, metric)) for y in (a, b))
    slack, weights = 500 * np.finfo(dtype).eps, np.eye(dim) if metric is None else metric
    assert pa.dtype == dtype and domain.contains(pa)
    np.testing.assert_allclose(domain.project(pa, metric), pa, atol=slack)
    assert np.sqrt((pa - pb) @ weights @ (pa - pb)) <= np.sqrt((a - b) @ weights @ (a - b)) + slack


@given(SEEDS, DIMS)
def test_linear_minimiser_and_support_have_their_closed_forms(x64, seed, dim):
    rng = np.random.default_rng(seed)
    domain, g = random_set(rng, dim), rng.normal(size=dim)
    width = np.linalg.norm(np.linalg.inv(to_unit(domain)).T @ g)
    x = domain.minimize_linear(g)
    assert domain.contains(x)
    assert not domain.contains(domain.center + 1.0001 * (x - domain.center))
    assert g @ x == pytest.approx(g @ domain.center - width)
    assert domain.support(g) == pytest.approx(g @ domain.center + width)
    np.testing.assert_array_equal(domain.minimize_linear(0 * g), domain.center)


@pytest.mark.slow
@pytest.mark.parametrize("metric", [None, [[2.0, 1.0], [1.0, 3.0]]])
@pytest.mark.parametrize("kind", [lambda s: Ball(2, s), lambda s: Ellipsoid([s, s / 4])])
def test_units_do_not_matter_in_float32(kind, metric):
    y = np.array([3.0, -2.0])
    expected, jacobian = kind(1.0).project(y, metric), jax.jacobian(kind(1.0).project)(y, metric)
    for scale in 1e-30, 1e30:
        domain = kind(scale)
        np.testing.assert_allclose(domain.project(y * scale, metric) / scale, expected, rtol=1e-5)
        np.testing.assert_allclose(
            jax.jacfwd(domain.project)(y * scale, metric), jacobian, atol=1e-5
        )
        np.testing.assert_allclose(
            kind(1.0).minimize_linear(y * scale), kind(1.0).minimize_linear(y), rtol=1e-6
        )
    far = kind(1e-10).project(y * 1e38, metric) / 1e-10
    towards = y if metric is None else np.array(metric) @ y
    np.testing.assert_allclose(far, kind(1.0).minimize_linear(-towards), rtol=1e-5)


def test_the_scale_of_a_metric_does_not_matter():
    domain, y, metric = Ellipsoid([1, 0.2]), np.array([3.0, 2.0]), np.array([[2.0, 1], [1, 3]])
    expected = domain.project(y, metric)
    for scale in 1e-200, 1e200:
        np.testing.assert_allclose(domain.project(y, scale * metric), expected, rtol=1e-6)
    for scale in 1e-36, 1e37:
        np.testing.assert_allclose(jax.jit(domain.project)(y, scale * metric), expected, rtol=1e-6)


@pytest.mark.slow
def test_a_balls_derivatives_in_the_point_the_metric_and_the_set(x64):
    rng, dim = np.random.default_rng(0), 6
    y, center = 3 * rng.normal(size=dim), rng.normal(size=dim) / 4

    def both(y, radius, center, metric):
        ball = Ball(dim, radius, center)
        return ball.project(y), ball.project(y, metric)

    metric = random_metric(rng, dim, decades=1)
    check_grads(jax.jit(both), (y, 1.0, center, metric), order=1, eps=1e-5, atol=1e-4, rtol=1e-4)


def test_what_is_not_a_number_stays_so():
    for domain in Ball(2), Ellipsoid([1, 0.5]):
        bad = np.array([np.nan, 1.0])
        for answer in (
            domain.project(bad),
            domain.project(bad, np.eye(2)),
            domain.minimize_linear(bad),
        ):
            assert np.isnan(answer).any()
        assert not domain.contains(bad) and not domain.contains([np.inf, 0])


@pytest.mark.parametrize("dim", [2, 12])
def test_a_traced_metric_that_is_not_definite_gives_no_answer(dim):
    metric = np.diag([1.0] * (dim - 1) + [-0.1])
    assert np.isnan(jax.jit(Ball(dim).project)(np.full(dim, 5.0), metric)).all()


def test_sizes_and_digits():
    domain = Ellipsoid([0.1, 3], center=[1, 2])
    assert (domain.circumradius, domain.diameter, domain.semi_axes[0]) == (3, 6, 0.1)
    np.testing.assert_array_equal(Ball(3, 2).center, np.zeros(3))


def test_a_rotation_typed_to_four_digits_is_made_exact(x64):
    domain = Ellipsoid([2, 1], rotation=[[0.7071, -0.7071], [0.7071, 0.7071]])
    np.testing.assert_allclose(domain.project([9.0, 9.0]), [2**0.5, 2**0.5], rtol=1e-14)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ball(2, -1.0), "radius must be positive, got -1.0"),
        (lambda: Ball(2, np.nan), "radius must be finite"),
        (lambda: Ball(2, "1"), "radius must be a number"),
        (lambda: Ball(0), "dim must be at least 1"),
        (lambda: Ball(10**12), "dim must be at most"),
        (lambda: Ball(2, center=[0, 0, 0]), "center has 3 entries"),
        (lambda: Ellipsoid([1, 0]), r"semi_axes must be positive, got 0.0 at index \[1\]"),
        (lambda: Ellipsoid([]), "semi_axes must not be empty"),
        (lambda: Ellipsoid([1, 2], rotation=[[1, 1], [0, 1]]), "rotation must have orthonormal"),
        (lambda: Ball(2).project([1, 2, 3]), r"y has shape \(3,\)"),
        (lambda: Ball(2).project([1, 2], np.eye(3)), "metric must have shape"),
        (lambda: Ball(2).project([1, 2], [[1, 2], [2, 1]]), "metric must be positive definite"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
